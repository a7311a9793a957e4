"""`eval_share`: which rows are held out."""

import hashlib
import itertools
import math
import random
from collections.abc import Iterable, Iterator

from .cells import texts_in
from .formats import Row


def split_rows(rows: Iterable[Row], share: float, method: str, split: str) -> Iterator[Row]:
    """The rows of one side, `train` or `eval`. `method` is the key `eval_split`."""
    sides: Iterable[tuple[Row, str]]
    if not share:
        sides = zip(rows, itertools.repeat("train"))
    elif method == "content":
        sides = ((row, "eval" if _lot(row) < share else "train") for row in rows)
    else:
        sides = _by_position(rows, share, method)
    return (row for row, side in sides if side == split)


def least_share(rows: Iterable[Row], share: float) -> float:
    """`share`, or just enough for one row if by chance it holds out none of that many rows."""
    count, lowest = 0, 1.0
    for row in rows:
        count, lowest = count + 1, min(lowest, _lot(row))
        if lowest < share:
            return share
    return math.nextafter(lowest, 1) if count * share + 1e-9 >= 1 else share


def _lot(row: Row) -> float:
    """A number from 0 to 1 that depends on nothing but the words of the row.

    Stored runs rely on it: were it computed otherwise, they would evaluate on rows they trained on.
    """
    said = [row[column] for column in sorted(row.form) if column != "label"]
    words = " ".join(texts_in(said)).split()
    digest = hashlib.blake2b(" ".join(words).encode(errors="replace"), digest_size=8).digest()
    return int.from_bytes(digest, "big") / 2**64


def _by_position(rows: Iterable[Row], share: float, method: str) -> Iterator[tuple[Row, str]]:
    """One row of each stretch of `1 / share` is held out: the last, or one drawn at random."""
    draw = random.Random(0)  # not the run's seed: runs that are compared need the same split
    waiting: list[Row] = []
    stretch = 0
    for index, row in enumerate(rows):
        stretch += 1
        # Reservoir sampling: each row of a stretch is as likely to be the one left waiting.
        if method == "even" or draw.random() * stretch < 1:
            yield from ((earlier, "train") for earlier in waiting)
            waiting = [row]
        else:
            yield row, "train"
        if math.floor((index + 1) * share + 1e-9) > math.floor(index * share + 1e-9):
            yield waiting.pop(), "eval"
            stretch = 0
    yield from ((earlier, "train") for earlier in waiting)
