"""Running a `transformers.TrainerCallback` on our events. The trainer applies this by itself."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from ...core.markers import Skip
from ...training.trainer import Trainer
from .bridge import Bridge, their_callbacks

_bridges: weakref.WeakKeyDictionary[Trainer, Bridge] = weakref.WeakKeyDictionary()


def bridge_of(trainer: Trainer) -> Bridge:
    if trainer not in _bridges:
        _bridges[trainer] = Bridge(trainer)
    return _bridges[trainer]


def _once_for_all(method: Callable[..., None]) -> Callable[..., None]:
    """Run a method only in the first adapter, which fires each event for all the callbacks."""

    @functools.wraps(method)
    def in_first_adapter(self: "TransformersAdapter", trainer: Trainer, *args: Any) -> None:
        callbacks = their_callbacks(trainer)
        is_first = bool(callbacks) and callbacks[0] is self.callback
        if is_first and (trainer.is_running or "init" in method.__name__):
            method(self, trainer, *args)

    return in_first_adapter


class _CallbackState:
    """A callback's exportable attributes, with the `TrainerState` that they refer to."""

    def __init__(self, callback: Any, bridge: Bridge | None) -> None:
        self._callback, self._bridge = callback, bridge

    def state_dict(self) -> dict[str, Any]:
        exportable = any(cls.__name__ == "ExportableState" for cls in type(self._callback).__mro__)
        return {
            "attributes": self._callback.state()["attributes"] if exportable else {},
            "trainer_state": self._bridge and self._bridge.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, value in state["attributes"].items():
            setattr(self._callback, name, value)
        if self._bridge and state["trainer_state"]:
            self._bridge.load_state_dict(state["trainer_state"])


class TransformersAdapter:
    """One of our callbacks that stands for one of transformers', and fires its events."""

    def __init__(self, callback: Any) -> None:
        self.callback = callback

    def state_for(self, trainer: Trainer) -> _CallbackState:
        is_first = their_callbacks(trainer)[0] is self.callback
        return _CallbackState(self.callback, bridge_of(trainer) if is_first else None)

    @_once_for_all
    def post_init_callback(self, trainer: Trainer) -> None:
        bridge_of(trainer).fire("on_init_end")

    @_once_for_all
    def pre_train_callback(self, trainer: Trainer) -> None:
        bridge_of(trainer).has_begun = bridge_of(trainer).epoch_is_open = False

    @_once_for_all
    def pre_epoch_callback(self, trainer: Trainer) -> None:
        bridge = bridge_of(trainer)
        bridge.begin()
        bridge.end_epoch()
        bridge.epoch_is_open = True
        bridge.fire("on_epoch_begin")

    @_once_for_all
    def pre_step_callback(self, trainer: Trainer) -> None:
        bridge = bridge_of(trainer)
        if bridge.window != _windows_closed(trainer):
            bridge.window, bridge.due, bridge.cancelled = _windows_closed(trainer), set(), set()
            bridge.fire("on_step_begin")

    @_once_for_all
    def post_step_callback(self, trainer: Trainer) -> None:
        if bridge_of(trainer).window == _windows_closed(trainer) and not trainer.closes_window:
            bridge_of(trainer).fire("on_substep_end")

    @_once_for_all
    def pre_optimizer_step_callback(self, trainer: Trainer) -> None:
        bridge_of(trainer).fire("on_pre_optimizer_step")

    @_once_for_all
    def post_optimizer_step_callback(self, trainer: Trainer) -> None:
        bridge = bridge_of(trainer)
        bridge.fire("on_optimizer_step")
        bridge.count_update()
        # Flags that our intervals set, as DefaultFlowCallback would; a callback may clear them.
        bridge.due = set(trainer.control.due) & {"log", "evaluate", "save"}
        bridge.fire_between_updates("on_step_end")
        control = trainer.control
        bridge.due |= {a for a in ("log", "evaluate", "save") if getattr(control, f"should_{a}")}

    @_once_for_all
    def pre_log_callback(self, trainer: Trainer) -> None:
        _before(trainer, "log")

    @_once_for_all
    def post_log_callback(self, trainer: Trainer, metrics: dict[str, Any]) -> None:
        bridge_of(trainer).log(metrics)

    @_once_for_all
    def pre_evaluate_callback(self, trainer: Trainer) -> None:
        _before(trainer, "evaluate")

    @_once_for_all
    def post_eval_step_callback(self, trainer: Trainer) -> None:
        bridge_of(trainer).fire("on_prediction_step")

    @_once_for_all
    def post_evaluate_callback(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        bridge = bridge_of(trainer)
        bridge.log(metrics)
        if trainer.control.serving == "evaluate":  # an evaluation by a callback must not count
            bridge.evaluated(metrics)
            bridge.note_best(metrics)

    @_once_for_all
    def pre_save_callback(self, trainer: Trainer) -> None:
        _before(trainer, "save")

    @_once_for_all
    def post_save_callback(self, trainer: Trainer) -> None:
        bridge_of(trainer).fire("on_save")
        if trainer.control.epoch_is_over:
            bridge_of(trainer).end_epoch()

    @_once_for_all
    def post_epoch_callback(self, trainer: Trainer) -> None:
        # We save an epoch's last update after post-epoch, but transformers before on_epoch_end.
        if "save" not in bridge_of(trainer).due:
            bridge_of(trainer).end_epoch()

    @_once_for_all
    def post_train_callback(self, trainer: Trainer) -> None:
        bridge = bridge_of(trainer)
        bridge.end_epoch()
        bridge.log(bridge.summary or {"train_loss": bridge.mean_loss()})
        bridge.fire("on_train_end")


def _windows_closed(trainer: Trainer) -> int:
    return trainer.global_step + trainer.state.skipped_updates


def _before(trainer: Trainer, action: str) -> None:
    """Skip a log, evaluation or save whose flag a transformers callback has cleared."""
    bridge = bridge_of(trainer)
    bridge.begin()
    if action in bridge.cancelled:
        bridge.cancelled.remove(action)
        raise Skip
    # transformers logs, evaluates and saves by the epoch after on_epoch_end.
    if action not in bridge.due and "save" not in bridge.due and trainer.control.epoch_is_over:
        bridge.end_epoch()
    bridge.due.discard(action)
