"""What follows when a user assigns to an attribute of a trainer: it works, or it is refused."""

from collections.abc import Callable
from typing import Any, TypeVar

from ...config.errors import ConfigError
from ...core.mistakes import refuse_assignment
from ..parts import Parts
from . import build, validation

T = TypeVar("T")
_SETTLED_BY_A_LOADER = ("batch_size", "shuffle", "num_workers")
_REPLACE_OPTIMIZERS = "To replace optimizers, assign a dict of all of them to trainer.optimizer."


class FixedDict(dict[str, T]):
    """A copy of the optimizers by name, which refuses a change, as that would have no effect."""

    def __setitem__(self, key: str, value: T) -> None:
        raise ConfigError(_REPLACE_OPTIMIZERS)


def assign(trainer: Any, name: str, value: Any) -> Any:
    """What the attribute is to hold. A refusal leaves it as it was."""
    if name not in _HANDLERS:
        refuse_assignment(trainer, name, value)
        return value
    parts = getattr(trainer, "_loop_parts", None)
    # Until the model is placed, these are plain attributes that a subclass may use as it likes.
    if parts is None or not parts.slot.is_filled:
        return value
    held = _HANDLERS[name](trainer, parts, value)
    return value if held is None else held


def show_optimizers(trainer: Any) -> None:
    """Loading a checkpoint may have put another optimizer in place."""
    optimizers = trainer._loop_parts.optimizers
    object.__setattr__(trainer, "optimizer", optimizers.one_optimizer())
    object.__setattr__(trainer, "scheduler", optimizers.one_scheduler())


def _set_config(trainer: Any, parts: Parts, given: Any) -> Any:
    """The parts hold the trainer's own config, so that takes the new values."""
    config = build.own_config(trainer, given)
    config.output_dir = config.output_dir or parts.config.output_dir
    for key, value in config:
        if value != getattr(parts.config, key):
            setattr(parts.config, key, value)
    return parts.config


def _set_model(trainer: Any, parts: Parts, model: Any) -> None:
    if model is not None:
        parts.slot.replace(build.checked_model(trainer, model), parts.device)
        parts.optimizers.note_change()


def _refuse_replacing(name: str) -> Callable[[Any, Parts, Any], None]:
    def refuse(trainer: Any, parts: Parts, value: Any) -> None:
        if value is not getattr(trainer, name):
            raise ConfigError(
                f"trainer.{name} cannot be replaced, as the loop would go on with its own. Change "
                "its attributes; to start again from step 0, build a new trainer."
            )

    return refuse


def _set_optimizers(trainer: Any, parts: Parts, optimizers: Any) -> None:
    raise ConfigError(_REPLACE_OPTIMIZERS)


def _set_collate_fn(trainer: Any, parts: Parts, collate_fn: Any) -> None:
    in_use = parts.arguments.collate_fn, getattr(trainer.train_dataloader, "collate_fn", None)
    if collate_fn not in in_use:
        raise ConfigError(
            "The loaders are built, so trainer.collate_fn would have no effect. Pass collate_fn= "
            "to the constructor, or assign a DataLoader to trainer.train_dataloader."
        )


def _set_optimizer(trainer: Any, parts: Parts, optimizer: Any) -> Any:
    if optimizer is None:
        return None
    parts.optimizers.set_optimizers(optimizer)
    return parts.optimizers.one_optimizer()


def _set_scheduler(trainer: Any, parts: Parts, scheduler: Any) -> Any:
    if not parts.optimizers.by_name:
        return None
    parts.optimizers.set_schedulers(scheduler, parts.length.total_steps())
    return parts.optimizers.one_scheduler()


def _set_train_loader(trainer: Any, parts: Parts, loader: Any) -> None:
    if trainer._loop_session is not None and trainer._loop_session.loop.dispatcher.is_reading:
        raise ConfigError("The training data cannot change within an epoch. Set it in pre-epoch.")
    parts.place.assign(loader, parts.triggers.is_running)


def _set_eval_loader(trainer: Any, parts: Parts, loaders: Any) -> None:
    parts.data.set_evaluation(loaders)
    parts.triggers.can_evaluate = validation.can_evaluate(parts)


def _data_setter(split: str) -> Callable[[Any, Parts, Any], None]:
    def set_data(trainer: Any, parts: Parts, data: Any) -> None:
        # A constructor may keep what it has passed on.
        if not parts.blueprint.is_complete and _is_in_use(trainer, split, data):
            return
        setattr(trainer, f"{split}_dataloader", build.loader_for(trainer, data, split))
        parts.blueprint.fix(parts.config, _SETTLED_BY_A_LOADER)
        parts.notices.say_routine(f"From now on, {split}_data is the data that was assigned.")

    return set_data


def _once_built(handler: Callable[[Any, Parts, Any], None]) -> Callable[[Any, Parts, Any], None]:
    """Before that, `create_data` and its kin may keep under this name what they return."""
    return lambda trainer, parts, value: (
        handler(trainer, parts, value) if parts.blueprint.is_built else None
    )


def _is_in_use(trainer: Any, split: str, data: Any) -> bool:
    loader = getattr(trainer, f"{split}_dataloader")
    given = getattr(trainer._loop_parts.arguments, f"{split}_data")
    return any(data is other for other in (given, loader, getattr(loader, "dataset", None)))


_HANDLERS: dict[str, Callable[[Any, Parts, Any], Any]] = {
    "config": _set_config,
    "model": _set_model,
    "optimizer": _set_optimizer,
    "optimizers": _set_optimizers,
    "state": _refuse_replacing("state"),
    "control": _refuse_replacing("control"),
    "scheduler": _set_scheduler,
    "train_dataloader": _set_train_loader,
    "eval_dataloader": _set_eval_loader,
    "collate_fn": _once_built(_set_collate_fn),
    "train_data": _once_built(_data_setter("train")),
    "eval_data": _once_built(_data_setter("eval")),
}
