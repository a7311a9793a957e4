"""The ranks over which layers are split. They compute one pass together, on one batch."""

import zlib
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ...errors import TrainingError
from ...randomness import random_state, set_random_state
from ...tensors import map_tensors
from ..comm import Ranks
from ..dtensor import as_bytes


class Wish(NamedTuple):
    """What a rank has come to a meeting for."""

    forward: bool = False
    backward: bool = False
    weight: float = 0.0
    """Of its batch, before a backward pass or with an offer."""
    offer: int = 0
    """For so many batches, it offers to run the same passes as the others without meeting."""
    skips: bool | None = None
    """At the start of a batch, whether it skips that. This concerns its tensor group alone."""


class TensorGroup:
    def __init__(self, ranks: Ranks, device: torch.device) -> None:
        self._ranks, self._device = ranks, device
        self._first = ranks.data_rank * ranks.tensor_size
        self._inputs_are_checked = False

    def settle(self, wish: Wish) -> tuple[Wish, list[int]]:
        """The wish as the group allows it, and which of the group's ranks run a forward pass."""
        wishes, generators = zip(*self._all_gather((wish, random_state(self._device))), strict=True)
        forward = [place for place, other in enumerate(wishes) if other.forward]
        # A callback on one rank may have drawn numbers, and dropout must not differ.
        if wish.forward or not forward:
            set_random_state(generators[forward[0] if forward else 0], self._device)
        if wish.skips is not None:
            answers = [other.skips for other in wishes]
            wish = Wish(skips=None if None in answers else any(answers))
        elif wish.backward:
            weights = {other.weight if other.backward else 0.0 for other in wishes}
            if len(weights - {0.0}) > 1:
                self._refuse("weights")
            wish = wish._replace(weight=min(weights))  # a batch that one drops counts on none
        return wish, [self._first + place for place in forward]

    def check_inputs(self, inputs: Any) -> None:
        """Once, since it reads them back from the device. All of the group must call this."""
        if not self._inputs_are_checked:
            self._inputs_are_checked = True
            if len(set(self._all_gather(_fingerprint(inputs)))) > 1:
                self._refuse("inputs")

    def share(self, value: Any, source: int) -> Any:
        parcel = [value]
        dist.broadcast_object_list(parcel, source, group=self._ranks.tensor_group)
        return parcel[0]

    def _all_gather(self, value: Any) -> list[Any]:
        values: list[Any] = [None] * self._ranks.tensor_size
        dist.all_gather_object(values, value, group=self._ranks.tensor_group)
        return values

    def _refuse(self, what: str) -> None:
        raise TrainingError(
            f"Ranks {self._first} to {self._first + self._ranks.tensor_size - 1} form a tensor "
            f"group, but their batches have different {what}. Shard and change data by "
            "trainer.data_rank, not by trainer.rank."
        )


def _fingerprint(inputs: Any) -> tuple[int, ...]:
    sums = []

    def add(item: Any) -> Any:
        if isinstance(item, Tensor):
            sums.append(zlib.crc32(as_bytes(item.detach().cpu().to_dense()).numpy().data))
        return item

    map_tensors(add, inputs)
    return tuple(sums)
