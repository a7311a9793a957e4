"""metrics.jsonl: one line per step."""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from ...checkpoint.errors import writing


class MetricsFile:
    def __init__(self, path: Path, last_step: int, last_record: dict[str, Any] | None) -> None:
        """Drops what a stopped run wrote after `last_step`, since it will be written again."""
        self._path = path
        with writing(path):
            self._file = path.open("a+b", buffering=0)
            self._last: tuple[int, int] | None = None  # the last line's step, and where it starts
            end = 0
            for start, line in _lines_backwards(self._file):
                step = _step_of(line)
                if step is not None and step <= last_step:
                    self._last, end = (step, start), start + len(line)
                    break
            self._file.truncate(end)
        if last_record is not None and self._last and self._last[0] == last_record["step"]:
            self.write(last_record)  # as the checkpoint knew it

    def write(self, record: Mapping[str, Any]) -> None:
        """Replaces the last line if that is of the same step."""
        with writing(self._path):
            if self._last is not None and self._last[0] == record["step"]:
                self._file.truncate(self._last[1])
            self._last = record["step"], self._file.seek(0, os.SEEK_END)
            self._file.write(json.dumps(record).encode() + b"\n")

    def sync(self) -> None:
        with writing(self._path):
            os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


def _step_of(line: bytes) -> int | None:
    try:
        return int(json.loads(line)["step"]) if line.endswith(b"\n") else None
    except (ValueError, KeyError, TypeError):
        return None


def _lines_backwards(file: BinaryIO) -> Iterator[tuple[int, bytes]]:
    """Each line with its offset, reading no more than is asked for."""
    position, tail = file.seek(0, os.SEEK_END), b""
    while position:
        size = min(position, 1 << 16)
        position -= size
        file.seek(position)
        block = file.read(size) + tail
        lines, end = block.splitlines(keepends=True), position + len(block)
        tail = lines.pop(0) if position else b""
        for line in reversed(lines):
            end -= len(line)
            yield end, line
