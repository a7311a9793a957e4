"""A stream of rows that is tokenised as it comes, one block of rows at a time."""

import json
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from ...checkpoint.errors import CheckpointError
from ...data.iteration import ManagedStream
from ...randomness import derive_seed, seeded
from .formats import Row
from .images import RowImage

# Stored runs count their place in blocks, so these sizes cannot change.
_BLOCK_ROWS, _BLOCK_CHARACTERS = 1000, 2_000_000


class TokenStream(ManagedStream):
    """The examples of rows that may never end.

    `read(epoch)` gives the rows from their start, and `process` makes a dataset of a block of them.
    To get back to a place, the earlier blocks are read again, but not tokenised. `files` are
    those that the rows come from, if that is known.
    """

    def __init__(
        self,
        title: str,
        read: Callable[[int], Iterable[Row]],
        process: Callable[[list[Row]], Any],
        shuffle: bool,
        files: Sequence[Path],
    ) -> None:
        self._title, self._read, self._process, self._shuffle = title, read, process, shuffle
        self._epoch = 0
        self._place: dict[str, int] = {}
        """The `block` in hand, a `checksum` of the rows to its end, and its examples `given`."""
        self._loaded: dict[str, int] = {}
        rows, checksum = next(self._blocks(seed=0), ([], 0))
        with seeded(0):
            self.first_block = process(rows)
        """A dataset that shows what the stream is like."""
        start = getattr(self.first_block, "fingerprint", checksum)
        self.fingerprint = f"{start}, from {[file.stat().st_size for file in files]} bytes"

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __iter__(self) -> Iterator[Any]:
        # The trainer has seeded this draw by the run's seed and the epoch.
        seed = int(torch.randint(2**31, (), device="cpu"))
        self._place, self._loaded = self._loaded, {}
        return self._examples(seed, dict(self._place))

    def _examples(self, seed: int, start: dict[str, int]) -> Iterator[Any]:
        for number, (rows, checksum) in enumerate(self._blocks(seed)):
            if number < start.get("block", 0):
                continue
            if checksum != start.get("checksum", checksum):
                break
            with seeded(derive_seed(seed, "examples", number)):
                dataset = self._process(rows)
                count = len(dataset)
                order = (
                    torch.randperm(count, device="cpu").tolist() if self._shuffle else range(count)
                )
            given, start = start.get("given", 0), {}
            for index in order[given:]:
                given += 1
                self._place = {"block": number, "checksum": checksum, "given": given}
                yield dataset[index]
        if start:
            raise CheckpointError(
                f"{self._title} does not give the rows that it gave before the checkpoint, so it "
                "is not known which are still to come. Bring back the earlier rows in their order, "
                "or start a run in another output_dir and call load_weights()."
            )

    def _blocks(self, seed: int) -> Iterator[tuple[list[Row], int]]:
        """Each with a checksum of all rows up to its end."""
        rows, checksum = iter(self._read(self._epoch)), 0
        while True:
            block, size = [], 0
            with seeded(derive_seed(seed, "rows", checksum)):  # the stream may draw numbers
                for row in rows:
                    said = json.dumps([row[key] for key in row.form], default=_kind).encode()
                    block.append(row)
                    checksum, size = zlib.crc32(said, checksum), size + len(said)
                    if len(block) == _BLOCK_ROWS or size >= _BLOCK_CHARACTERS:
                        break
            if not block:
                return
            yield block, checksum

    def state_dict(self) -> dict[str, int]:
        return self._loaded or self._place

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._loaded, self._place = state, {}


def _kind(value: Any) -> str:
    """Not its `repr`, which may hold an address that changes from one start to the next."""
    return value.fingerprint if isinstance(value, RowImage) else type(value).__name__
