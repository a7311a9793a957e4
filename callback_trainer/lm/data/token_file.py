"""Tokenised examples in a temporary file, so that memory does not grow with the data."""

import array
import os
import tempfile
import weakref
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from multiprocessing import reduction
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from ...data.batches import IGNORED_LABEL
from .cells import DataError
from .tokenize import Example

_PAIR_BYTES = 8


class TokenFile(Dataset[dict[str, Tensor]]):
    """Pairs of token and label. The file has no name, so it goes when the process does.

    Examples with `pack` run on through as many sequences as they need. With `join`, the next
    starts in the sequence where one ends.
    """

    def __init__(self, examples: Iterable[Example], max_length: int, join: bool = True) -> None:
        self.counts: Counter[str] = Counter()
        """Of `rows`, `tokens`, and rows that were `truncated`, `empty` or had `no room`."""
        self.max_length = max_length
        self._ends = array.array("q", [0])
        try:
            with tempfile.TemporaryFile() as file:
                self._fill(file, examples, max_length, join)
                self._own(os.dup(file.fileno()))
        except OSError as error:
            raise DataError(
                f"Cannot write the tokens to {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR "
                "to a folder with more room."
            ) from error

    def _own(self, descriptor: int) -> None:
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)

    def _fill(self, file: Any, examples: Iterable[Example], max_length: int, join: bool) -> None:
        def write(pairs: Any) -> bool:
            if not (pairs[1:, 1] != IGNORED_LABEL).any():  # nothing predicts the first token
                return False
            file.write(pairs.tobytes())
            self._ends.append(self._ends[-1] + len(pairs))
            return True

        unpacked = np.empty((0, 2), np.int32)
        for ids, labels, pack in examples:
            self.counts["rows"] += 1
            pairs = np.array([ids, labels], np.int32).T
            if not (pairs[:, 1] != IGNORED_LABEL).any():
                self.counts["empty"] += 1
            elif pack and not join:
                for start in range(0, len(pairs), max_length):
                    write(pairs[start : start + max_length])
            elif pack:
                unpacked = np.concatenate([unpacked, pairs])
                while len(unpacked) >= max_length:
                    write(unpacked[:max_length])
                    unpacked = unpacked[max_length:]
            elif not write(pairs[:max_length]):
                self.counts["no room"] += 1
            elif len(pairs) > max_length:
                self.counts["truncated"] += 1
        write(unpacked)
        self.counts["tokens"] = self._ends[-1]

    def lengths(self) -> Any:
        return np.diff(self._ends)

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        index = range(len(self))[index]
        start, end = self._ends[index], self._ends[index + 1]
        # pread has no position for workers to share, and maps nothing into memory.
        data = os.pread(self._descriptor, (end - start) * _PAIR_BYTES, start * _PAIR_BYTES)
        pairs = torch.from_numpy(np.frombuffer(data, np.int32).reshape(-1, 2).astype(np.int64))
        return {"input_ids": pairs[:, 0], "labels": pairs[:, 1]}

    def __getstate__(self) -> tuple[Any, ...]:
        return self.counts, self.max_length, self._ends, reduction.DupFd(self._descriptor)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.counts, self.max_length, self._ends, shared = state
        self._own(shared.detach())


def pad_batch(examples: Sequence[Mapping[str, Any]], padding: int) -> dict[str, Tensor]:
    """Padding is told by position, not by token, so the end-of-text token can double as it."""

    def padded(key: str, value: int) -> Tensor:
        rows = [torch.as_tensor(example.get(key, example["input_ids"])) for example in examples]
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=value)

    ids, labels = padded("input_ids", padding), padded("labels", IGNORED_LABEL)
    if "position_ids" in examples[0]:  # transformers tells packed rows apart only without a mask
        return {"input_ids": ids, "position_ids": padded("position_ids", 0), "labels": labels}
    lengths = torch.tensor([len(example["input_ids"]) for example in examples])
    mask = (torch.arange(ids.shape[1]) < lengths[:, None]).long()
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}
