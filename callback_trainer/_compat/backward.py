"""A shortcut to autograd's engine, with `Tensor.backward` to fall back on."""

import functools
import logging
from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function_unary

from . import find

_AUTOGRAD_LOG = logging.getLogger("torch.autograd.graph")


@functools.cache
def _engine() -> Any:
    return find("torch.autograd:Variable._execution_engine.run_backward")


def _is_from(function: Any, module: str) -> bool:
    """`__module__` would not tell, since `functools.wraps` copies it."""
    return getattr(function, "__globals__", {}).get("__name__") == module


def _is_unobserved(loss: Tensor) -> bool:
    return (
        not has_torch_function_unary(loss)
        and type(loss) is Tensor
        and _is_from(Tensor.backward, "torch._tensor")
        and _is_from(torch.autograd.backward, "torch.autograd")
        and not _AUTOGRAD_LOG.isEnabledFor(logging.DEBUG)
    )


def backward(loss: Tensor, device: torch.device) -> None:
    """`loss.backward()` for a loss that is known to be one number with a gradient.

    torch checks that again, and hands its context to the threads of accelerators. Together that
    costs a thirteenth of a small model's update, so a run on the CPU leaves both out, unless a
    subclass, a mode, a patch or torch's log is there to hear of the call.
    """
    run = _engine()
    if device.type == "cpu" and run and _is_unobserved(loss) and loss.dtype.is_floating_point:
        ones = torch.ones_like(loss)
        run((loss,), (ones,), False, False, (), allow_unreachable=True, accumulate_grad=True)
    else:
        loss.backward()
