"""A checker's folder: `rank-R/update-N.jsonl`, with tensors in `rank-R/update-N/`."""

import collections
import json
import re
import shutil
from pathlib import Path
from typing import Any, TextIO

import numpy as np
from numpy.typing import NDArray

from ..checkpoint.errors import writing
from ..core.errors import UserError
from .options import CheckerOptions
from .summaries import summarise

Record = dict[str, Any]
IDENTITY = ("update", "rank", "micro_batch", "name", "call", "direction", "slot")
_FILE = re.compile(r"update-(\d+)\.jsonl")


def update_files(folder: Path) -> dict[int, Path]:
    matches = ((_FILE.fullmatch(path.name), path) for path in folder.glob("update-*.jsonl"))
    return dict(sorted((int(match[1]), path) for match, path in matches if match))


class RecordWriter:
    """The writer of one process's records, with a file for each update."""

    def __init__(self, folder: Path, rank: int, options: CheckerOptions) -> None:
        self._folder, self._rank, self._options = folder / f"rank-{rank}", rank, options
        self._file: TextIO | None = None
        self._update = self._position = 0
        self._seen: collections.Counter[tuple[Any, ...]] = collections.Counter()

    def write(self, label: Record, dtype: str, shape: list[int], array: NDArray[Any]) -> Record:
        """`label` has every key of `IDENTITY` but the rank."""
        with writing(self._folder):
            file = self._open(label["update"])
            record = {"position": self._position, "rank": self._rank, **label}
            key = tuple(record[name] for name in IDENTITY)
            if repeats := self._seen[key]:  # a second backward pass through one graph
                record["slot"] += f" (pass {repeats + 1})"
            self._seen[key] += 1
            self._position += 1
            record |= {"dtype": dtype, "shape": shape, **summarise(array, self._options)}
            if self._options.save_tensors:
                words = "-".join(str(record[k]) for k in ("micro_batch", "name", "call", "slot"))
                name = (
                    f"{record['position']:05}-{re.sub(r'[^A-Za-z0-9_.-]+', '_', words)[:150]}.npy"
                )
                record["file"] = f"update-{self._update}/{name}"
                np.save(self._folder / record["file"], array, allow_pickle=False)
            file.write(json.dumps(record) + "\n")
        return record

    def _open(self, update: int) -> TextIO:
        if update != self._update:
            self.close()
            self._update, self._position = update, 0
            self._seen.clear()
            self._make_room(update)
        if self._file is None:
            self._file = (self._folder / f"update-{update}.jsonl").open("a", 1, encoding="utf-8")
        return self._file

    def _make_room(self, update: int) -> None:
        """Records of this update and later are from before a resume."""
        self._folder.mkdir(parents=True, exist_ok=True)
        files = update_files(self._folder)
        earlier = [number for number in files if number < update]
        keep = self._options.keep_last
        kept = earlier if keep is None else earlier[max(0, len(earlier) - keep + 1) :]
        for number, file in files.items():
            if number not in kept:
                shutil.rmtree(file.with_suffix(""), ignore_errors=True)
            if number >= update:
                file.unlink()
        if self._options.save_tensors:
            (self._folder / f"update-{update}").mkdir(exist_ok=True)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        self._file = None


class RecordFolder:
    """A checker's folder, or a run's with one in it."""

    def __init__(self, given: Path) -> None:
        self.given = given
        self.path = given / "precision" if (given / "precision").is_dir() else given
        self._files = [update_files(rank) for rank in sorted(self.path.glob("rank-*"))]
        self.updates = sorted({update for files in self._files for update in files})
        self.cut_short: str | None = None
        """Says where, once a half-written last record has been met."""
        if not any(file.stat().st_size for files in self._files for file in files.values()):
            raise UserError(
                f"{given} has no records of the precision checker. Train with --precision-check "
                "level=1, or add the PrecisionChecker callback."
            )

    def read(self, update: int) -> dict[tuple[Any, ...], Record]:
        found = {}
        for file in (files[update] for files in self._files if update in files):
            lines = file.read_bytes().splitlines(keepends=True)
            for number, line in enumerate(lines, 1):
                try:
                    record = json.loads(line) if line.strip() else None
                    if record is not None:
                        found[tuple(record[name] for name in IDENTITY)] = record
                except (ValueError, KeyError, TypeError):
                    if number < len(lines):
                        raise UserError(
                            f"{file}, line {number}: this is no record. Record the run again."
                        ) from None
                    self.cut_short = (
                        f"{file} ends in a half-written record, as a killed run's does."
                    )
        return found

    def tensor_file(self, record: Record) -> Path | None:
        file = self.path / f"rank-{record['rank']}" / record.get("file", "none")
        return file if file.is_file() else None


def load_tensor(file: Path) -> NDArray[Any]:
    try:
        array: NDArray[Any] = np.load(file, allow_pickle=False)
    except (OSError, ValueError, EOFError) as error:
        raise UserError(f"{file} is not a plain array: {error} Record the run again.") from None
    return array
