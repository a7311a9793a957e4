"""Values on their way to a tracker, which may be down or may refuse a name."""

import collections
import re
import time
from collections.abc import Callable
from typing import Any

from ...metrics.media import split_media
from .runs import Outcome, TrackerRun

Values = dict[str, Any]
_SLOW_SECONDS = 1.0
_PAUSE_FACTOR = 10
"""After a slow failure comes a pause so many times as long, to limit its cost to training."""
_LONGEST_NAME = 200


def is_outage(error: BaseException | None) -> bool:
    """Whether the error, or one that caused it, is a network's or a disk's, and may pass."""
    lasting = (ValueError, PermissionError, FileNotFoundError, FileExistsError)
    while error is not None and not isinstance(error, OSError):
        error = error.__cause__ or error.__context__
    if error is None or isinstance(error, (*lasting, NotADirectoryError, IsADirectoryError)):
        return False
    status = getattr(getattr(error, "response", None), "status_code", 500)
    return status >= 500 or status == 429


class Outbox:
    """What one tracker has yet to get. Only `open` passes the tracker's errors on."""

    def __init__(
        self, start: Callable[[], TrackerRun], settings: Values, report: Callable[[str], None]
    ) -> None:
        self._start, self._settings, self._report = start, settings, report
        self._run: TrackerRun | None = None
        self._waiting: collections.deque[tuple[int, Values]] = collections.deque()
        self._refused: list[tuple[int, Values]] = []
        """They get one more try at the end, since not every outage looks like one."""
        self._names: dict[str, str] = {}
        """What the tracker calls the metrics whose own names it has refused."""
        self._next_try = 0.0
        self._last_error: str | None = None

    def open(self) -> TrackerRun:
        if self._run is None:
            self._run = self._start()
        return self._run

    def send(self, values: Values, step: int) -> None:
        # Each of the media on its own, so that an outage has none of them sent twice.
        numbers, media = split_media(values)
        items = [numbers, *({name: each} for name, each in media.items())]
        self._waiting.extend((step, item) for item in items if item)
        self._flush(is_last=False)

    def went_back(self, step: int) -> None:
        self._waiting = collections.deque(item for item in self._waiting if item[0] <= step)
        self._refused = [item for item in self._refused if item[0] <= step]
        if self._run is not None:
            self._attempt(self._run.went_back, step)

    def close(self, outcome: Outcome) -> None:
        self._waiting.extendleft(reversed(self._refused))
        self._refused = []
        self._flush(is_last=True)
        if lacking := [*self._refused, *self._waiting]:
            steps = sorted(step for step, _ in lacking)
            self._report(
                f"lacks values of steps {steps[0]} to {steps[-1]}: {self._last_error} The run's "
                "own record is metrics.jsonl."
            )
        if self._run is not None:
            self._attempt(self._run.finish, outcome)

    def note_failure(self, error: Exception, since: float) -> None:
        now = time.monotonic()
        if now - since > _SLOW_SECONDS:
            self._next_try = now + _PAUSE_FACTOR * (now - since)
        is_first = self._last_error is None
        self._last_error = f"{type(error).__name__}: {str(error).rstrip('.')}."
        if is_first:
            self._report(f"failed: {self._last_error} Training goes on, and it is tried again.")

    def _attempt(self, call: Callable[..., object], *arguments: object) -> bool:
        since = time.monotonic()
        try:
            call(*arguments)
        except Exception as error:  # each tracker has errors of its own
            self.note_failure(error, since)
            return False
        return True

    def _flush(self, is_last: bool) -> None:
        while self._waiting and (is_last or time.monotonic() >= self._next_try):
            if not self._attempt(self._deliver, *self._waiting[0]):
                return
            self._waiting.popleft()

    def _deliver(self, step: int, values: Values) -> None:
        """Raises only for an outage. What the tracker refuses is tried under a plainer name."""
        run = self.open()
        if self._settings:
            settings, self._settings = self._settings, {}
            self._attempt(run.store_settings, settings)
        since = time.monotonic()
        if not _refusal(run, {self._names.get(k, k): v for k, v in values.items()}, step):
            return
        for name, value in values.items():
            error = _refusal(run, {self._names.get(name, name): value}, step)
            plain = self._plain_name(name, taken=[*values, *self._names.values()])
            if error and plain and not _refusal(run, {plain: value}, step):
                self._names[name] = plain
                self._report(f"refuses the name {name!r}, so it has that metric as {plain!r}.")
            elif error:
                self._refused.append((step, {name: value}))
                self.note_failure(error, since)

    def _plain_name(self, name: str, taken: list[str]) -> str | None:
        """`None` if the name is as plain as it can be."""
        plain = re.sub(r"\W", "_", name.replace("@", "_at_"), flags=re.ASCII)[:_LONGEST_NAME]
        if plain == name or name in self._names:
            return None
        while plain in taken:
            plain += "_"
        return plain


def _refusal(run: TrackerRun, values: Values, step: int) -> Exception | None:
    numbers, media = split_media(values)
    try:
        if numbers:
            run.log(numbers, step)
        for name, each in media.items():
            run.log_media(name, each, step)
    except Exception as error:
        if is_outage(error):
            raise
        return error
    return None
