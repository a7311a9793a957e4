"""What layouts.py gives on four real processes."""

import json
import runpy

import pytest
from devices import BOTH, launch
from support import TESTS, weights

SCRIPT = TESTS / "distributed/layouts.py"
alone = runpy.run_path(str(SCRIPT))
pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


@pytest.fixture(scope="module", params=BOTH)
def seen(request, tmp_path_factory):
    """seen(name) is what that job gave on each rank."""
    folder = tmp_path_factory.mktemp("layouts")
    launch(4, request.param, SCRIPT, folder)
    results = [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in range(4)]
    return lambda name: [result[name] for result in results]


def close_to(values):
    return pytest.approx(values, abs=2e-6, rel=2e-6)


@pytest.mark.parametrize("run", alone["SAME"])
def test_every_layout_agrees_with_one_process(seen, run):
    expected = close_to(run({}))
    for layouts in seen(run.__name__):
        assert layouts == dict.fromkeys(alone["SAME"][run], expected)


def test_ddp_sends_during_the_backward_pass_unless_something_rules_that_out(seen):
    late = {"post-backward on one rank": 3, "reentrant": 3, "without torch's reducer": 3}
    expected = {
        name: [close_to(numbers), late.get(name, 0)]
        for name, (numbers, _) in alone["ways_to_average"]().items()
    }
    assert seen("ways_to_average") == [expected] * 4


def test_buffers_follow_the_main_process_whatever_their_kind(seen):
    assert seen("changing_buffers") == [[[1, 1, 1], [[25, 0], [0, 25]]]] * 4


@pytest.mark.parametrize("seen", BOTH[1:], indirect=True)
def test_sync_batch_norm_gives_the_statistics_of_the_whole_batch(seen):
    assert seen("synced_norms") == [close_to(alone["synced_norms"]())] * 4


def test_a_checkpoint_moves_through_every_layout(seen):
    trainer = alone["job"]({}, optimizer="adamw", learning_rate=1e-3, epochs=2)
    trainer.train()
    assert seen("moved_checkpoints") == [close_to(weights(trainer).tolist())] * 4


def test_each_optimizer_steps_split_and_whole_weights_together(seen):
    assert seen("each_optimizer") == [close_to(alone["each_optimizer"]())] * 4


def test_nothing_synchronises_between_logs(seen):
    assert seen("without_syncs") == [[5, 5]] * 4


def test_a_tensor_group_shares_its_dropout_and_resumes_exactly(seen):
    (norm, resumes_exactly), *others = seen("dropout_in_a_tensor_group")
    assert norm != [1, 1, 1, 1] and resumes_exactly
    assert others == [[norm, True]] * 3


def test_shards_drawn_from_scratch_differ_and_their_copies_do_not(seen):
    values, *others = seen("drawn_in_shards")
    assert len(set(values)) == len(values) and others == [values] * 3


def test_a_collective_comes_before_a_pass_only_where_the_ranks_passes_can_differ(seen):
    # Each update has two micro-batches, and one collective at its end.
    expected = {"ddp": 1, "any loss": 5, "a steady loss": 2, "and pre-step": 3}
    expected["with skip_nonfinite"] = 3  # no rank sees all shards of the gradients
    assert seen("collectives") == [expected] * 4


def test_a_large_job_agrees_by_reductions_to_the_same_effect(seen):
    tallies = [[6, 3, 0], [-10, -2.5, -2.5]]
    assert seen("as_a_large_job") == [[tallies, seen("skipping")[0]["2 shards, split in 2"]]] * 4


def test_what_is_gathered_arrives_on_each_ranks_own_device(seen):
    assert seen("gathered_tensors") == [[[0, 1, 2, 3], []]] * 4


def test_weights_are_gathered_in_bf16_and_kept_in_full(seen):
    full, bf16, fp16 = seen("half_precision")[0]
    assert [run[:2] for run in (full, bf16, fp16)] == [
        [f"torch.{name}", "torch.float32"] for name in ("float32", "bfloat16", "float32")
    ]
    assert [bf16[2], fp16[2]] == pytest.approx([full[2]] * 2, rel=0.05)


def test_what_cannot_work_is_refused_on_every_rank(seen):
    for messages in seen("refusals"):
        assert {cause: text for cause, text in messages.items() if cause not in str(text)} == {}
