"""What follows when a user assigns to an attribute of a trainer: it works, or it is reported."""

import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from ...config.errors import ConfigError
from ...core.names import event_of_method, near_miss
from ..parts import Parts
from . import build, validation

T = TypeVar("T")
_SETTLED_BY_A_LOADER = ("batch_size", "shuffle", "num_workers")
_REPLACE_OPTIMIZERS = "To replace optimizers, assign a dict of all of them to trainer.optimizer."
_PREFIXES = ("pre_", "post_", "around_")


class FixedDict(dict[str, T]):
    """A copy, in which a change would have no effect."""

    def __setitem__(self, key: str, value: T) -> None:
        raise ConfigError(_REPLACE_OPTIMIZERS)


def assign(trainer: Any, name: str, value: Any) -> Any:
    """What the attribute is to hold. A refusal leaves it as it was."""
    if name in _HANDLERS:
        parts = getattr(trainer, "_loop_parts", None)
        # Until the model is placed, these are plain attributes that a subclass may use as it likes.
        if parts is not None and hasattr(parts, "model"):
            held = _HANDLERS[name](trainer, parts, value)
            return value if held is None else held
    elif name.startswith(_PREFIXES) or name.endswith("callback"):
        _report_callback_method(trainer, name, value)
    elif callable(value) and hasattr(getattr(type(trainer), name, None), "__wrapping__"):
        _report_hidden_stage(trainer, name, value)
    return value


def show_optimizers(trainer: Any) -> None:
    """Loading a checkpoint may have put another optimizer in place."""
    optimizers = trainer._loop_parts.optimizers
    object.__setattr__(trainer, "optimizer", optimizers.one_optimizer())
    object.__setattr__(trainer, "scheduler", optimizers.one_scheduler())


def _report_callback_method(trainer: Any, name: str, value: Any) -> None:
    if not (callable(value) or value is None):
        return
    events = frozenset(event for stage in trainer._callback_plan.stages for event in stage.events)
    meant = near_miss(name, events) if callable(value) else None
    is_built = hasattr(trainer, "_loop_parts") and trainer._loop_parts.blueprint.is_complete
    if meant:
        problem = f"will never fire. Did you mean {meant!r}? Define that on the class"
    elif event_of_method(name) in events and is_built:  # within __init__, the core refuses it
        problem = "has no effect on an instance. Define it on the class"
    else:
        return
    warnings.warn(f"trainer.{name} {problem}, or use add_callback(event, fn).", stacklevel=4)


def _report_hidden_stage(trainer: Any, name: str, value: Any) -> None:
    parts = getattr(trainer, "_loop_parts", None)
    is_put_back = getattr(value, "__func__", None) is getattr(type(trainer), name)
    if parts is None or is_put_back:
        return
    parts.notices.warn_once(
        f"trainer.{name} now hides the stage {name}(), whose callbacks and bookkeeping are lost "
        "unless the new function calls it. Override it in a subclass, or use add_callback()."
    )


def _set_config(trainer: Any, parts: Parts, config: Any) -> None:
    config.output_dir = config.output_dir or parts.config.output_dir
    parts.set_config(config)
    parts.agenda.configure(config, validation.can_evaluate(parts))


def _set_model(trainer: Any, parts: Parts, model: Any) -> None:
    if model is not None:
        parts.replace_model(build.checked_model(trainer, model))


def _refuse_replacing(name: str) -> Callable[[Any, Parts, Any], None]:
    def refuse(trainer: Any, parts: Parts, value: Any) -> None:
        if value is not getattr(trainer, name):
            raise ConfigError(
                f"trainer.{name} cannot be replaced, as the loop would go on with its own. Change "
                "its attributes; to start again from step 0, build a new trainer."
            )

    return refuse


def _set_optimizers(trainer: Any, parts: Parts, optimizers: Any) -> None:
    if parts.optimizers.are_named:
        raise ConfigError(_REPLACE_OPTIMIZERS)
    if parts.blueprint.is_complete and "optimizers" not in vars(trainer):  # else it is a subclass's
        parts.notices.warn_once(f"The loop does not read trainer.optimizers. {_REPLACE_OPTIMIZERS}")


def _set_collate_fn(trainer: Any, parts: Parts, collate_fn: Any) -> None:
    if parts.blueprint.is_complete and "collate_fn" not in parts.blueprint.own_names:
        parts.notices.warn_once(
            "The loop does not read trainer.collate_fn. Pass collate_fn= to the constructor."
        )


def _set_optimizer(trainer: Any, parts: Parts, optimizer: Any) -> Any:
    if optimizer is None:
        return None
    parts.optimizers.set_optimizers(optimizer)
    return parts.optimizers.one_optimizer()


def _set_scheduler(trainer: Any, parts: Parts, scheduler: Any) -> Any:
    if not parts.optimizers.by_name:
        return None
    parts.optimizers.set_schedulers(scheduler)
    parts.blueprint.note_schedulers(parts.total_steps())
    return parts.optimizers.one_scheduler()


def _set_train_loader(trainer: Any, parts: Parts, loader: Any) -> None:
    if trainer._loop_session is not None and trainer._loop_session.loop.server.is_reading:
        raise ConfigError("The training data cannot change within an epoch. Set it in pre-epoch.")
    is_under_way = parts.agenda.is_running or parts.state.global_step > 0
    parts.data.set_train(loader, parts.state.global_step if is_under_way else None)


def _set_eval_loader(trainer: Any, parts: Parts, loaders: Any) -> None:
    parts.data.set_evaluation(loaders)
    parts.agenda.configure(parts.config, validation.can_evaluate(parts))


def _data_setter(split: str) -> Callable[[Any, Parts, Any], None]:
    name = f"{split}_data"

    def set_data(trainer: Any, parts: Parts, data: Any) -> None:
        if not parts.blueprint.is_complete or name in parts.blueprint.own_names:
            if hasattr(trainer, "scheduler") and not _is_in_use(trainer, split, data):
                parts.notices.warn_once(
                    f"{type(trainer).__name__} sets self.{name} in its constructor, so the loop "
                    f"does not read it. Pass {name}= to the constructor, or assign "
                    f"trainer.{split}_dataloader."
                )
            return
        try:
            loader = build.loader_for(trainer, data, split)
        except ConfigError as error:  # it may have been meant for something else
            parts.notices.warn_once(f"trainer.{name} was assigned, and is not used: {error}")
            return
        setattr(trainer, f"{split}_dataloader", loader)
        parts.blueprint.note_settings(parts.config, _SETTLED_BY_A_LOADER)
        parts.console.say(f"From now on, {name} is the data that was assigned.", routine=True)

    return set_data


def _is_in_use(trainer: Any, split: str, data: Any) -> bool:
    loader = getattr(trainer, f"{split}_dataloader")
    given = getattr(trainer._loop_parts.arguments, f"{split}_data")
    return any(data is other for other in (given, loader, getattr(loader, "dataset", None)))


_HANDLERS: dict[str, Callable[[Any, Parts, Any], Any]] = {
    "config": _set_config,
    "model": _set_model,
    "optimizer": _set_optimizer,
    "optimizers": _set_optimizers,
    "collate_fn": _set_collate_fn,
    "state": _refuse_replacing("state"),
    "control": _refuse_replacing("control"),
    "scheduler": _set_scheduler,
    "train_dataloader": _set_train_loader,
    "eval_dataloader": _set_eval_loader,
    "train_data": _data_setter("train"),
    "eval_data": _data_setter("eval"),
}
