"""The wrapper that torch puts around an optimizer's `step`, for hooks and the profiler."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import (
    Optimizer,
    _global_optimizer_post_hooks,
    _global_optimizer_pre_hooks,
)

_WRAPPER = Optimizer.profile_hook_step(print).__code__


class StepCount:
    """A hook that counts optimizers' steps, whoever asked for them."""

    count = 0

    def __call__(self, *_: Any) -> None:
        self.count += 1


def unobserved_step(optimizer: Any, own_hook: StepCount) -> Callable[[Any], Any] | None:
    """The method within the wrapper, if only our own hook would miss that.

    Opening the profiler's scope costs a tenth of a small model's update.
    """
    step: Any = getattr(type(optimizer), "step", None)
    is_observed = (
        getattr(step, "__code__", None) is not _WRAPPER
        or "step" in vars(optimizer)
        or torch._C._autograd._profiler_enabled()
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
        or getattr(optimizer, "_optimizer_step_pre_hooks", True)
        or [*optimizer._optimizer_step_post_hooks.values()] != [own_hook]
    )
    return None if is_observed else step.__wrapped__
