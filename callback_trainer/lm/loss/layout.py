"""Where the rows and labels of a batch are, known from the host's copy of it."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ...data.batches import IGNORED_LABEL, to_device
from .unpadding import Pass

_PADDED_KEYS = {"input_ids", "attention_mask", "labels"}
_PACKED_KEYS = {"input_ids", "position_ids", "labels"}


class HostBatch:
    """A batch that is padded on the right or packed, with the host's copy of its layout."""

    def __init__(self, batch: Mapping[str, Tensor], on_host: Callable[[Tensor], Tensor]) -> None:
        self.input_ids, self.labels = batch["input_ids"], on_host(batch["labels"]).flatten(0, -2)
        self.positions, self._on_host = None, on_host
        if "position_ids" in batch:
            self.positions = on_host(batch["position_ids"]).flatten(0, -2)
            self.labels = self.labels.masked_fill(self.positions == 0, IGNORED_LABEL)
        self.count = int((self.labels[:, 1:] != IGNORED_LABEL).sum())

    def cut_off_padding(self, mask: Tensor) -> None:
        """Treat each padded sequence as a packed one with one row. `mask` is on the host."""
        is_real = mask.flatten(0, -2).cumprod(1).bool() | (self.labels != IGNORED_LABEL)
        self.positions = torch.arange(is_real.shape[1]) * is_real

    def ids_on_host(self) -> Tensor:
        return self._on_host(self.input_ids).flatten(0, -2)

    def on_device(self, tensor: Tensor) -> Tensor:
        return to_device(tensor, self.input_ids.device)

    def tokens(self, step: Pass) -> Tensor:
        return self.input_ids.flatten()[self.on_device(step.tokens)]

    def positions_of(self, step: Pass) -> Tensor:
        """On the host."""
        if self.positions is None:
            return step.tokens % self.labels.shape[1]
        return self.positions.flatten()[step.tokens]

    def targets(self, indices: Tensor) -> Tensor:
        return self.on_device(self.labels.flatten()[indices])

    def spread(self, values: Tensor, indices: Tensor) -> Tensor:
        """In the shape of the labels: `values` at their `indices`, and 0 elsewhere."""
        zeros = values.new_zeros(self.labels.numel())
        return zeros.index_copy(0, self.on_device(indices), values).view(self.labels.shape)

    def padded(self, step: Pass) -> dict[str, Tensor]:
        """An ordinary batch for a pass that has a row in each sequence."""
        labels = torch.full((step.tokens.numel(),), IGNORED_LABEL)
        labels[step.places + 1] = self.labels.flatten()[step.labels]
        positions = self.positions_of(step)
        mask = (positions == torch.arange(positions.shape[1])).cumprod(1)
        return {
            "input_ids": self.tokens(step),
            "attention_mask": self.on_device(mask),
            "labels": self.on_device(labels.view_as(step.tokens)),
        }


def is_right_padded(mask: Tensor) -> bool:
    """Whether each row of an attention mask on the host is ones, and then zeros."""
    return bool((mask == (torch.arange(mask.shape[1]) < mask.sum(1, keepdim=True))).all())


def is_packed(batch: Mapping[str, Any], on_host: Callable[[Tensor], Tensor]) -> bool:
    """Whether each row's positions count up from 0, with no mask beside them."""
    if set(batch) != _PACKED_KEYS or batch["position_ids"].shape != batch["input_ids"].shape:
        return False
    positions = on_host(batch["position_ids"]).flatten(0, -2)
    goes_on = positions.diff(prepend=positions.new_full((len(positions), 1), -1)) == 1
    return bool((goes_on | (positions == 0)).all())


def is_padded(batch: Mapping[str, Any], on_host: Callable[[Tensor], Tensor]) -> bool:
    """Whether no padding comes before a label. A causal model then needs no mask."""
    if set(batch) != _PADDED_KEYS or batch["attention_mask"].shape != batch["labels"].shape:
        return False
    counted = on_host(batch["labels"])[..., 1:] != IGNORED_LABEL
    unbroken = (on_host(batch["attention_mask"]) == 1).cumprod(-1).bool()[..., :-1]
    return not (counted & ~unbroken).any()
