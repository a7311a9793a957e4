"""Running a window's micro-batches again, for optimizers that need their gradients twice."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...metrics.scores import Scores
from ...optimization.nonfinite import gradients_are_finite
from ..checkpointer.user_state import callback_objects
from ..parts import Parts
from ..stages import Call, Stages, overrides_of
from .update import checks_finiteness

_CONTAINERS = (list, Mapping)


class RepeatablePass:
    """The body of `step` on one micro-batch, as the pre-callbacks have left things."""

    def __init__(self, guard: Call, body: Call, trainer: Stages, args: Any, kwargs: Any) -> None:
        self._guard, self._body, self._trainer = guard, body, trainer
        self._args, self._kwargs = _copied(args), kwargs
        self.attributes: list[tuple[Any, dict[str, Any]]] = []
        """A callback may have left something on an object for `loss`, such as a blend's ratio."""
        if trainer._loop_parts.accumulator.size > 1 and overrides_of(trainer).prepares_steps:
            owners = (trainer, *(owner for _, owner in callback_objects(trainer)))
            self.attributes = [(o, dict(vars(o))) for o in owners if hasattr(o, "__dict__")]

    def __call__(self) -> Any:
        return self._guard(self._body, self._trainer, *_copied(self._args), **self._kwargs)


def _copied(args: Sequence[Any]) -> list[Any]:
    """A loss may take items out of its batch, or replace them."""
    copies: list[Any] = []
    for argument in args:
        if type(argument) is dict:  # the usual batch, for which `copy.copy` is a long way round
            copies.append(argument.copy())
        else:
            copies.append(copy.copy(argument) if isinstance(argument, _CONTAINERS) else argument)
    return copies


def recompute_gradients(trainer: Stages) -> Tensor:
    parts = trainer._loop_parts
    accumulator, optimizers = parts.accumulator, parts.optimizers
    # The caller may have moved the weights, so an error from here leaves nothing to save.
    was_half_applied, optimizers.is_half_applied = optimizers.is_half_applied, True
    while True:
        with (
            accumulator.running_again() as passes,
            parts.recorder.diverted_to(Scores()),
            torch.enable_grad(),
        ):
            optimizers.clear_gradients()
            torch.clear_autocast_cache()
            run_again(passes, parts)
            optimizers.drop_inactive_gradients()
            weight = accumulator.close(may_skip=False, may_ask=False).weight
            losses = accumulator.window.losses
        # The update is under way and cannot be left out, so an overflow means a smaller scale.
        if not parts.precision.scaler or parts.precision.unscale(optimizers.active_parameters()):
            break
    optimizers.is_half_applied = was_half_applied
    if checks_finiteness(parts) and not parts.precision.scaler:
        _drop_unless_finite(parts)
    if parts.config.max_grad_norm is not None:
        optimizers.clip(parts.config.max_grad_norm)
    share = sum(float(loss) * (factor / weight) for loss, factor in losses)
    (mean,) = parts.ranks.tally("recompute_gradients", share if parts.ranks.speaks_for_data else 0)
    return torch.tensor(mean.sum, dtype=torch.float64, device="cpu")


def _drop_unless_finite(parts: Parts) -> None:
    """The update cannot be left out any more, so it goes on with gradients of zero."""
    parameters = parts.optimizers.active_parameters()
    if parts.ranks.any("recomputed gradients", not gradients_are_finite(parameters)):
        for parameter in parameters:
            if parameter.grad is not None:
                parameter.grad.zero_()
        update = parts.state.global_step + 1
        parts.notices.warn(f"Recomputed gradients of update {update} are not finite, and dropped.")


def run_again(passes: list[Any], parts: Parts) -> None:
    """Attributes that differed between the micro-batches are, for each, as they were then."""
    varying = _varying_attributes(passes)
    now = [vars(owner)[name] for owner, name, _ in varying]
    try:
        for number, again in enumerate(passes):
            for owner, name, values in varying:
                vars(owner)[name] = values[number]
            parts.accumulator.begin_step_again(parts.state.global_step + 1)
            again()
    finally:
        for (owner, name, _), value in zip(varying, now, strict=True):
            vars(owner)[name] = value


def _varying_attributes(passes: list[RepeatablePass]) -> list[tuple[Any, str, list[Any]]]:
    varying = []
    for of_owner in zip(*(each.attributes for each in passes), strict=False):
        owner = of_owner[0][0]
        for name, present in vars(owner).items():
            values = [attributes.get(name, present) for _, attributes in of_owner]
            if any(value is not values[0] for value in values):
                varying.append((owner, name, values))
    return varying
