"""Trial runs, which train in a scratch folder and leave stores and trackers alone."""

import contextlib
import math
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ...errors import TrainingError
from ...randomness import preserved_randomness
from ..checkpointer.user_state import callback_objects
from .undo import UndoPoint

Undone = Callable[[], contextlib.AbstractContextManager[None]]


def scratch_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="callback-trainer-trial-")


def undoing(trainer: Any, method: str) -> Undone:
    """A function for `with` blocks, after each of which the trainer is as it is now."""
    if trainer.is_running:
        raise TrainingError(f"{method}() makes a run of its own. Call it before train().")
    if trainer.world_size > 1:
        raise TrainingError(
            f"{method}() works on one process, and this job has {trainer.world_size}. Run the "
            "program once without its launcher for that."
        )
    given = [(type(r.given).__name__, r.given) for r in trainer._callback_plan.registrations]
    point = UndoPoint([("trainer", trainer), *given, *callback_objects(trainer)])

    @contextlib.contextmanager
    def undone() -> Iterator[None]:
        with preserved_randomness(trainer.device):
            try:
                yield
            finally:
                point.restore()

    return undone


def make_trial(trainer: Any, folder: Path) -> None:
    """From now on the trainer writes only into `folder`, and prints only warnings."""
    parts = trainer._loop_parts
    parts.config.output_dir, parts.config.resume = folder, "auto"
    parts.logger.journal.detach()
    parts.console.hush()
    trainer.control.is_trial = True
    for stage in ("save", "snapshot", "export"):
        trainer.add_callback(f"pre-{stage}", _confined(folder, stage), priority=math.inf)
    # Those of transformers that report to a tracker know nothing of trials.
    remove_callbacks(trainer, lambda cls: cls.__module__.startswith("transformers.integrations"))


def remove_callbacks(trainer: Any, is_unwanted: Callable[[type], bool]) -> None:
    """Remove the callback objects of such classes, or of their subclasses."""
    for registration in trainer._callback_plan.registrations:
        if any(map(is_unwanted, type(registration.given).__mro__)):
            trainer.callbacks.remove(registration.given)


def _confined(folder: Path, stage: str) -> Callable[[Any, Any], Path | None]:
    def confine(trainer: Any, destination: Any) -> Path | None:
        inside = Path(destination).absolute().is_relative_to(folder)
        return None if inside else folder / f"redirected-{stage}-{trainer.global_step}"

    return confine
