"""Errors in saving and loading."""

import contextlib
import errno
from collections.abc import Iterator
from pathlib import Path

from ..core.errors import UserError


class CheckpointError(UserError):
    """A run folder or a checkpoint cannot be written or used."""


class DamagedCheckpoint(CheckpointError):
    """A checkpoint fails verification, so an older one may take its place."""


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failure to write into a message with file, cause and remedy."""
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "Free some space" if full else "Make the folder writable"
        raise CheckpointError(
            f"Cannot write {error.filename or path}: {error.strerror or error}. {remedy}, or "
            "choose another output_dir. Earlier checkpoints are untouched."
        ) from error


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """The same for a failure to read."""
    try:
        yield
    except OSError as error:
        raise CheckpointError(
            f"Cannot read {error.filename or path}: {error.strerror or error}. Nothing is lost; "
            "try again once it can be read."
        ) from error
