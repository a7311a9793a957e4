"""Telling every process of a job about the first error on any of them.

The error goes through a file in the run folder, because no message would reach a process that is
stuck or waits in a collective.
"""

import contextlib
import json
import os
import threading
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ..config.credentials import redact

Failure = dict[str, Any]
_POLL_SECONDS = 0.5
_GRACE_SECONDS = 3.0


def describe(error: BaseException, rank: int) -> Failure:
    return {
        "rank": rank,
        "type": type(error).__name__,
        "message": str(error),
        "traceback": "".join(traceback.format_exception(error)),
    }


def redacted(failure: Failure) -> Failure:
    """The failure as it may be written down: an error can quote a secret."""
    return {key: redact(text) if isinstance(text, str) else text for key, text in failure.items()}


class FailureRelay:
    """The file that holds the first failure of a job, which any process may write or read."""

    def __init__(self, run: Path) -> None:
        self._file = run / ".failure.json"

    def clear(self) -> None:
        self._file.unlink(missing_ok=True)

    def first(self, own: Failure | None = None) -> Failure | None:
        """The job's first failure. `own` becomes that if there has been none."""
        if own is not None:
            with contextlib.suppress(OSError), self._file.open("x", encoding="utf-8") as file:
                file.write(json.dumps(redacted(own)))
        with contextlib.suppress(OSError, ValueError):
            first = dict(json.loads(self._file.read_bytes()))
            if own is not None and first.get("message") == redact(own["message"]):
                first["message"] = own["message"]  # so that the caller knows it for its own
            return first
        return own

    @contextlib.contextmanager
    def watched(
        self, report: Callable[[Failure], None], update_seconds: Callable[[], float]
    ) -> Iterator[None]:
        """End this process if another has failed and this one does not notice in time.

        It notices at its next collective, which may be a whole update away.
        """
        done = threading.Event()

        def watch() -> None:
            while not done.wait(_POLL_SECONDS):
                if (failure := self.first()) and not done.wait(
                    _GRACE_SECONDS + 2 * update_seconds()
                ):
                    try:
                        report(failure)
                    finally:
                        os._exit(1)

        threading.Thread(target=watch, name="callback-trainer-failures", daemon=True).start()
        try:
            yield
        finally:
            done.set()
