"""The log's records, in memory and in metrics.jsonl, which are kept equal."""

import contextlib
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ..checkpoint.errors import reading, writing
from ..checkpoint.folders import set_aside
from ..checkpoint.manifest import sync
from ..metrics.history import History, Record, as_lines


class Journal:
    """The log's records. Every process has them, and only the main one attaches the file."""

    def __init__(self, history: History, warn: Callable[[str], None]) -> None:
        self.history, self._warn = history, warn
        self._file: Path | None = None
        self._last_line = 0  # where it starts
        self._origin: Path | None = None
        """The file that the records in memory are from."""
        self._postponed: tuple[Mapping[str, Any], Path, bytes] | None = None
        self._run_has_ended = False

    def add(self, record: Record) -> None:
        before, merged = self.history.last(), self.history.add(record)
        if self._file is None or not self._is_still_there():
            return
        with writing(self._file), self._file.open("r+b") as file:
            if before is not None and before.get("step") == merged["step"]:
                file.truncate(self._last_line)
            self._last_line = file.seek(0, os.SEEK_END)
            file.write(as_lines([merged]))

    def sync(self) -> None:
        if self._file is not None and self._is_still_there():
            with writing(self._file):
                sync(self._file)

    def _is_still_there(self) -> bool:
        assert self._file is not None
        if self._file.exists():
            return True
        self._warn(
            f"{self._file} is gone, so the run folder seems to have been removed, with its "
            "checkpoints. It is made again, and gets the records that are in memory."
        )
        self.attach(self._file)
        return False

    def attach(self, path: Path) -> None:
        """Make the file end as the history does. What a stopped run wrote after that goes."""
        earlier, last = self.history.lines_before_last(), self.history.last()
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            present = read_records(path)
            start = 0 if present.startswith(earlier) else present.rfind(earlier)
            if present and (start < 0 or not _is_same_file(self._origin, path)):
                moved = set_aside(path.parent, path)
                self._warn(f"The earlier metrics are not of this run's state, and are now {moved}.")
                present = b""
            with path.open("ab") as file:
                if present:
                    self._last_line = file.truncate(start + len(earlier))
                else:
                    self._last_line = file.write(earlier)
                file.write(as_lines([] if last is None else [last]))
        self._file = self._origin = path

    def detach(self) -> None:
        """Write to no file until `attach`."""
        self._file = None

    def state_dict(self) -> Mapping[str, Any]:
        return self._postponed[0] if self._postponed else self.history.state_dict()

    def load_state_dict(self, state: Mapping[str, Any], origin: Path, lines: bytes) -> None:
        """`origin` is the metrics file of the run that saved the state, and `lines` its content."""
        if self._run_has_ended:
            self._postponed = state, origin, lines
            return
        self.history.load_state_dict(state, state["lines"].encode() if "lines" in state else lines)
        self._file, self._origin, self._postponed = None, origin, None

    def end_run(self) -> None:
        """Its records stay whole after a later load, unless training goes on from there."""
        self._run_has_ended = True

    def begin_run(self) -> None:
        self._run_has_ended = False
        if self._postponed is not None:
            self.load_state_dict(*self._postponed)


def read_records(path: Path) -> bytes:
    """A file that cannot be read must not pass for an empty one, which would be written anew."""
    with reading(path), contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return path.read_bytes()
    return b""


def _is_same_file(one: Path | None, other: Path) -> bool:
    return one is not None and one.resolve() == other.resolve()
