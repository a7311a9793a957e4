"""Going on with an epoch that had already begun.

`pre-epoch` fires again, since callbacks may use it to set things up that no checkpoint holds.
What it does to saved state has been done once before, so that is undone.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING

from torch import Tensor

from ..randomness import random_state, set_random_state
from .capture import stateful_callbacks

if TYPE_CHECKING:
    from .trainer import Trainer


def hold_state(trainer: Trainer) -> Callable[[], None]:
    """Returns the function that puts everything back."""
    model, optimizer = trainer.unwrapped_model, trainer.optimizer
    holders = [trainer, *stateful_callbacks(trainer).values()]
    holders += [trainer.scheduler] * hasattr(trainer.scheduler, "state_dict")
    states = [copy.deepcopy(holder.state_dict()) for holder in holders]
    weights = [
        (tensor, tensor.detach().to("cpu", copy=True))
        for tensor in model.state_dict().values()
        if isinstance(tensor, Tensor)
    ]
    groups, moments = [dict(group) for group in optimizer.param_groups], dict(optimizer.state)
    # torch refuses to add a group twice, so those that this epoch added step aside.
    optimizer.param_groups[:] = optimizer.param_groups[: trainer._engine.groups_before_epoch]
    feeds = trainer._engine.feeds
    feed, position = feeds["train"], feeds["train"].state_dict()
    generators, requests = random_state(trainer.device), set(trainer.control.requests)

    def put_back() -> None:
        for tensor, held in weights:
            tensor.copy_(held.to(tensor.device))
        for group, held_group in zip(optimizer.param_groups, groups, strict=False):
            group.update(held_group)
        optimizer.param_groups += groups[len(optimizer.param_groups) :]
        optimizer.state.update(moments)
        for holder, state in zip(holders, states, strict=True):
            holder.load_state_dict(state)
        if feeds["train"] is not feed:
            feeds["train"].load_state_dict(position)
        set_random_state(generators, trainer.device)
        trainer.control.requests &= requests | {"stop", "pause"}

    return put_back
