"""What the built-in callbacks share: checked arguments, and a state for each trainer."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from pydantic import ConfigDict

if TYPE_CHECKING:
    from callback_trainer import Trainer

CHECKED = ConfigDict(extra="forbid", arbitrary_types_allowed=True)
S = TypeVar("S")


class SavedFields:
    """A state whose attributes go into checkpoints, but for those that start with `_`."""

    def state_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


class PerTrainer(Generic[S]):
    """A base for callbacks that keep a separate state for each trainer.

    One such object can sit in a class-level list, and every trainer still starts it afresh.
    """

    def new_state(self, trainer: Trainer) -> S:
        """Override this to make the state with which a trainer starts."""
        raise NotImplementedError

    def state_for(self, trainer: Trainer) -> S:
        """The trainer saves this state, where it has `state_dict`, in place of the callback."""
        states: weakref.WeakKeyDictionary[Trainer, S] = _states.setdefault(
            self, weakref.WeakKeyDictionary()
        )
        if trainer not in states:
            states[trainer] = self.new_state(trainer)
        return states[trainer]


_states: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
