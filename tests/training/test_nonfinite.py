"""A gradient that is not finite never reaches the weights, and no error costs a whole update."""

import copy
import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import Linear, at_step, linear, points, regression, result, steps_in, weights
from torch import nn

from callback_trainer import TrainingError


def with_batch_norm():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Linear(3, 1))


def plain_loop(model, windows):
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0, fused=True)
    for window in windows:
        for x, y in window:
            (F.mse_loss(model(x), y) / len(window)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return weights(model)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("accumulation", [1, 2])
def test_the_run_equals_a_plain_loop_that_never_saw_the_window(bad, accumulation, capsys):
    data, model = points(24), with_batch_norm()
    data.tensors[0][9, 0] = bad
    batches = [data[start : start + 4] for start in range(0, 24, 4)]
    windows = [batches[i : i + accumulation] for i in range(0, 6, accumulation)]
    del windows[2 // accumulation]
    expected = plain_loop(copy.deepcopy(model), windows)
    settings = {"batch_size": 4, "gradient_accumulation_steps": accumulation, "shuffle": False}
    trainer = regression(model=model, data=data, learning_rate=0.01, **settings)
    state = trainer.train()
    assert torch.equal(weights(trainer), expected)
    assert (state.global_step, state.log_history[-1]["skipped_updates"]) == (len(windows), 1)
    assert f"Update {2 // accumulation + 1} is skipped" in capsys.readouterr().err


def test_fp16_does_not_keep_spoilt_statistics():
    data = points(24)
    data.tensors[0][9, 0] = math.nan
    settings = {"batch_size": 4, "shuffle": False, "mixed_precision": "fp16", "epochs": 3}
    trainer = regression(model=with_batch_norm(), data=data, **settings)
    trainer.train()
    assert weights(trainer).isfinite().all()


@pytest.mark.parametrize(("value", "expected"), [(math.nan, -0.2), (5.0, -0.7)])
def test_what_counts_is_the_gradient_that_callbacks_leave(value, expected):
    def overwrite(trainer):
        if trainer.state.samples_seen == 2:
            trainer.model.w.grad.fill_(value)

    trainer = linear(
        [1, 1 if math.isnan(value) else math.nan, 1], ("pre-optimizer-step", overwrite)
    )
    trainer.train()
    assert trainer.model.w.item() == pytest.approx(expected)


def test_a_sparse_gradient_is_checked_too():
    class Lookup(Linear):
        def loss(self, batch):
            return (self.model(torch.zeros(1, dtype=torch.long)) * batch).sum()

    model = nn.Embedding(2, 1, sparse=True, _weight=torch.zeros(2, 1))
    data = [torch.tensor(value) for value in (1.0, math.nan, 1.0)]
    regression(cls=Lookup, model=model, data=data, optimizer="sgd", batch_size=1).train()
    assert model.weight.flatten().tolist() == pytest.approx([-0.002, 0])


def test_ten_in_a_row_end_the_run_with_a_save():
    with pytest.raises(TrainingError, match="after step 2, the gradients of 10 updates in a row"):
        linear([1, 1, *[math.nan] * 10, 1], output_dir="run").train()
    assert steps_in("run/checkpoints") == [2] and result("run")["status"] == "diverged"
    assert linear([1, *[math.nan] * 9] * 3).train().global_step == 3


def test_weights_that_are_not_finite_are_never_exported():
    settings = {"output_dir": "run", "skip_nonfinite": False, "export_every": 1}
    trainer = linear([1, math.nan, 1], **settings)
    with pytest.raises(TrainingError, match="has diverged"):
        trainer.train()
    with pytest.raises(TrainingError, match="not finite, so they are not exported"):
        trainer.export()
    assert steps_in("run/exports") == [1] and result("run")["status"] == "diverged"


def fail(trainer):
    raise torch.OutOfMemoryError


@pytest.mark.parametrize("event", ["post-loss", "post-backward", "pre-optimizer-step", "post-step"])
def test_an_error_in_a_step_saves_the_last_complete_update(event):
    def train(folder, *callbacks):
        settings = {"batch_size": 2, "gradient_accumulation_steps": 2, "output_dir": folder}
        trainer = regression(*callbacks, model=with_batch_norm(), **settings)
        trainer.train()
        return weights(trainer)

    with pytest.raises(torch.OutOfMemoryError):
        train("run", at_step(3, fail, event))
    assert steps_in("run/checkpoints") == [3]
    assert torch.equal(train("run"), train("unbroken"))


def test_an_update_that_is_half_applied_is_not_saved():
    trainer = linear([1, 2, 3], output_dir="run")

    def fail_at_third(optimizer, args, kwargs):
        if trainer.global_step == 2:
            fail(trainer)

    trainer.optimizer.register_step_pre_hook(fail_at_third)
    with pytest.raises(torch.OutOfMemoryError):
        trainer.train()
    assert not Path("run/checkpoints").exists()
