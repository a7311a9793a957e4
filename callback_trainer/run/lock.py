"""One `train()` at a time in a run folder."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from ..checkpoint.errors import CheckpointError, writing


@contextlib.contextmanager
def locked(run: Path) -> Iterator[None]:
    lock = FileLock(run / ".lock")
    with writing(run):
        run.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=1)
        except Timeout:
            raise CheckpointError(
                f"Another train() is running in {run}. Stop it, or choose another output_dir."
            ) from None
    try:
        yield
    finally:
        lock.release()
