"""`status` on the runs of a sweep."""

import re
from pathlib import Path

import pytest
from support import at_step, floats, linear, result

from callback_trainer.cli.main import main


class TrialPruned(Exception):
    """Optuna's has this name."""


def prune(trainer):
    raise TrialPruned


def table(capsys, *runs):
    capsys.readouterr()
    assert main(["status", *runs]) == 0
    return [re.split("  +", line) for line in capsys.readouterr().out.splitlines()]


def test_the_table_has_what_differs_and_each_best_score(capsys):
    linear([1, 1], output_dir="a", eval_data=floats([3])).train()
    linear([1, 1], output_dir="b", learning_rate=0.5, log_every=1).train()
    linear([1, 1], output_dir="c", eval_data=floats([4]), metric_for_best="loss").train()
    Path("d").mkdir()
    Path("d/train_result.json").write_text("[]")
    header, *rows = table(capsys, "a", "b", "c", "d", "e")
    assert header == [
        "run",
        "status",
        "step",
        "best",
        "learning_rate",
        "log_every",
        "metric_for_best",
    ]
    assert rows == [
        ["a", "finished", "2 of 2", "eval_loss 3", "0.1", "50", "null"],
        ["b", "finished", "2 of 2", "loss -0.5", "0.5", "1", "null"],
        ["c", "finished", "2 of 2", "eval_loss 4", "0.1", "50", "loss"],
        ["d", "damaged", *"-----"],
        ["e", "no run", *"-----"],
    ]
    assert main(["status", "e", "f"]) == 2


@pytest.mark.parametrize("event", ["post-evaluate", "post-step"])
def test_a_pruned_trial_has_stopped_and_the_sweep_hears_of_it(event):
    endings = []
    watch = ("pre-train", lambda trainer: trainer.control.call_at_end(endings.append))
    settings = {"output_dir": "run", "eval_data": floats([1]), "eval_every": 1}
    with pytest.raises(TrialPruned):
        linear([1] * 4, watch, at_step(2, prune, event), **settings).train()
    assert (result("run")["status"], result("run")["error"]) == ("stopped", None)
    assert [ending.status for ending in endings] == ["stopped"]
