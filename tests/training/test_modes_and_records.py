"""Modules' modes, recorded numbers, and parameters and gradients of unusual kinds."""

import json
import weakref

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from support import (
    ask,
    at_step,
    config,
    floats,
    linear,
    net,
    points,
    records,
    regression,
    weights,
)
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from callback_trainer import EMA, EarlyStopping, Trainer, TrainingError


class Folding(nn.Linear):
    """In eval mode its offset is part of the weight, and gets no gradient."""

    def __init__(self):
        super().__init__(4, 1)
        self.offset, self.is_folded = nn.Parameter(torch.zeros(1, 4)), False

    def train(self, mode=True):
        if self.is_folded == mode:
            self.weight.data += self.offset.data * (-1 if mode else 1)
            self.is_folded = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (0 if self.is_folded else x @ self.offset.T)


@pytest.mark.parametrize("saved_in", ["post-optimizer-step", "post-evaluate"])
def test_a_module_that_folds_its_adapter_learns_through_evaluations_and_a_resume(saved_in):
    def job(*callbacks, **settings):
        torch.manual_seed(0)
        model = nn.Sequential(Folding()).eval()
        trainer = regression(*callbacks, model=model, eval_data=points(), epochs=2, **settings)
        trainer.train()
        return weights(trainer)

    save = at_step(2, lambda trainer: trainer.save("saved") and None, saved_in)
    never_evaluated = job(eval_every=None)
    assert torch.allclose(job(save, eval_every=1), never_evaluated, atol=1e-6)
    assert torch.allclose(job(resume="saved", eval_every=1), never_evaluated, atol=1e-6)


def folding(*callbacks, **settings):
    torch.manual_seed(0)
    model = nn.Sequential(Folding())
    model[0].weight.requires_grad_(False)
    settings |= {"learning_rate": 0.1, "epochs": 2}
    return regression(*callbacks, model=model, eval_data=points(), **settings)


def loss_by_hand(state):
    x, y = points().tensors
    output = x @ (state["0.weight"] + state["0.offset"]).T + state["0.bias"]
    return pytest.approx((output - y).square().mean().item())


def test_the_average_of_a_folding_module_is_scored_as_it_is_exported():
    trainer = folding(EMA(0.8))
    score = trainer.train().log_history[-1]["eval_loss"]
    assert score == loss_by_hand(load_file(trainer.export() / "model.safetensors"))


@pytest.mark.parametrize("stage", ["save", "export"])
@pytest.mark.parametrize("callbacks", [[], [EMA(0.8)]])
def test_a_folding_module_takes_weights_in_eval_mode(stage, callbacks):
    trained, other = folding(*callbacks, metric_for_best="loss"), folding(*callbacks)
    best = trained.train()
    folder = best.best_checkpoint if stage == "save" else trained.export()
    other.model.eval()
    other.load_weights(folder)
    expected = best.best_metric if stage == "save" else best.log_history[-1]["eval_loss"]
    assert expected == loss_by_hand(other.model.train().state_dict())


def test_a_models_own_train_is_heard_at_the_start_and_a_frozen_part_stays_so():
    class KeepsItsNormFixed(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)
            self[0].eval()
            return self

    seen = []
    model = KeepsItsNormFixed(nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))
    model[1].eval()
    note = "pre-step", lambda trainer: seen.append([module.training for module in model])
    trainer = regression(
        note, at_step(2, ask("pause")), model=model, eval_data=points(), eval_every=1
    )
    trainer.train()
    model.eval()  # to try it out
    trainer.train()
    assert seen == [[False, False, True]] * 3


def test_a_tensor_that_changes_later_is_recorded_as_it_was():
    def reuse(trainer, result, loss):
        trainer.record("w", trainer.model.w)
        loss.detach().fill_(99)

    state = linear([1, 1, 1], ("post-backward", reuse), learning_rate=1).train()
    assert (state.log_history[0]["w"], state.log_history[0]["loss"]) == (-1, -1)


@pytest.mark.parametrize(
    "event",
    ["post-optimizer-step", "post-step", "pre-log", "post-log", "post-evaluate", "post-save"],
)
def test_a_number_lands_in_the_record_of_its_own_step(event):
    note = event, lambda trainer: trainer.record("at", trainer.global_step)
    intervals = dict.fromkeys(["log_every", "eval_every", "save_every"], 1)
    trainer = linear(range(3), note, eval_data=floats([1]), output_dir="run", **intervals)
    assert [record["at"] for record in trainer.train().log_history] == [1, 2, 3]
    assert records("run") == trainer.state.log_history


