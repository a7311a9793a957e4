"""A look at the checkpoint that a run will go on from, for parts that must be built to fit it."""

import contextlib
from pathlib import Path
from typing import Any

from ..randomness import CPU
from .folders import saved_folders
from .format import SHARED, Checkpoint

_NEEDED = (SHARED, "rank-0.json", "tensors.json")


def stored_checkpoint(run: Path, resume: Any) -> Checkpoint | None:
    """It has not been verified: resuming does that, and says what is wrong."""
    if resume == "auto":
        saved = [*saved_folders(run, "checkpoint"), *saved_folders(run, "snapshot")]
        folders = [folder for _, folder in sorted(saved, reverse=True)]
    else:
        folders = [Path(resume)] if resume else []
    for folder in folders:
        with contextlib.suppress(ValueError, KeyError):
            if all((folder / name).exists() for name in _NEEDED):
                return Checkpoint(folder, rank=0)
    return None


def stored_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    return dict(checkpoint.load(checkpoint.shared["config"], CPU))
