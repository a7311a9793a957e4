"""The ranks over which layers are split. They compute one pass together, on one batch."""

import zlib
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ...errors import TrainingError
from ...randomness import random_state, set_random_state
from ...tensors import map_tensors
from ..comm import Ranks, all_gather_objects
from ..dtensor import as_bytes
from ..groups import host_subgroup


class Intent(NamedTuple):
    """What a rank wants to do next. With no field set, it wants a collective on the host."""

    forward: int = 0
    """The number of the model that it wants to call. The trained one is 1."""
    backward: bool = False
    weight: float = 0.0
    """The weight of its batch, before a backward pass or with an offer."""
    offer: int = 0
    """For so many batches, it offers to run the same passes as the others without asking."""
    skips: bool | None = None
    """At the start of a batch, whether it skips that. This concerns its tensor group alone."""


class TensorGroup:
    """The ranks that share this one's batches, and must share its skips and random numbers."""

    def __init__(self, ranks: Ranks, device: torch.device) -> None:
        self._device, self._size = device, ranks.ranks_per_batch
        self._group = host_subgroup(self._size)
        self._first = ranks.data_rank * self._size
        self._inputs_are_checked = False

    def settle(self, intent: Intent) -> tuple[Intent, dict[int, int]]:
        """The intent as the group allows it, and by rank the model that each wants to call."""
        own = intent, random_state(self._device)
        intents, generators = zip(*all_gather_objects(own, self._group), strict=True)
        models = [other.forward for other in intents]
        # A callback on one rank may have drawn numbers, and dropout must not differ.
        if intent.forward == max(models):
            set_random_state(generators[models.index(intent.forward)], self._device)
        if intent.skips is not None:
            answers = [other.skips for other in intents]
            intent = Intent(skips=None if None in answers else any(answers))
        elif intent.backward:
            weights = {other.weight if other.backward else 0.0 for other in intents}
            if len(weights - {0.0}) > 1:
                self._refuse("weights")
            intent = intent._replace(weight=min(weights))  # a batch that one drops counts on none
        return intent, dict(enumerate(models, self._first))

    def check_inputs(self, inputs: Any) -> None:
        """Once, since it reads them back from the device. All of the group must call this."""
        if not self._inputs_are_checked:
            self._inputs_are_checked = True
            if len(set(all_gather_objects(_fingerprint(inputs), self._group))) > 1:
                self._refuse("inputs")

    def share(self, value: Any, source: int) -> Any:
        parcel = [value]
        dist.broadcast_object_list(parcel, source, group=self._group)
        return parcel[0]

    def _refuse(self, what: str) -> None:
        raise TrainingError(
            f"Ranks {self._first} to {self._first + self._size - 1} form a tensor "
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
