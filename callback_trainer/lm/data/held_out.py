"""`eval_share`: which rows are held out, and that a stored run keeps them."""

import itertools
import math
import random
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ...checkpoint.stored import stored_checkpoint, stored_settings
from ..config import CausalLMConfig, redeclared_keys, stock_settings
from .formats import Row


def settle_split(config: CausalLMConfig, run: Path) -> CausalLMConfig:
    """Set `eval_split`, so that checkpoints record it. Returns the settings to act on."""
    settled = stock_settings(config)
    if config.eval_share and settled.eval_split is None:
        settled.eval_split = stored_method(run, config.resume) or "random"
        if "eval_split" in redeclared_keys(config):  # it cannot be recorded, so it never changes
            settled.eval_split = "even"
        else:
            config.eval_split = settled.eval_split
    return settled


def stored_method(run: Path, resume: Any) -> Any:
    """The `eval_split` of the checkpoint to resume, if it held rows out."""
    checkpoint = stored_checkpoint(run, resume)
    settings = {} if checkpoint is None else stored_settings(checkpoint)
    if not settings.get("eval_share"):
        return None
    return settings.get("eval_split", "even")  # which was the only way in 0.1.0


def split_rows(rows: Iterable[Row], share: float, method: str, split: str) -> Iterator[Row]:
    """The rows of one side. One of every `1 / share` is held out, so all parts of a file are."""
    sides = _hold_out(rows, share, method) if share else zip(rows, itertools.repeat("train"))
    return (row for row, side in sides if side == split)


def _hold_out(rows: Iterable[Row], share: float, method: str) -> Iterator[tuple[Row, str]]:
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
