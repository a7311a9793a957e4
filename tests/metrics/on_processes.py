"""`python on_processes.py FOLDER`: weights, media, a pruned trial and trials, on two processes."""

import os
import sys
from pathlib import Path

import pytest
from support import Linear, at_step, floats, linear, result

from callback_trainer import Histogram, Text, TrainingError, Weighted


class TrialPruned(Exception):
    """Optuna's has this name."""


class Positives(Linear):
    def eval_step(self, batch):
        positive = batch[batch > 0]
        return {"positive": Weighted(positive.mean(), len(positive))}

    def post_epoch_callback(self):
        self.log({"who": Text(f"rank {self.rank}")})


def prune(trainer):
    raise TrialPruned


def main():
    data = floats([1, 1, -1, -1, 4])  # the second process has no positive value
    trainer = linear(range(4), cls=Positives, eval_data=data, batch_size=2, output_dir="run")
    assert trainer.train().log_history[-1]["eval_positive"] == 2
    assert Path("run/media/step-1/who.txt").read_text() == "rank 0"
    for tool in (trainer.check, trainer.find_learning_rate):
        with pytest.raises(TrainingError, match="works on one process"):
            tool()
    with pytest.raises(TrainingError, match="full_tensor"):
        Histogram(linear(range(4), strategy="fsdp").model.w)
    with pytest.raises(TrialPruned):
        pruning = at_step(1, prune, "post-evaluate")
        linear(range(8), pruning, eval_data=data, eval_every=1, output_dir="pruned").train()
    trainer.gather(None)
    assert result("pruned")["status"] == "stopped"
    Path(f"done-{trainer.rank}").touch()


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    main()
