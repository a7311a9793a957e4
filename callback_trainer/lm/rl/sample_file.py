"""completions.jsonl, in which a person can read what the model answers."""

import contextlib
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ...checkpoint.errors import writing
from ...config.run_files import replace_text


class SampleFile:
    """A file with a line for each answer. A step has at most one group for each split."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._written: set[tuple[int, str]] | None = None

    def add(self, step: int, split: str, answers: Iterable[Mapping[str, Any]]) -> None:
        """Training's answers replace those of this step and later, which a resume has undone."""
        with writing(self._path):
            if self._written is None:
                self._written = self._keep_before(None)
            if split == "train" and any(earlier >= step for earlier, _ in self._written):
                self._written = self._keep_before(step)
            if (step, split) not in self._written:
                self._written.add((step, split))
                with self._path.open("a", encoding="utf-8") as file:
                    file.writelines(_line({"step": step, "split": split, **a}) for a in answers)

    def _keep_before(self, step: int | None) -> set[tuple[int, str]]:
        kept = [record for record in self._records() if step is None or record["step"] < step]
        self._path.parent.mkdir(parents=True, exist_ok=True)
        replace_text(self._path, "".join(map(_line, kept)))
        return {(record["step"], record["split"]) for record in kept}

    def _records(self) -> Iterator[dict[str, Any]]:
        for line in self._path.read_bytes().split(b"\n") if self._path.exists() else ():
            with contextlib.suppress(ValueError):  # a killed run may have left half of a line
                yield json.loads(line)


def _line(record: Mapping[str, Any]) -> str:
    text = json.dumps(record, ensure_ascii=False, default=str)
    # Some readers end a line at these too.
    return text.translate({ord(c): f"\\u{ord(c):04x}" for c in "\x85\u2028\u2029"}) + "\n"
