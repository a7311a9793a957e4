"""What scenarios.py gives on 1, 2 and 3 real processes."""

import json

import pytest
from devices import launch
from support import TESTS, points

SAME = [
    "same_plain",
    "same_with_adamw",
    "same_from_a_stream",
    "same_with_skipped_and_weightless_batches",
    "same_with_two_passes_and_a_rank_that_samples",
    "same_with_a_layer_unfrozen_later",
    "same_with_unused_and_sparse_parameters",
    "same_split_over_all_processes",
    "same_export_and_hooks",
    "same_when_one_rank_skips_an_update_and_stops",
]
several = pytest.mark.parametrize(("size", "strategy"), [(2, "ddp"), (3, "ddp"), (2, "fsdp")])
pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    """seen(name, size, strategy) is the scenario's result on each rank."""
    root, results = tmp_path_factory.mktemp("launches"), {}
    for name, size in [("one", 1), ("two", 2), ("three", 3), ("one again", 1)]:
        (root / name).mkdir()
        strategies = ["ddp"] if size == 3 else ["ddp", "fsdp"]
        launch(size, "cpu", TESTS / "distributed/scenarios.py", root / name, *strategies)
        results[size] = [
            json.loads((root / name / f"rank-{r}.json").read_text()) for r in range(size)
        ]
    return lambda name, size, strategy: [rank[name][strategy] for rank in results[size]]


@several
@pytest.mark.parametrize("name", SAME)
def test_any_number_of_processes_agrees_with_one(seen, name, size, strategy):
    (alone,), ranks = seen(name, 1, strategy), seen(name, size, strategy)
    assert ranks == [ranks[0]] * size
    assert ranks[0] == pytest.approx(alone, abs=1e-6, rel=1e-6)


@several
def test_evaluation_counts_each_example_once(seen, size, strategy):
    assert seen("evaluation", size, strategy) == [[{"eval_loss": 4.0}] * 4] * size


@several
def test_one_rank_decides_for_all(seen, size, strategy):
    events = [["save", 2], ["save", 3], ["evaluate", 4], ["evaluate", 5]]
    assert seen("one_rank_decides", size, strategy) == [[events, [2, 3], True]] * size


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_shards_may_end_at_different_times(seen, strategy):
    # Each epoch has the windows {1, 2, 2} and {2, 2}.
    expected = pytest.approx([4, 10, -0.1 * 2 * (5 / 3 + 2), 9 / 5])
    assert seen("uneven_shards", 2, strategy) == [expected] * 2


@several
def test_a_rank_without_a_batch_keeps_its_generator_callbacks_and_buffers(seen, size, strategy):
    main, *others = seen("a_dummy_pass_leaves_no_trace", size, strategy)
    assert main == [True, True, True, False]
    assert others == [[False, False, True, False]] * (size - 1)


@pytest.mark.parametrize("size", [2, 3])
def test_an_update_sends_no_gradient_late_and_takes_one_collective_or_two(seen, size):
    assert seen("gradient_syncs", size, "ddp") == [[[0, 1], [0, 2]]] * size


@several
def test_a_request_or_signal_before_the_window_closes_ends_that_update(seen, size, strategy):
    assert seen("asking_before_the_window_closes", size, strategy) == [[2, 2]] * size


@several
def test_an_fp16_overflow_on_one_rank_skips_the_update_on_all(seen, size, strategy):
    assert seen("fp16_overflow_on_one_rank", size, strategy) == [[2, 1, -0.2]] * size


def test_what_would_hang_or_lose_data_is_refused_on_every_rank(seen):
    causes = [
        "shards the data itself",
        "differs between",
        "different models",
        "DDP model's .module",
        "iterable_sharding",
        "out of step",
    ]
    for messages in seen("refusals", 2, "ddp"):
        assert [c for c, message in zip(causes, messages, strict=True) if c not in message] == []


@several
def test_resume_is_exact_from_every_update(seen, size, strategy):
    assert seen("exact_resume", size, strategy) == [[]] * size


@pytest.mark.parametrize("kind", ["dataset", "stream"])
@pytest.mark.parametrize(("size", "strategy"), [(1, "ddp"), (2, "ddp"), (2, "fsdp"), (3, "ddp")])
@pytest.mark.parametrize(
    ("saver", "saved_on", "saved_as"), [("one", 1, "ddp"), ("two", 2, "ddp"), ("two", 2, "fsdp")]
)
def test_a_checkpoint_moves_between_sizes_and_strategies(
    seen, saver, saved_on, saved_as, size, strategy, kind
):
    before = [rank[kind] for rank in seen("saved_for_others", saved_on, saved_as)]
    after = [
        rank[f"{saver}/portable-{saved_as}-{kind}"]
        for rank in seen("resumed_from_others", size, strategy)
    ]
    examples = [value for rank in before + after for value in rank["seen"]]
    assert sorted(examples) == sorted(points(19).tensors[1].flatten().tolist())
    (reference,) = seen("resumed_from_others", 1, "ddp")
    assert after[0]["weights"] == pytest.approx(
        reference[f"one/portable-ddp-{kind}"]["weights"], abs=1e-6
    )
