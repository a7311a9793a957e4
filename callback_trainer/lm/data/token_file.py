"""The dataset of tokenised examples, which are on disk so that memory does not grow with them."""

import array
import json
import numbers
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from ...data.batches import IGNORED_LABEL
from .cells import DataError
from .images import RowImage
from .token_store import PAIR, TokenStore, as_pairs, new_digest
from .tokenize import Example

_BLOCK_BYTES = 2**20


class TokenFile(Dataset[dict[str, Any]]):
    """Sequences of at most `max_length` tokens, as pieces of a file in `store`.

    An example with `pack` runs on through as many sequences as it needs, and any other is cut. With
    `join`, the next such example starts in the sequence where one ends.
    """

    def __init__(
        self,
        examples: Iterable[Example],
        max_length: int,
        store: TokenStore | None = None,
        join: bool | None = False,
        packing_length: int | None = None,
    ) -> None:
        self.counts: Counter[str] = Counter()
        """Of `rows`, of `texts` that stand alone, of rows that were `truncated`, `empty` or had
        `no room`, and of the `tokens` in all sequences and in the `longest`."""
        self.max_length = max_length
        self.packing_length = packing_length or max_length
        """How far a sequence is filled when it holds several examples."""
        self._pieces = array.array("q")  # the start and the end of each, in the file
        self._firsts = array.array("q", [0])  # where in `_pieces` each sequence starts
        self._lengths = array.array("q")
        self._fields: dict[int, Mapping[str, Any]] = {}
        self._store = store or TokenStore()  # a temporary one lives as long as this dataset
        self._path = self._store.write(self._divide(examples, bool(join)))
        self._pairs = self._map()
        self.counts["tokens"] = sum(self._lengths)
        self.counts["longest"] = max(self._lengths, default=0)
        self.fingerprint = self.fingerprint_of_first(len(self))
        """A digest of the sequences and their fields."""

    def fingerprint_of_first(self, count: int) -> str:
        """By which a run that goes on can tell that rows were only appended."""
        pieces, firsts = self._pieces[: self._firsts[count]], self._firsts[: count + 1]
        fields = {index: values for index, values in self._fields.items() if index < count}
        digest = new_digest(json.dumps(fields, default=_described).encode())
        digest.update(np.concatenate([pieces, firsts]).astype("<i8"))
        size = max(pieces, default=0) * PAIR.itemsize
        with self._path.open("rb") as file:  # through the map, all of it would stay in memory
            for start in range(0, size, _BLOCK_BYTES):
                digest.update(file.read(min(_BLOCK_BYTES, size - start)))
        return str(digest.hexdigest())

    def _divide(self, examples: Iterable[Example], join: bool) -> Iterator[Any]:
        """Passes each example on to the file, and notes the sequences that it gives."""
        limit, offset = self.max_length, 0
        joined: list[tuple[int, Any]] = []
        for example in examples:
            pairs, fields = as_pairs(example), getattr(example, "fields", {})
            counts = pairs[:, 1] != IGNORED_LABEL
            self.counts["rows"] += 1
            if not counts.any():
                self.counts["empty"] += 1
            elif not example[2]:
                is_kept = self._add([(offset, counts[:limit])], fields)
                if not is_kept:
                    self.counts["no room" if len(pairs) > limit else "empty"] += 1
                self.counts["truncated"] += is_kept and len(pairs) > limit
            elif not join:
                self.counts["texts"] += 1
                for start in range(0, len(pairs), limit):
                    self._add([(offset + start, counts[start : start + limit])], fields)
            elif fields:
                raise DataError("Texts that are joined cannot carry fields. Turn join_texts off.")
            else:
                joined = self._join(joined, offset, counts)
            offset += len(pairs)
            yield pairs
        self._add(joined, {})

    def _join(self, begun: list[tuple[int, Any]], start: int, counts: Any) -> list[tuple[int, Any]]:
        """Goes on with the sequence that is `begun`, and returns the one that is left open."""
        room = self.packing_length - sum(len(piece) for _, piece in begun)
        while len(counts) >= room:
            self._add([*begun, (start, counts[:room])], {})
            begun, start, counts = [], start + room, counts[room:]
            room = self.packing_length
        return [*begun, (start, counts)] if len(counts) else begun

    def _add(self, pieces: list[tuple[int, Any]], fields: Mapping[str, Any]) -> bool:
        """A piece is its start, and which of its tokens count. Nothing predicts the very first."""
        if not any(counts[number == 0 :].any() for number, (_, counts) in enumerate(pieces)):
            return False
        if fields:
            self._fields[len(self)] = dict(fields)
        for start, counts in pieces:
            self._pieces.extend((start, start + len(counts)))
        self._firsts.append(len(self._pieces))
        self._lengths.append(sum(len(counts) for _, counts in pieces))
        return True

    def _map(self) -> Any:
        return np.memmap(self._path, PAIR.base, "r").reshape(-1, 2) if len(self) else None

    def lengths(self) -> Any:
        return np.array(self._lengths, np.int64)

    def __len__(self) -> int:
        return len(self._lengths)

    def __getitem__(self, index: int) -> dict[str, Any]:
        index = range(len(self))[index]
        bounds = self._pieces[self._firsts[index] : self._firsts[index + 1]]
        pieces = [self._pairs[a:b] for a, b in zip(bounds[::2], bounds[1::2], strict=True)]
        pairs = torch.from_numpy(np.concatenate(pieces, dtype=np.int64))
        return {"input_ids": pairs[:, 0], "labels": pairs[:, 1], **self._fields.get(index, {})}

    def __getstate__(self) -> dict[str, Any]:
        """A loader's worker maps the file again, and is sent no copy of it."""
        return {key: value for key, value in vars(self).items() if key not in ("_pairs", "_store")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._pairs = self._map()


def _described(value: Any) -> Any:
    """Not its `repr`, which may hold an address that changes from one start to the next."""
    if isinstance(value, RowImage):
        return value.fingerprint
    return value.tolist() if hasattr(value, "tolist") else type(value).__name__


def pad_batch(
    examples: Sequence[Mapping[str, Any]], padding: int, fields: Sequence[str] = ()
) -> dict[str, Any]:
    """Padding is told by position, not by token, so the end-of-text token can double as it.

    Each of the `fields` becomes a tensor if its values are all numbers, and otherwise a list.
    """

    if "input_ids" not in examples[0]:
        raise DataError(
            "The examples have no `input_ids`. To have them tokenised, give rows of a known form "
            "in a list, or in a dataset that can be read twice. Otherwise pass a collate_fn."
        )

    def padded(key: str, value: int) -> Tensor:
        rows = [torch.as_tensor(example.get(key, example["input_ids"])) for example in examples]
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=value)

    ids, labels = padded("input_ids", padding), padded("labels", IGNORED_LABEL)
    if "position_ids" in examples[0]:  # transformers tells packed rows apart only without a mask
        batch = {"input_ids": ids, "position_ids": padded("position_ids", 0), "labels": labels}
    else:
        lengths = torch.tensor([len(example["input_ids"]) for example in examples])
        mask = (torch.arange(ids.shape[1]) < lengths[:, None]).long()
        batch = {"input_ids": ids, "attention_mask": mask, "labels": labels}
    return batch | {key: _column(examples, key) for key in fields}


def _column(examples: Sequence[Mapping[str, Any]], key: str) -> Any:
    values = [example.get(key) for example in examples]
    return torch.tensor(values) if all(isinstance(v, numbers.Real) for v in values) else values
