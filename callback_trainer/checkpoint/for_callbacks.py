"""What a callback needs in order to keep a run's checkpoints and go back to them."""

from collections.abc import Iterable
from pathlib import Path

from .folders import pin
from .manifest import verify


def pin_checkpoints(run_folder: Path, folders: Iterable[str]) -> None:
    """Keep `keep_last` from deleting these folders, which are named from the run folder.

    They replace those of the previous call. Call it on the main process.
    """
    pin(run_folder, folders)


def verify_checkpoint(folder: Path) -> bool:
    """Whether a checkpoint's values are finite. It raises `CheckpointError` if a byte is wrong."""
    return verify(folder).finite is not False
