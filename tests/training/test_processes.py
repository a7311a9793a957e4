"""What on_processes.py gives on two real processes is what it gives on one."""

import json

import pytest
from devices import launch
from support import TESTS

JOBS = [
    "optimizers_in_turns_with_a_resume",
    "gradients_made_again",
    "lbfgs",
    "halves_through_super",
    "contrastive_loss",
    "whole_set_metrics",
    "the_best_average_at_the_end",
    "going_back",
    "trouble_on_one_rank_between_updates",
    "an_error_in_one_ranks_step",
    "a_gradient_that_is_not_finite_on_one_rank",
    "batches_in_parts",
    "running_out_of_memory_on_one_rank",
]
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    results = []
    for size, strategies in [(1, ["ddp"]), (2, ["ddp", "fsdp"])]:
        folder = tmp_path_factory.mktemp("research")
        launch(size, "cpu", TESTS / "training/on_processes.py", folder, *strategies)
        results += [json.loads((folder / f"rank-{r}.json").read_text()) for r in range(size)]
    return results


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize("name", JOBS)
def test_two_processes_agree_with_one(found, name, strategy):
    alone, first, second = found
    assert first[name][strategy] == second[name][strategy]
    assert first[name][strategy] == pytest.approx(alone[name]["ddp"], abs=2e-6, rel=2e-6)


def test_what_would_hang_or_diverge_is_refused_on_every_process(found):
    for rank in found[1:]:
        uneven, disagreeing, other = rank["refusals"]
        assert "drop_last: true" in uneven and "different names" in disagreeing
        assert "had 20 examples, and has 24" in other
