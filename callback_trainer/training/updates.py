"""The frames of `step`, `backward` and `optimizer_step`. They run for every batch."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import Optimizer

from ..core.markers import SkipBody
from ..data.batches import count_examples
from ..errors import TrainingError
from .losses import check_loss, checked_weight
from .optimizers import parameters_of
from .window import clip

if TYPE_CHECKING:
    from .engine import Engine
    from .trainer import Trainer

Call = Callable[..., Any]
_CAN_SKIP_UPDATE = frozenset({"pre-optimizer-step", "around-optimizer-step"})
_AFTER_A_WINDOW = _CAN_SKIP_UPDATE | {"post-optimizer-step", "around-step", "post-step"}


def first_argument(args: tuple[Any, ...], kwargs: dict[str, Any], name: str) -> Any:
    return args[0] if args else kwargs.get(name)


def whole_step(call: Call, trainer: Trainer, /, *args: Any, **kwargs: Any) -> Any:
    """Counts the micro-batch, and closes its window if the step has not."""
    engine = trainer._engine
    window = engine.window
    if window.depth:  # an override has split its batch
        window.depth += 1
        try:
            return call(trainer, *args, **kwargs)
        finally:
            window.depth -= 1
    window.steps += 1
    window.samples += engine.fetched or count_examples(first_argument(args, kwargs, "batch"), None)
    window.closing = window.steps >= window.size or window.has_last_batch
    window.depth, window.batch_weight = 1, 0.0
    engine.update_in_progress = engine.state.global_step + 1
    recorded = engine.recorded = []
    try:
        result = call(trainer, *args, **kwargs)
        if window.closing:
            trainer.optimizer_step()
    finally:
        window.depth = engine.update_in_progress = 0
        engine.recorded = engine.fetched = None
    for name, value in recorded:
        engine.meters.add_recorded(name, value, window.batch_weight)
    return result


def step_body(body: Call, trainer: Trainer, /, *args: Any, **kwargs: Any) -> Any:
    """Weighs the batch as the pre-callbacks have left it."""
    engine = trainer._engine
    window = engine.window
    window.batch_weight = checked_weight(trainer.batch_weight(args[0] if args else kwargs["batch"]))
    window.batch_counted = window.backward_reached = False
    if engine.precision.dtype is None:
        result = body(trainer, *args, **kwargs)
    else:
        with engine.precision.autocast():
            result = body(trainer, *args, **kwargs)
    if not window.backward_reached:
        _accept_bare_backward(trainer, result)
    return result


def _accept_bare_backward(trainer: Trainer, loss: Any) -> None:
    """The step did not call `backward`. If it made gradients all the same, are they right?"""
    engine = trainer._engine
    window = engine.window
    if window.reference or all(p.grad is None for p in parameters_of(trainer.optimizer)):
        return
    if window.size > 1 or engine.precision.scaler or trainer.config.strategy == "fsdp":
        raise TrainingError(
            "step() made gradients without self.backward(loss), which scales them for "
            "accumulation, fp16 and FSDP. Call that in place of loss.backward()."
        )
    window.make_room(window.batch_weight)
    window.count_batch()
    if isinstance(loss, torch.Tensor) and loss.numel() == 1:
        engine.note_loss(loss)


def autocast_whole(call: Call, trainer: Trainer, /, *args: Any, **kwargs: Any) -> Any:
    precision = trainer._engine.precision
    if precision.dtype is None:
        return call(trainer, *args, **kwargs)
    with precision.autocast():
        return call(trainer, *args, **kwargs)


def _without_autocast(engine: Engine, call: Call, /, *args: Any, **kwargs: Any) -> Any:
    with engine.precision.autocast(enabled=False):
        return call(*args, **kwargs)


def whole_backward(call: Call, trainer: Trainer, /, *args: Any, **kwargs: Any) -> Any:
    engine = trainer._engine
    window = engine.window
    check_loss(first_argument(args, kwargs, "loss"))
    if not window.depth:  # by hand, outside any step
        window.steps += 1
        window.batch_weight, window.batch_counted = 1.0, False
    window.backward_reached = False
    if engine.precision.dtype is None:
        result = call(trainer, *args, **kwargs)
    else:
        result = _without_autocast(engine, call, trainer, *args, **kwargs)
    if not window.backward_reached:
        raise TrainingError(
            "backward cannot be skipped. Raise Skip in pre-step to drop the batch, or in "
            "pre-optimizer-step to drop the update."
        )
    return result


def backward_body(body: Call, trainer: Trainer, /, *args: Any, **kwargs: Any) -> Any:
    engine = trainer._engine
    window = engine.window
    window.backward_reached = True
    loss = args[0] if args else kwargs.pop("loss")
    zero = engine.strategy.join_backward(window.batch_weight)
    if not window.batch_weight:
        raise SkipBody  # its loss may be NaN, and zero times NaN is NaN
    window.make_room(window.batch_weight)
    engine.note_loss(loss)
    window.count_batch()
    loss = loss if zero is None else loss + zero
    if not engine.backward_is_overridden or not loss.requires_grad:
        return body(trainer, loss, *args[1:], **kwargs)
    with loss.register_hook(window.scale) as window.scaling_hook:
        return body(trainer, loss, *args[1:], **kwargs)


def whole_update(call: Call, trainer: Trainer, /, *args: Any, **kwargs: Any) -> Any:
    """Makes the gradients final before any callback sees them, and clears them afterwards."""
    engine = trainer._engine
    window, state = engine.window, engine.state
    if window.depth and not trainer.closes_window:
        return None  # an override may call this for every micro-batch
    window.closing = False
    parameters = parameters_of(trainer.optimizer)
    skippable = not _CAN_SKIP_UPDATE.isdisjoint(trainer._callback_plan.events_in_use)
    closed = window.close(parameters, skippable, engine.ranks.size == 1 or _may_ask(trainer))
    engine.note_window(closed)
    if not closed.steps:
        return None
    step, recorded, result = state.global_step, engine.recorded, None
    engine.update_in_progress, engine.recorded = step + 1, None
    try:
        if closed.weight and _finish_gradients(trainer, parameters):
            window.update_reached = False
            if engine.precision.dtype is None:
                result = call(trainer, *args, **kwargs)
            else:
                result = _without_autocast(engine, call, trainer, *args, **kwargs)
                torch.clear_autocast_cache()  # it holds casts of the old weights
            if not window.update_reached and closed.may_be_skipped:
                engine.ranks.any("optimizer_step", True)
        state.skipped_updates += state.global_step == step
    finally:
        engine.recorded = recorded
        engine.update_in_progress *= bool(window.depth)
        clear_gradients(trainer.optimizer, parameters)
        window.reset()
    return result


def _may_ask(trainer: Trainer) -> bool:
    """If no rank may, they need not meet again after this update."""
    engine = trainer._engine
    return (
        engine.loop_is_overridden
        or not _AFTER_A_WINDOW.isdisjoint(trainer._callback_plan.events_in_use)
        or (engine.running is not None and engine.running.flow.has_news())
    )


def _finish_gradients(trainer: Trainer, parameters: list[Any]) -> bool:
    engine = trainer._engine
    if engine.precision.scaler and not engine.precision.unscale(trainer.optimizer):
        return False
    if (max_norm := engine.config.max_grad_norm) is not None:
        engine.state.grad_norm_on_device = clip(parameters, max_norm)
    return True


def update_body(body: Call, trainer: Trainer, /, *args: Any, **kwargs: Any) -> Any:
    engine = trainer._engine
    engine.window.update_reached = True
    if engine.update_may_be_skipped and engine.ranks.any("optimizer_step", False):
        raise SkipBody
    rate = trainer.optimizer.param_groups[0].get("lr", 0.0)
    engine.learning_rate = rate.clone() if isinstance(rate, torch.Tensor) else rate
    result = body(trainer, *args, **kwargs)
    engine.state.global_step += 1
    return result


def clear_gradients(optimizer: Optimizer, parameters: list[Any]) -> None:
    if getattr(type(optimizer), "zero_grad", None) is not Optimizer.zero_grad:
        return optimizer.zero_grad()
    for parameter in parameters:  # the same, without the profiler scope that costs more
        parameter.grad = None
