"""Decorators that narrow when a trainer's callback fires."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from ..core.errors import CallbackError
from .trainer import Trainer

F = TypeVar("F", bound=Callable[..., Any])


def every(steps: int) -> Callable[[F], F]:
    """Fire only for the events that belong to updates `steps`, 2 * `steps`, and so on."""
    if not isinstance(steps, int) or isinstance(steps, bool) or steps < 1:
        raise CallbackError(
            f"@every takes a positive count, as in @every(steps=10), not {steps!r}."
        )

    def is_due(trainer: Trainer) -> bool:
        update = trainer.current_update if hasattr(trainer, "_loop_parts") else 0
        return update > 0 and update % steps == 0

    return lambda callback: _only_if(is_due, callback)


def main_process_only(callback: F) -> F:
    """Fire only on rank 0."""
    return _only_if(lambda trainer: trainer.rank == 0, callback)


def training_only(callback: F) -> F:
    """Do not fire during evaluation."""
    return _only_if(lambda trainer: trainer.training, callback)


def _only_if(condition: Callable[[Trainer], bool], callback: F) -> F:
    def holds(args: tuple[Any, ...]) -> bool:
        for owner in args[:2]:  # a callback object's method takes the trainer second
            if isinstance(owner, Trainer):
                return condition(owner)
        raise CallbackError(f"{callback!r} is narrowed for a Trainer, but was not given one.")

    @functools.wraps(callback)
    def narrowed(*args: Any, **kwargs: Any) -> Any:
        return callback(*args, **kwargs) if holds(args) else None

    return cast(F, narrowed)
