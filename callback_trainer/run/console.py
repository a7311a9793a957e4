"""Lines for people: on the terminal beside a progress bar, and in train.log."""

import contextlib
import errno
import io
import os
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TextIO

from loguru import logger
from tqdm import tqdm

from ..checkpoint.errors import writing
from ..config.credentials import redact
from ..core.errors import one_line, printable

_NOT_SHOWN = ("step", "epoch", "samples_per_second", "peak_memory_mb")
_ERASE_LINE = b"\r\x1b[K"


@contextlib.contextmanager
def _printing() -> Iterator[None]:
    """A closed terminal or pipe ends the printing, and not the run."""
    try:
        yield
    except (OSError, ValueError) as error:  # ValueError: the stream is closed
        if getattr(error, "errno", None) in (errno.EPIPE, errno.EIO):
            with contextlib.suppress(OSError, ValueError, AttributeError):
                _discard_output()


def _discard_output() -> None:
    """Otherwise the next print would raise, and Python's last flush would change the exit code."""
    lost = [sys.stderr.fileno()]
    if os.path.sameopenfile(lost[0], sys.stdout.fileno()):
        lost.append(sys.stdout.fileno())
    with open(os.devnull, "wb") as nowhere:
        for descriptor in lost:
            os.dup2(nowhere.fileno(), descriptor)


class _Bar(tqdm):  # type: ignore[type-arg]
    """A progress bar that other output erases, and that survives a closed terminal."""

    def display(self, msg: str | None = None, pos: int | None = None) -> Any:
        with _printing():
            drawn = super().display(msg, pos)
            # Other code prints without knowing of the bar. An "erase line" waits unflushed in
            # each stream's buffer, so that it reaches the terminal just ahead of their text.
            for stream in (sys.stdout, sys.stderr) if msg is None else ():
                buffer = getattr(stream, "buffer", None)
                if isinstance(buffer, io.BufferedWriter) and stream.isatty():
                    buffer.write(_ERASE_LINE)
            return drawn


class Console:
    """What a process says to people: on the terminal, in train.log and as a progress bar.

    Routine lines come from the main process alone. Secrets are hidden in every line.
    """

    def __init__(self, is_main: bool, progress: bool) -> None:
        self._is_main, self._progress = is_main, progress and is_main
        self._is_hushed = False
        self._file: TextIO | None = None
        self._unwritten: list[str] = []
        self._bar: _Bar | None = None
        self._total: int | None = None
        self._started = (time.monotonic(), 0)

    def hush(self) -> None:
        """From now on, only warnings and errors reach the terminal."""
        self._progress, self._is_hushed = False, True

    def say(self, message: str, level: str = "INFO", *, routine: bool = False) -> None:
        """Routine lines reach the terminal only with `progress`."""
        if routine and not self._is_main:
            return
        if self._is_hushed and level == "INFO":
            return
        message = printable(redact(str(message)))
        shown = (self._progress or not routine) and sys.stderr is not None
        if not self._through_loguru(message, level) and shown:
            prefix = "" if level == "INFO" else f"{level.capitalize()}: "
            with _printing():
                tqdm.write(prefix + message, file=sys.stderr)
        self.write(message, level)

    def _through_loguru(self, message: str, level: str) -> bool:
        """After `logger.enable("callback_trainer")`, the user's sinks take the terminal's place."""
        taken: list[str] = []  # loguru evaluates a lazy argument only if it logs the message
        logger.opt(lazy=True, depth=2).log(level, "{}", lambda: taken.append(message) or message)  # type: ignore[func-returns-value]
        return bool(taken)

    def write(self, message: str, level: str) -> None:
        """To train.log alone."""
        # Further lines are indented, so that none can pass for an entry of its own.
        message = printable(redact(message)).replace("\n", "\n    ")
        line = f"{time.strftime('%Y-%m-%d %H:%M:%S')} {level:<7} {message}\n"
        if self._file is None:
            self._unwritten = [*self._unwritten[-999:], line]
            return
        # A full disk is reported where it matters, at a save. Another thread may close the file.
        with contextlib.suppress(OSError, ValueError):
            path = Path(self._file.name)
            if not path.exists() and path.parent.is_dir():  # it was removed, or rotated away
                removed, self._file = self._file, _open_log(path)
                removed.close()
            self._file.write(line)

    @contextlib.contextmanager
    def logging_to(self, path: Path) -> Iterator[None]:
        """The user's own loguru messages go to the file too."""
        with writing(path):
            file = _open_log(path)
            file.writelines(self._unwritten)
        self._file, self._unwritten = file, []
        sink = logger.add(
            lambda message: self.write(message.rstrip("\n"), message.record["level"].name),
            level="INFO" if self._is_main else "WARNING",
            format="{message}",
            filter={"callback_trainer": False},
        )
        try:
            yield
        finally:
            file, self._file = self._file, None
            with contextlib.suppress(ValueError):  # the user has removed all sinks
                logger.remove(sink)
            with contextlib.suppress(OSError):
                file.close()

    @contextlib.contextmanager
    def progress_from(self, step: int, total: int | None) -> Iterator[None]:
        self._total, self._started = total, (time.monotonic(), step)
        with _printing():
            if self._progress and sys.stderr is not None and sys.stderr.isatty():
                self._bar = _Bar(
                    initial=step, total=total, unit="step", leave=False, dynamic_ncols=True
                )
        try:
            yield
        finally:
            if self._bar is not None:
                with _printing():
                    self._bar.close()
            self._bar = None

    def counting(self, batches: Iterable[Any], total: int | None) -> Iterator[Any]:
        """The batches, with a bar of their own."""
        if not (self._progress and sys.stderr is not None and sys.stderr.isatty()):
            return iter(batches)
        return iter(_Bar(batches, total=total, unit="batch", leave=False, dynamic_ncols=True))

    def advance(self) -> None:
        if self._bar is not None:
            self._bar.update()

    def show_record(self, record: Mapping[str, Any]) -> None:
        step = record["step"]
        parts = [f"step {step}" + (f"/{self._total}" if self._total else "")]
        parts += [f"{one_line(k)} {_short(v)}" for k, v in record.items() if k not in _NOT_SHOWN]
        if "samples_per_second" in record:
            parts.append(f"{_short(record['samples_per_second'])} samples/s")
            since, first = self._started
            if self._total and first < step < self._total:
                left = (time.monotonic() - since) / (step - first) * (self._total - step)
                parts.append(f"{tqdm.format_interval(left)} left")
        if self._bar is not None and "loss" in record:
            self._bar.set_postfix_str(f"loss {_short(record['loss'])}", refresh=False)
        self.say(" | ".join(parts), routine=True)


def _open_log(path: Path) -> TextIO:
    return path.open("a", buffering=1, encoding="utf-8", errors="backslashreplace")


def _short(value: Any) -> str:
    if not isinstance(value, float):
        return one_line(value)
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"
