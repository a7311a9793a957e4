"""Finding the first tensor that differs between two recorded runs. Imports no torch."""

import collections
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..config.run_files import CONFIG
from ..config.yaml_files import read_yaml
from ..core.errors import UserError
from .records import Record, RecordFolder, load_tensor
from .summaries import STATISTICS


class Difference(NamedTuple):
    """A tensor in which two runs differ, and how."""

    record: Record
    detail: str

    @property
    def where(self) -> str:
        r = self.record
        return (
            f"{r['name']}, {r['direction']} {r['slot']}, in update {r['update']} "
            f"(micro-batch {r['micro_batch']}, call {r['call']}, rank {r['rank']})"
        )


@dataclass
class Comparison:
    """What comparing two runs' records has found."""

    first: Difference | None = None
    methods: collections.Counter[str] = field(default_factory=collections.Counter)
    differing_by_update: collections.Counter[int] = field(default_factory=collections.Counter)
    one_sided: int = 0
    differences: list[Difference] = field(default_factory=list)
    """All of them, if that was asked for."""


def compare(
    a: RecordFolder, b: RecordFolder, atol: float, rtol: float, keep_all: bool
) -> Comparison:
    result = Comparison()
    for left, right in _pairs(a, b):
        if left is None or right is None:
            record, side = (left, a) if left else (right, b)
            detail: str | None = f"it is only in {side.given}"
            result.one_sided += 1
        else:
            record = left
            method, detail = _compare_pair(
                left, right, a.tensor_file(left), b.tensor_file(right), atol, rtol
            )
            result.methods[method] += 1
        if detail is not None and record is not None:
            result.first = result.first or Difference(record, detail)
            result.differing_by_update[record["update"]] += 1
            result.differences += [Difference(record, detail)] * keep_all
    return result


def _pairs(a: RecordFolder, b: RecordFolder) -> Iterator[tuple[Record | None, Record | None]]:
    """In running order. What a killed run had no time to write is not held against it."""
    for update in sorted({*a.updates, *b.updates}):
        left, right = a.read(update), b.read(update)
        either = right | left
        for key in sorted(
            either, key=lambda k: (either[k]["position"], either[k]["rank"], k not in left)
        ):
            if not ((a.cut_short and key not in left) or (b.cut_short and key not in right)):
                yield left.get(key), right.get(key)


def _compare_pair(
    a: Record, b: Record, file_a: Path | None, file_b: Path | None, atol: float, rtol: float
) -> tuple[str, str | None]:
    hashed = "md5" in a and "md5" in b and a["md5_tolerance"] == b["md5_tolerance"]
    method = "saved tensors" if file_a and file_b else "hashes" if hashed else "statistics"
    if a["shape"] != b["shape"]:
        return method, f"its shape is {tuple(a['shape'])} against {tuple(b['shape'])}"
    if file_a and file_b:
        detail = _errors(load_tensor(file_a), load_tensor(file_b), atol, rtol)
    elif hashed and a["md5"] == b["md5"]:
        detail = None
    else:
        detail = _errors(_statistics(a), _statistics(b), *((0, 0) if hashed else (atol, rtol)))
        detail = detail and f"{detail}, in its statistics"
        if hashed:
            detail = f"its hashes differ; {detail or 'its statistics do not'}"
    if (a["nan"], a["inf"]) != (b["nan"], b["inf"]):
        detail = f"it has {a['nan']} NaN and {a['inf']} Inf against {b['nan']} and {b['inf']}"
    if detail and a["dtype"] != b["dtype"]:
        detail += f" ({a['dtype']} against {b['dtype']})"
    return method, detail


def _statistics(record: Record) -> NDArray[Any]:
    return np.array([*(record[name] or 0 for name in STATISTICS), *record["first"]], np.float64)


def _errors(a: NDArray[Any], b: NDArray[Any], atol: float, rtol: float) -> str | None:
    if a.shape != b.shape:
        return f"its arrays have the shapes {a.shape} and {b.shape}"
    with np.errstate(all="ignore"):
        # Token ids are not nearly equal, however large they are.
        whole_numbers = a.dtype.kind in "biu" and b.dtype.kind in "biu"
        close = a == b if whole_numbers else np.isclose(a, b, rtol, atol, equal_nan=True)
        if close.all():
            return None
        ours, theirs = a[~close].astype(np.float64), b[~close].astype(np.float64)
        worst = np.abs(ours - theirs).argmax()
        absolute = abs(ours[worst] - theirs[worst])
        relative = absolute / max(abs(ours[worst]), abs(theirs[worst]))
    return f"absolute error {absolute:.3g}, relative error {relative:.3g}"


def config_differences(a: RecordFolder, b: RecordFolder) -> dict[str, tuple[Any, Any]] | None:
    """`None` unless both are in a run folder."""
    with contextlib.suppress(UserError, TypeError):
        left, right = (dict(read_yaml(side.path.resolve().parent / CONFIG)[0]) for side in (a, b))
        return {k: (left.get(k), right.get(k)) for k in left | right if left.get(k) != right.get(k)}
    return None
