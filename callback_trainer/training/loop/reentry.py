"""Going on with an epoch that had already begun.

`pre-epoch` fires again, since callbacks may use it to set things up that no checkpoint holds.
What it does to saved state has been done once before, so that is undone.
"""

import copy

from torch import Tensor

from ..checkpointer.user_state import state_holders
from ..stages import Stages, overrides_of


class HeldState:
    """All saved state as it is before `pre-epoch` fires again."""

    def __init__(self, trainer: Stages) -> None:
        self._trainer, parts = trainer, trainer._loop_parts
        self._is_needed = overrides_of(trainer).prepares_epochs
        if not self._is_needed:
            return
        holders = [trainer, *state_holders(trainer).values()]
        self._states = [(holder, copy.deepcopy(holder.state_dict())) for holder in holders]
        self._weights = [
            (tensor, tensor.detach().to("cpu", copy=True))
            for tensor in parts.model.unwrapped.state_dict().values()
            if isinstance(tensor, Tensor)
        ]
        self._optimizers = parts.optimizers.state_dict(parts.model.named_parameters())
        parts.optimizers.remove_groups_of_epoch()  # torch refuses to add a group twice
        self._source, self._place = parts.data.train, parts.place.current()
        self._generators = parts.isolation.state_dict()
        if parts.isolation.at_epoch_start is not None:
            parts.isolation.load_state_dict(parts.isolation.at_epoch_start)
        self._recorded = parts.recorder.state_dict()
        self._requests = frozenset(parts.inbox.control.requests)

    def put_back(self) -> None:
        if not self._is_needed:
            return
        parts = self._trainer._loop_parts
        for tensor, held in self._weights:
            tensor.copy_(held.to(tensor.device))
        parts.optimizers.load_state_dict(self._optimizers, parts.model.named_parameters())
        for holder, state in self._states:
            holder.load_state_dict(state)
        if self._place and parts.data.train and parts.data.train is not self._source:
            parts.place.carry_over(self._place)
        parts.isolation.load_state_dict(self._generators)
        parts.recorder.load_state_dict(self._recorded)
        parts.inbox.withdraw_requests(but=self._requests)
