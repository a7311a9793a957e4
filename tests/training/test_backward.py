"""The trainer's backward pass is `loss.backward()` to whoever watches it."""

import functools
import logging

import pytest
import torch
from support import Linear, linear
from torch.overrides import TorchFunctionMode

from callback_trainer._compat import backward


def trained(*callbacks, **settings):
    """The loss is w times the value, so each update takes a tenth of the value off w."""
    trainer = linear([1, 2, 3], *callbacks, **settings)
    trainer.train()
    return trainer.model.w.item()


@pytest.mark.parametrize("owner", [torch.Tensor, torch.autograd])
def test_a_patch_hears_of_each_pass(monkeypatch, owner):
    calls, original = [], owner.backward

    @functools.wraps(original)
    def spy(*args, **kwargs):
        calls.append(1)
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, "backward", spy)
    assert trained() == pytest.approx(-0.6)
    assert len(calls) == 3


def test_a_mode_hears_of_each_pass():
    calls = []

    class Spy(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            calls.append(func)
            return func(*args, **kwargs or {})

    with Spy():
        assert trained() == pytest.approx(-0.6)
    assert calls.count(torch.Tensor.backward) == 3


def test_the_log_of_autograd_hears_of_each_pass(caplog, monkeypatch):
    records = []
    monkeypatch.setattr(logging.getLogger("torch.autograd.graph"), "filters", [records.append])
    with caplog.at_level(logging.DEBUG, "torch.autograd.graph"):
        assert trained() == pytest.approx(-0.6)
    assert sum("MulBackward" in record.getMessage() for record in records) == 3


def test_a_subclass_of_tensor_keeps_its_own_backward():
    class Doubled(torch.Tensor):
        def backward(self):
            super().backward(torch.full_like(self, 2))

    doubling = "post-loss", lambda trainer, loss: loss.as_subclass(Doubled)
    assert trained(doubling) == pytest.approx(-1.2)


def test_a_loss_of_one_element_may_have_axes():
    assert trained(("post-loss", lambda trainer, loss: loss.view(1, 1))) == pytest.approx(-0.6)


def test_a_complex_loss_gets_the_error_of_torch():
    class Complex(Linear):
        def loss(self, batch):
            return super().loss(batch) * 1j

    with pytest.raises(RuntimeError, match="real scalar outputs"):
        trained(cls=Complex)


def test_a_renamed_engine_costs_only_the_shortcut(monkeypatch):
    monkeypatch.setattr(backward, "_engine", lambda: None)
    assert trained() == pytest.approx(-0.6)
