"""A metric with a weight of its own."""

import math

import pytest
import torch
from support import Linear, ask, at_step, linear

from callback_trainer import TrainingError, Weighted
from callback_trainer.metrics.meters import _Mean

# (is the answer right, its tokens): half of the examples are right, and a ninth of the tokens.
ROWS = [torch.tensor(row) for row in [[1.0, 1.0], [0.0, 8.0]] * 4]


class ByToken(Linear):
    def batch_weight(self, batch):
        return batch[:, 1].sum()

    def loss(self, batch):
        right = batch[:, 0]
        self.record("recorded", Weighted(right.mean(), len(batch)))
        self.record("length_if_right", Weighted(batch[right == 1, 1].mean(), right.sum()))
        self.record("never", Weighted(math.nan, 0))
        return self.model(batch)

    def eval_step(self, batch):
        return {"loss": self.loss(batch), "exact": Weighted(batch[:, 0].mean(), len(batch))}


def job(*callbacks, **settings):
    return linear(tuple(ROWS), *callbacks, cls=ByToken, eval_data=ROWS, log_every=99, **settings)


@pytest.mark.parametrize(
    "settings",
    [
        {"batch_size": 1},
        {"batch_size": 3},
        {"batch_size": 8, "micro_batch_size": 3},
        {"batch_size": 1, "gradient_accumulation_steps": 3},
    ],
)
def test_it_does_not_depend_on_how_the_data_is_cut(settings):
    (record,) = job(**settings).train().log_history
    for name in ("recorded", "eval_recorded", "eval_exact"):
        assert record[name] == pytest.approx(0.5)
    assert record["length_if_right"] == record["eval_length_if_right"] == 1
    assert "never" not in record and "eval_never" not in record


def test_what_is_not_logged_yet_survives_a_resume():
    job(at_step(3, ask("pause")), output_dir="run").train()
    assert job(output_dir="run").train().log_history[-1]["recorded"] == 0.5


def test_weights_that_stay_on_the_device_count_alike():
    mean = _Mean()
    for value, weight in [(torch.tensor(1.0), 3), (5.0, 1), (torch.tensor(math.nan), 0)]:
        mean.add_weighted(value, torch.tensor(weight))
    assert mean.read() == [8, 4]


@pytest.mark.parametrize("weight", [-1, math.nan, math.inf, torch.ones(2)])
def test_a_weight_that_is_no_count_is_refused(weight):
    with pytest.raises(TrainingError, match="weight"):
        job().record("x", Weighted(1, weight))
