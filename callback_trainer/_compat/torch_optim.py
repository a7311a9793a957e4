"""Shortcuts around an optimizer's step, each with a public way to fall back on."""

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import find


@dataclass(frozen=True, slots=True)
class _StepWrappers:
    """The code of torch's two wrappers of `step`, and what is needed to do without them."""

    with_hooks: CodeType
    with_grad_mode: CodeType
    is_profiling: Callable[[], bool]
    global_pre_hooks: Mapping[int, Any]
    global_post_hooks: Mapping[int, Any]
    set_grad_enabled: Callable[[bool], None]


@functools.cache
def _step_wrappers() -> _StepWrappers | None:
    with_hooks = find("torch.optim:Optimizer.profile_hook_step")
    with_grad_mode = find("torch.optim.optimizer:_use_grad_for_differentiable")
    found = (
        with_hooks and with_hooks(print).__code__,
        with_grad_mode and with_grad_mode(print).__code__,
        find("torch:_C._autograd._profiler_enabled"),
        find("torch.optim.optimizer:_global_optimizer_pre_hooks"),
        find("torch.optim.optimizer:_global_optimizer_post_hooks"),
        find("torch:_C._set_grad_enabled"),
    )
    return None if any(name is None for name in found) else _StepWrappers(*found)


def step_optimizer(optimizer: Any, own_hook: Callable[[], None]) -> None:
    """`optimizer.step()`, of which `own_hook` is a registered post-hook.

    torch's wrappers of that method cost an eighth of a small model's update. They are left out
    unless another hook, a patch or a profiler is there to hear of the call.
    """
    wrappers = _step_wrappers()
    if wrappers is None or _is_observed(optimizer, own_hook, wrappers):
        optimizer.step()
        return
    method = type(optimizer).step.__wrapped__
    if getattr(method, "__code__", None) is wrappers.with_grad_mode:
        was_enabled = torch.is_grad_enabled()
        try:
            wrappers.set_grad_enabled(optimizer.defaults["differentiable"])
            method.__wrapped__(optimizer)
        finally:
            wrappers.set_grad_enabled(was_enabled)
    else:
        method(optimizer)
    own_hook()


def _is_observed(optimizer: Any, own_hook: object, wrappers: _StepWrappers) -> bool:
    step = getattr(type(optimizer), "step", None)
    return bool(
        getattr(step, "__code__", None) is not wrappers.with_hooks
        or "step" in vars(optimizer)
        or wrappers.is_profiling()
        or wrappers.global_pre_hooks
        or wrappers.global_post_hooks
        or getattr(optimizer, "_optimizer_step_pre_hooks", True)
        or [*getattr(optimizer, "_optimizer_step_post_hooks", {}).values()] != [own_hook]
    )


def mark_as_stepped(optimizer: Any) -> None:
    """Otherwise a scheduler that catches up with a resumed run warns of a step out of order."""
    vars(optimizer)["_opt_called"] = True


def version_of(tensor: Tensor | None) -> int:
    """A count of its changes in place."""
    return getattr(tensor, "_version", 0)


def inner_schedulers(scheduler: Any) -> Sequence[Any]:
    """Those that a `SequentialLR` or a `ChainedScheduler` consists of."""
    return getattr(scheduler, "_schedulers", ())


class _FiniteCheck(threading.local):
    """The loss scaler's kernel with its arguments, which cost more to make than it takes to run."""

    def __init__(self) -> None:
        self.kernel = find("torch:_amp_foreach_non_finite_check_and_unscale_")
        flag = np.zeros(1, np.float32)
        self.flag: Any = flag.data  # a memoryview, which is quicker to index
        with torch.inference_mode(False):
            self.arguments = torch.from_numpy(flag), torch.from_numpy(np.ones(1, np.float32))


_finite_check = _FiniteCheck()


def all_finite_on_cpu(gradients: list[Tensor]) -> bool | None:
    """In one call for all of them. `None` if that kernel is gone, or cannot take them."""
    kernel, flag = _finite_check.kernel, _finite_check.flag
    if kernel is None:
        return None
    flag[0] = 0.0
    try:
        kernel(gradients, *_finite_check.arguments)
    except RuntimeError:  # sparse or complex
        return None
    return not flag[0]