def test_numbers_of_an_epochs_start_and_end():
    def note(name):
        return lambda trainer: trainer.record(name, trainer.state.epoch)

    callbacks = [(event, note(event)) for event in ("pre-epoch", "post-epoch", "post-train")]
    history = linear([1, 2], *callbacks, epochs=2, log_every="epoch").train().log_history
    assert [(r["step"], r["pre-epoch"], r["post-epoch"]) for r in history] == [(2, 0, 1), (4, 1, 2)]
    assert history[-1]["post-train"] == 2


def test_the_file_equals_the_history_whenever_something_is_logged():
    def compare(trainer):
        assert records("run") == trainer.state.log_history

    checks = [(event, compare) for event in ("post-log", "post-step", "pre-save", "post-train")]
    stopping = EarlyStopping(patience=1)
    trainer = linear(range(9), stopping, eval_data=floats([1]), eval_every=2, output_dir="run")
    trainer.log(trainer.evaluate())
    for check in checks:
        trainer.add_callback(*check)
    trainer.train()
    trainer.log({"test_loss": 0.5})
    compare(trainer)
    assert [record["step"] for record in records("run")] == [0, 2, 4]
    assert records("run")[-1].keys() >= {"loss", "eval_loss", "test_loss"}


def test_checkpoints_do_not_grow_with_the_history():
    wide = "pre-log", lambda trainer, metrics: metrics | {f"key{n}": 0.5 for n in range(50)}
    trainer = linear([1] * 200, wide, log_every=1, save_every=100, output_dir="run")
    trainer.train()
    early, late = (
        (trainer.run_folder / f"checkpoints/step-{step}/state.json").read_text()
        for step in (100, 200)
    )
    assert len(late) < 1.05 * len(early) and json.loads(late)["progress"]["global_step"] == 200


def adamw_loop(model, after_backward=lambda model: None):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, weight_decay=0)
    for x, y in zip(*(tensor.split(8) for tensor in points().tensors), strict=True):
        F.mse_loss(model(x), y).backward()
        after_backward(model)
        optimizer.step()
        optimizer.zero_grad()
    return weights(model)


@pytest.mark.parametrize(
    "view",
    [lambda w: w.repeat(1, 2)[:, :4], lambda w: w.T.contiguous().T, lambda w: w.repeat(2, 1)[::2]],
)
def test_a_parameter_of_any_strides_trains_as_in_a_plain_loop(view):
    def model():
        made = net()
        made[0].weight = nn.Parameter(view(made[0].weight.detach()))
        return made

    trainer = regression(model=model(), learning_rate=0.1, shuffle=False)
    trainer.train()
    assert torch.allclose(weights(trainer), adamw_loop(model()), atol=1e-6)


def test_a_gradient_that_a_callback_has_transposed_is_not_scrambled():
    def relay(model):
        model[0].weight.grad = model[0].weight.grad.T.contiguous().T

    callback = "pre-optimizer-step", lambda trainer: relay(trainer.model)
    trainer = regression(callback, learning_rate=0.1, shuffle=False)
    trainer.train()
    assert torch.allclose(weights(trainer), adamw_loop(net(), relay), atol=1e-6)


@pytest.mark.parametrize("precision", ["no", "fp16"])
def test_sparse_gradients_are_accumulated_and_clipped_as_dense_ones(precision):
    class Lookup(Trainer):
        def loss(self, batch):
            return self.model(batch).square().mean()

    def run(sparse):
        torch.manual_seed(0)
        settings = {"batch_size": 2, "gradient_accumulation_steps": 2, "max_grad_norm": 0.1}
        trainer = Lookup(
            config(optimizer="sgd", learning_rate=1, mixed_precision=precision, **settings),
            model=nn.Embedding(4, 3, sparse=sparse),
            train_data=[1, 1, 0, 1, 3],
        )
        return trainer.train().grad_norm, weights(trainer)

    torch.testing.assert_close(run(True), run(False), atol=1e-6, rtol=1e-5)


def test_autocasts_copies_of_the_weights_are_gone_before_the_update():
    copies, alive = [], []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            made = function(*args, **kwargs or {})
            if args and isinstance(args[0], nn.Parameter) and made.dtype == torch.bfloat16:
                copies.append(weakref.ref(made.untyped_storage()))
            return made

    def watched(trainer):
        with Watch():
            yield

    count = "pre-optimizer-step", lambda trainer: alive.extend(filter(None, (c() for c in copies)))
    regression(("around-loss", watched), count, mixed_precision="bf16").train()
    assert copies and not alive


def test_examples_of_python_lists_are_refused_with_the_remedy():
    with pytest.raises(TrainingError, match='with_format\\("torch"\\)'):
        regression(cls=Trainer, data=[{"input": [1.0, 2, 3, 4]}]).train()
