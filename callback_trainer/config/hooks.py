"""`HooksConfig`: plain functions to call after updates and saves."""

import inspect
from pathlib import Path
from typing import Any, Protocol, TypedDict, runtime_checkable

from pydantic import ConfigDict, ValidationInfo, field_serializer, field_validator

from .imports import anchored, import_object, import_path_of
from .settings import Settings, as_list


class LossLog(TypedDict):
    """The losses that an `after_train_step` hook gets."""

    loss: float
    """The update's weighted mean loss over all processes."""
    local_loss: float
    """The same over this process alone; NaN if it had no data."""


class OtherLog(TypedDict):
    """The other numbers that an `after_train_step` hook gets."""

    learning_rate: float
    """The rate that the update used."""
    grad_norm: float | None
    """The norm before clipping, if `max_grad_norm` is set."""
    samples_seen: int
    """Examples so far, over all processes."""
    step_time: float
    """Seconds since the update before."""


@runtime_checkable
class TrainStepHook(Protocol):
    """A function for `after_train_step`. The totals are `None` if they are not known."""

    def __call__(
        self,
        *,
        loss_log: LossLog,
        other_log: OtherLog,
        step: int,
        epoch: int,
        total_step: int | None,
        total_epoch: int | None,
    ) -> object: ...


@runtime_checkable
class CheckpointHook(Protocol):
    """A function for the hooks after saves. `checkpoint` is the folder."""

    def __call__(
        self,
        *,
        checkpoint: Path,
        step: int,
        epoch: int,
        total_step: int | None,
        total_epoch: int | None,
    ) -> object: ...


class _Imported:
    """A hook object that a recipe named, with the path by which to name it again."""

    def __init__(self, path: str, target: Any) -> None:
        self.path = path
        self.hook = target() if isinstance(target, type) else target
        if hasattr(self.hook, "connect_trainer"):
            self.connect_trainer = self.hook.connect_trainer

    def __call__(self, **arguments: Any) -> object:
        return self.hook(**arguments)


class HooksConfig(Settings):
    """Each key takes a callable, an import path, or a list of them.

    A hook that has `connect_trainer(trainer)` is given the trainer once, when it is built.
    """

    model_config = ConfigDict(arbitrary_types_allowed=True)

    after_train_step: list[TrainStepHook] | TrainStepHook = []
    """Called after each update, as a `TrainStepHook`. Its arguments are read from the device."""
    after_save_dcp: list[CheckpointHook] | CheckpointHook = []
    """Called when a checkpoint is durable, as a `CheckpointHook`."""
    after_save_snapshot: list[CheckpointHook] | CheckpointHook = []
    """The same for a snapshot."""
    after_save_hf: list[CheckpointHook] | CheckpointHook = []
    """The same for an export."""

    @field_validator("*", mode="before")
    @classmethod
    def _import_and_check(cls, value: Any, info: ValidationInfo) -> list[Any]:
        protocol = TrainStepHook if info.field_name == "after_train_step" else CheckpointHook
        keywords = list(inspect.signature(protocol.__call__).parameters)[1:]
        hooks = []
        for hook in as_list(value):
            if isinstance(hook, str):
                path = anchored(hook, Path((info.context or {}).get("hooks", ".")))
                target = import_object(path)
                hook = target if inspect.isfunction(target) else _Imported(path, target)
            called = hook.hook if isinstance(hook, _Imported) else hook
            try:
                inspect.signature(called).bind(**dict.fromkeys(keywords))
            except TypeError as error:
                raise ValueError(
                    f"{getattr(called, '__name__', called)} cannot be this hook ({error}). "
                    f"It must accept the keywords {', '.join(keywords)}."
                ) from None
            hooks.append(hook)
        return hooks

    @field_serializer("*", when_used="json")
    def _as_paths(self, hooks: list[Any]) -> list[str]:
        return [path for path in map(hook_path, hooks) if path]


def hook_path(hook: Any) -> str | None:
    return hook.path if isinstance(hook, _Imported) else import_path_of(hook)
