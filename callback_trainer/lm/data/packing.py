"""Several rows in one sequence, told apart by positions that start again at 0."""

import bisect
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from ...data.batches import IGNORED_LABEL
from .token_file import TokenFile


def best_fit(lengths: Sequence[int], capacity: int) -> list[int]:
    """For each row, its sequence. The longest go first, each where it leaves the least room."""
    homes = [0] * len(lengths)
    rooms: list[int] = []  # each amount of room that some sequence has, in order
    with_room: dict[int, list[int]] = {}
    opened = 0
    for row in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        at = bisect.bisect_left(rooms, lengths[row])
        if at == len(rooms):
            room, homes[row] = capacity, opened
            opened += 1
        else:
            room = rooms[at]
            homes[row] = with_room[room].pop()
            if not with_room[room]:
                del with_room[room], rooms[at]
        left = room - lengths[row]
        if left not in with_room:
            bisect.insort(rooms, left)
        with_room.setdefault(left, []).append(homes[row])
    return homes


class PackedRows(Dataset[dict[str, Tensor]]):
    """The rows of a `TokenFile`, in sequences of its `packing_length`. A longer one is alone."""

    def __init__(self, rows: TokenFile) -> None:
        self.rows, self.counts, self.max_length = rows, rows.counts, rows.max_length
        self.fingerprint = f"{rows.fingerprint} packed to {rows.packing_length}"
        homes = np.array(best_fit(rows.lengths().tolist(), rows.packing_length), np.int64)
        self._members = np.argsort(homes, kind="stable")
        self._ends = np.cumsum([0, *np.bincount(homes)])

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        index = range(len(self))[index]
        rows = [self.rows[row] for row in self._members[self._ends[index] : self._ends[index + 1]]]
        positions = torch.cat([torch.arange(len(row["input_ids"])) for row in rows])
        labels = torch.cat([row["labels"] for row in rows])
        return {
            "input_ids": torch.cat([row["input_ids"] for row in rows]),
            # The last token of one row does not predict the first of the next.
            "labels": labels.masked_fill(positions == 0, IGNORED_LABEL),
            "position_ids": positions,
        }
