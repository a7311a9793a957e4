"""The state that a subclass and the callbacks keep for themselves."""

import collections
import re
from collections.abc import Iterator
from typing import Any, Protocol

import torch

from ...checkpoint.errors import CheckpointError
from ...checkpoint.format import Checkpoint
from ...checkpoint.serialization import Encoder, tensor_keys
from ...core.plan import Plan
from ...distributed.dtensor import is_sharded
from .entries import Captured, Entry


class StateOwner(Protocol):
    """The trainer, as the holder of a state and of callbacks."""

    _callback_plan: Plan

    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any]) -> None: ...
    def report(self, message: str, level: str = ...) -> None: ...


def callback_objects(trainer: StateOwner) -> Iterator[tuple[str, Any]]:
    """For each registration, the name of its class and the object that has its state."""
    for registration in trainer._callback_plan.registrations:
        holder, named = registration.adapted, registration.given
        if holder is None:  # a callable object, or a bound method of one
            holder = named = getattr(registration.entry[1], "__self__", registration.entry[1])
        if hasattr(holder, "state_for"):  # it serves several trainers, with a state for each
            holder = holder.state_for(trainer)
        if holder is not trainer and not isinstance(holder, type):
            yield type(named).__name__, holder


def state_holders(trainer: StateOwner) -> dict[str, Any]:
    """Callbacks by class name and count within that class, so that another kind shifts no key."""
    found: dict[str, Any] = {}
    counts: collections.Counter[str] = collections.Counter()
    for name, holder in callback_objects(trainer):
        if any(holder is other for other in found.values()):
            continue
        if hasattr(holder, "state_dict") != hasattr(holder, "load_state_dict"):
            raise CheckpointError(
                f"{name} needs both state_dict() and load_state_dict(), or neither."
            )
        if hasattr(holder, "state_dict"):
            counts[name] += 1
            found[f"{name}#{counts[name]}"] = holder
    return found


class UserEntry(Entry):
    """The `state_dict` of the trainer and of each callback, for each process."""

    def __init__(self, trainer: StateOwner, device: torch.device) -> None:
        self._trainer, self._device = trainer, device

    def capture(self, is_best: bool) -> Captured:
        holders = state_holders(self._trainer)
        callbacks = {key: holder.state_dict() for key, holder in holders.items()}
        return Captured(own={"trainer": self._trainer.state_dict(), "callbacks": callbacks})

    def restore(self, checkpoint: Checkpoint) -> None:
        trainer, saved = self._trainer, checkpoint.own["callbacks"]
        self._restore(trainer, "trainer", checkpoint.own["trainer"], checkpoint)
        ours = state_holders(trainer)
        for key in sorted(saved.keys() - ours.keys()):
            trainer.report(f"The checkpoint has state for {key}, which this run lacks.", "WARNING")
        for key, callback in ours.items():
            if key in saved:
                self._restore(callback, f"callbacks/{key}", saved[key], checkpoint)
            else:
                message = f"The checkpoint has no state for {key}, so it starts afresh."
                trainer.report(message, "WARNING")

    def _restore(self, holder: Any, path: str, encoded: Any, checkpoint: Checkpoint) -> None:
        """A tensor goes where the holder now keeps the one of that name, and is sharded alike."""
        current = Encoder()
        current.encode(holder.state_dict(), path)
        saved = {re.sub(r"^rank-\d+/", "", key): key for key in tensor_keys(encoded)}
        present = {saved[name]: tensor for name, tensor in current.tensors.items() if name in saved}
        like = {key: tensor for key, tensor in present.items() if is_sharded(tensor)}
        devices = {key: tensor.device for key, tensor in present.items()}
        holder.load_state_dict(checkpoint.load(encoded, self._device, like=like, devices=devices))
