"""What the package's own subclasses of `Trainer` need of its parts.

These are no methods, since a user's subclass may have taken any name.
"""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

from ..data.source import DataSource
from .stages import Stages

T = TypeVar("T")


def on_main(trainer: Stages, place: str, work: Callable[[], T]) -> T:
    """The result of `work` on the main process, for all. `place` names it in errors."""
    return trainer._loop_parts.ranks.on_main(place, work)


def alone(trainer: Stages) -> contextlib.AbstractContextManager[None]:
    """On the main process: in the block, a stage waits for no other process."""
    return trainer._loop_parts.ranks.alone()


def examples_in(trainer: Stages, batch: Any) -> int:
    return trainer._loop_parts.fetcher.examples_in(batch)


def measure_loss_once(trainer: Stages, batch: Any) -> None:
    """For a `loss` that is known to be the model's own, although it is overridden."""
    parts = trainer._loop_parts
    if parts.weigher.fit is None:
        parts.weigher.measure(parts.model.unwrapped, batch)


def wrap_training_source(trainer: Stages, wrap: Callable[[DataSource], DataSource]) -> None:
    """Make the batches to train on out of the loader's, as by sampling answers."""
    trainer._loop_parts.data.wrap_train = wrap
