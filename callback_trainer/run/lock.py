"""One `train()` at a time in a run folder."""

import contextlib
import errno
import json
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from ..checkpoint.errors import CheckpointError, writing
from ..config.run_files import RESULT, is_live

_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL)


@contextlib.contextmanager
def locked(run: Path) -> Iterator[None]:
    # No marker file in place of a real lock: that of a lost machine would block the run for good.
    lock = FileLock(run / ".lock", fallback_to_soft=False)
    with writing(run):
        run.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=1)
        except Timeout:
            raise CheckpointError(
                f"Another train() is running in {run}. Stop it, or choose another output_dir."
            ) from None
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            _refuse_live_run(run)
    try:
        yield
    finally:
        lock.release()


def _refuse_live_run(run: Path) -> None:
    """On a mount without locks, the other run's heartbeat gives it away."""
    try:
        live = is_live(json.loads((run / RESULT).read_bytes()))
    except (OSError, ValueError, KeyError, TypeError, OverflowError):
        return
    if live:
        raise CheckpointError(
            f"Another train() is running in {run}, or was less than a minute ago. Stop it and "
            "wait, or choose another output_dir."
        )
