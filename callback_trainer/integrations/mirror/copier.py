"""The thread that copies, and what it does about a store that fails."""

import math
import threading
import time
from collections.abc import Callable

from ...core.errors import UserError
from .claim import AnotherRun
from .upload import Uploader, Wanted

_LONGEST_PAUSE_SECONDS = 60.0
_REMINDER_SECONDS = 600.0


def pause_after(failures: int) -> float:
    return min(2.0 ** min(failures - 1, 10), _LONGEST_PAUSE_SECONDS)


class Copier:
    """A thread that works towards the latest `Wanted`. Requests that pile up make one round."""

    def __init__(
        self, connect: Callable[[], Uploader], report: Callable[[str, str], None], retries: int
    ) -> None:
        self._connect, self._report, self._retries = connect, report, retries
        self._changed = threading.Condition()
        self._wanted: Wanted | None = None
        self._back_to: list[int] = []
        self._closing = False
        self._failures, self._reported_at = 0, -math.inf
        self._last_error: Exception | None = None
        self._thread = threading.Thread(
            target=self._work, name="callback-trainer-mirror", daemon=True
        )
        self._thread.start()

    def request(self, wanted: Wanted, back_to: int | None) -> None:
        """With `back_to`, the copies after that step are set aside first."""
        with self._changed:
            self._wanted = wanted
            if back_to is not None:
                self._back_to.append(back_to)
            if not self._failures:  # a failing store keeps its pause
                self._changed.notify()

    def close(self, wait: bool) -> Exception | None:
        """End the thread after the last request. Gives the error, if it has run out of retries."""
        with self._changed:
            self._closing = True
            self._changed.notify()
        if wait:
            self._thread.join()
        return self._last_error

    def _work(self) -> None:
        last_tries = 0
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._wanted is not None or self._closing)
                wanted, back_to, closing = self._wanted, list(self._back_to), self._closing
            if wanted is None:
                return
            try:
                self._copy(wanted, back_to)
            except Exception as error:  # each store has errors of its own
                last_tries += closing
                if last_tries > self._retries or (closing and isinstance(error, AnotherRun)):
                    self._last_error = error
                    return
                self._note_failure(error)
                with self._changed:
                    if self._closing == closing:
                        self._changed.wait(pause_after(last_tries or self._failures))

    def _copy(self, wanted: Wanted, back_to: list[int]) -> None:
        uploader = self._connect()
        if back_to:
            uploader.go_back(min(back_to))
            with self._changed:
                del self._back_to[: len(back_to)]
        uploader.copy(wanted)
        if self._failures:
            self._report("The store works again.", "INFO")
        with self._changed:
            self._failures, self._reported_at = 0, -math.inf
            if self._wanted is wanted:
                self._wanted = None

    def _note_failure(self, error: Exception) -> None:
        self._failures += 1
        if time.monotonic() - self._reported_at > _REMINDER_SECONDS:
            self._reported_at = time.monotonic()
            self._report(f"Cannot copy: {cause_of(error)} It will be tried again.", "WARNING")


def cause_of(error: BaseException) -> str:
    kind = "" if isinstance(error, UserError) else f"{type(error).__name__}: "
    return f"{kind}{str(error).rstrip('.')}."
