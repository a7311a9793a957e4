"""Shortcuts around an optimizer's step, each with a public way to fall back on."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import find


@functools.cache
def _step_wrapper() -> tuple[Any, Callable[[], bool], Any, Any] | None:
    """The code that torch wraps `step` in, and what says whether anything needs that wrapper."""
    wrap = find("torch.optim:Optimizer.profile_hook_step")
    found = (
        wrap and wrap(print).__code__,
        find("torch:_C._autograd._profiler_enabled"),
        find("torch.optim.optimizer:_global_optimizer_pre_hooks"),
        find("torch.optim.optimizer:_global_optimizer_post_hooks"),
    )
    return None if any(name is None for name in found) else found


def unobserved_step(optimizer: Any, own_hook: object) -> Callable[[Any], Any] | None:
    """The method within torch's wrapper of `step`, if only `own_hook` would miss that wrapper.

    Opening the profiler's scope costs a tenth of a small model's update.
    """
    if (names := _step_wrapper()) is None:
        return None
    wrapper, is_profiling, pre_hooks, post_hooks = names
    step: Any = getattr(type(optimizer), "step", None)
    is_observed = (
        getattr(step, "__code__", None) is not wrapper
        or "step" in vars(optimizer)
        or is_profiling()
        or pre_hooks
        or post_hooks
        or getattr(optimizer, "_optimizer_step_pre_hooks", True)
        or [*getattr(optimizer, "_optimizer_step_post_hooks", {}).values()] != [own_hook]
    )
    return None if is_observed else step.__wrapped__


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
