"""The trainer's update is `optimizer.step()`, to the optimizer and to whoever watches it."""

import contextlib
import functools
import sys

import pytest
import torch
from support import Linear, Weight, config, floats, linear
from torch.optim.optimizer import register_optimizer_step_post_hook

from callback_trainer._compat import torch_optim


@pytest.mark.parametrize("watcher", ["pre", "post", "global", "profiler", "patch"])
def test_whatever_watches_the_optimizers_step_sees_each(watcher, monkeypatch):
    seen, trainer = [], linear([1, 2])
    optimizer = trainer.optimizer

    def note(*_):
        seen.append("Optimizer.step#SGD.step")

    with contextlib.ExitStack() as watching:
        if watcher == "profiler":
            profile = watching.enter_context(torch.autograd.profiler.profile())
        elif watcher == "global":
            watching.enter_context(register_optimizer_step_post_hook(note))
        elif watcher == "patch":
            step = type(optimizer).step
            patched = functools.wraps(step)(lambda self: note() or step(self))
            monkeypatch.setattr(type(optimizer), "step", patched)
        else:
            getattr(optimizer, f"register_step_{watcher}_hook")(note)
        trainer.train()
    if watcher == "profiler":
        seen = [event.name for event in profile.function_events]
    assert seen.count("Optimizer.step#SGD.step") == 2


@pytest.mark.parametrize("name", ["Adafactor", "Adagrad", "AdamW", "NAdam", "RMSprop", "SGD"])
def test_an_optimizer_of_torch_gives_the_bits_of_a_plain_loop(name):
    make = functools.partial(getattr(torch.optim, name), lr=0.1)
    model = Weight()
    optimizer = make(model.parameters())
    for value in floats([1, 2, 3]):
        model(value[None]).backward()
        optimizer.step()
        optimizer.zero_grad()
    settings = config(batch_size=1, shuffle=False)
    trainer = Linear(settings, model=Weight(), train_data=floats([1, 2, 3]), optimizer=make)
    trainer.train()
    assert trainer.model.w.item() == model.w.item() != 0


@pytest.mark.parametrize("was_enabled", [True, False])
@pytest.mark.parametrize("differentiable", [True, False])
def test_the_grad_mode_is_the_optimizers_own_and_comes_back_after_an_error(
    differentiable, was_enabled
):
    class Failing(torch.optim.SGD):
        def _init_group(self, *args):
            raise ValueError(f"gradients on: {torch.is_grad_enabled()}")

    optimizer = Failing(Weight().parameters(), differentiable=differentiable)
    optimizer.register_step_post_hook(print)
    with torch.set_grad_enabled(was_enabled):
        with pytest.raises(ValueError, match=f"gradients on: {differentiable}"):
            torch_optim.step_optimizer(optimizer, print)
        assert torch.is_grad_enabled() == was_enabled


def test_a_renamed_wrapper_costs_only_the_shortcut(monkeypatch):
    monkeypatch.delattr(sys.modules["torch.optim.optimizer"], "_use_grad_for_differentiable")
    monkeypatch.setattr(torch_optim, "_step_wrappers", torch_optim._step_wrappers.__wrapped__)
    trainer = linear([1, 2, 3])
    trainer.train()
    assert trainer.model.w.item() == pytest.approx(-0.6)
