"""The guards of `step`, `loss` and `backward`, which see that every gradient is counted once."""

import functools
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from ...core.markers import SkipBody
from ...distributed import collectives
from ...errors import TrainingError
from ...metrics.meters import as_scalar
from ...optimization.micro_batch import MicroBatch
from ..defaults import check_loss, checked_weight, explain_sharded_parameters
from ..parts import Parts
from ..stages import Call, Stages, first_argument, overrides_of
from .recompute import RepeatablePass
from .retry import surviving_out_of_memory
from .update import adopt_bare_gradients, open_window, overlap_if_possible

F = TypeVar("F", bound=Call)


def whole_step(call: Call, trainer: Stages, /, *args: Any, **kwargs: Any) -> Any:
    """Counts the micro-batch, and closes its window if the step has not."""
    parts = trainer._loop_parts
    accumulator, fetcher = parts.accumulator, parts.fetcher
    if accumulator.step is not None:  # an override has split its batch
        with accumulator.step.part():
            return call(trainer, *args, **kwargs)
    if accumulator.phase == "idle":
        if parts.triggers.is_starting:
            trainer._loop_session.begin()
        open_window(trainer)
    samples = fetcher.examples_as_fetched(first_argument(args, kwargs, "batch"))
    step = accumulator.begin_step(samples, fetcher.is_last, parts.state.global_step + 1)
    try:
        result = call(trainer, *args, **kwargs)
        if step.closes:
            trainer.optimizer_step()
    except RuntimeError as error:
        explain_sharded_parameters(error)
        raise
    finally:
        accumulator.end_step()
        parts.recorder.end_batch(step.weight)
        if accumulator.phase == "idle":  # what post-step recorded, after the update
            parts.recorder.end_window()
    return result


def step_body(body: Call, trainer: Stages, /, *args: Any, **kwargs: Any) -> Any:
    """Weighs the batch as the pre-callbacks have left it."""
    parts = trainer._loop_parts
    accumulator, batch = parts.accumulator, first_argument(args, kwargs, "batch")
    step = cast(MicroBatch, accumulator.step)
    is_shared = parts.ranks.size > 1
    if is_shared and parts.strategy.share_skip(False):
        raise SkipBody
    again = None
    if accumulator.window.passes is not None and not step.is_in_part:
        again = RepeatablePass(step_body, body, trainer, args, kwargs)
        accumulator.keep_pass(again)
    step.weigh(batch, checked_weight(trainer.batch_weight(batch)))
    if is_shared:
        _offer_passes(trainer, step.weight)
    if again is not None and parts.training_size.is_auto:
        attempt = RepeatablePass(with_autocast, body, trainer, args, kwargs)
        result = surviving_out_of_memory(parts, attempt, parts.fetcher.examples_in(batch))
    elif parts.precision.dtype is None:
        result = body(trainer, *args, **kwargs)
    else:
        with parts.precision.autocast():
            result = body(trainer, *args, **kwargs)
    if "step" in overrides_of(trainer).stages:
        _after_override(trainer, step, result)
    return result


def _offer_passes(trainer: Stages, weight: float) -> None:
    """Tell the other shards of this rank's coming passes, so that they need not ask before each."""
    parts, overrides = trainer._loop_parts, overrides_of(trainer)
    accumulator = parts.accumulator
    if not parts.strategy.is_sharded or overrides.may_call_model or parts.training_size.size:
        return
    if (calls := trainer.model_calls_per_batch()) is None:
        return
    batches = 1
    # Otherwise the step was called by hand, or is being run again.
    is_from_data = accumulator.batches == accumulator.window.steps and parts.recorder.scores is None
    if is_from_data and not overrides.may_skip_batches:
        assert parts.data.train is not None
        left_in_window = accumulator.size - accumulator.window.steps
        batches += min(left_in_window, parts.data.train.batches_ahead())
    parts.strategy.offer(weight, batches, calls)


def batch_skipped(trainer: Stages, result: Any) -> Any:
    """The ranks that work on one batch together skip it together."""
    trainer._loop_parts.strategy.share_skip(True)
    return result


def _after_override(trainer: Stages, step: MicroBatch, result: Any) -> None:
    parts = trainer._loop_parts
    adopt_bare_gradients(trainer, step)
    if step.take_bare_backward() and isinstance(result, Tensor) and result.numel() == 1:
        loss = as_scalar("loss", result)
        if parts.accumulator.phase == "collecting":
            parts.accumulator.add_bare_loss(loss)
        else:
            parts.recorder.end_window([(loss, step.weight)], step.weight)
    if step.examples_in_parts is not None and parts.accumulator.closes_window:
        if step.examples_in_parts < parts.fetcher.examples_in(step.batch):
            parts.notices.warn_once(
                "step() gave super().step() only a part of its batch, so the update waited for "
                "the rest, and comes after step() has returned. To drop examples use pre-step, "
                "and to act on the new weights use post-optimizer-step."
            )
        trainer.optimizer_step()


def splittable(body: F) -> F:
    """For the base `step`, which an override may call on each part of its batch in turn."""

    @functools.wraps(body)
    def step(trainer: Stages, /, batch: Any) -> Any:
        whole, fetcher = trainer._loop_parts.accumulator.step, trainer._loop_parts.fetcher
        if whole is None:  # super().step() from another method has come past the guards
            return whole_step(functools.partial(step_body, step), trainer, batch)
        size = trainer._loop_parts.training_size.size
        if size is not None and fetcher.examples_in(batch) > size:
            return _in_parts(body, trainer, batch, size)
        if batch is whole.batch:
            return body(trainer, batch)
        examples = fetcher.examples_in(batch)
        if examples >= fetcher.examples_in(whole.batch):
            return body(trainer, batch)
        whole.note_part_for_super(examples)
        with whole.part():
            whole.weigh(batch, checked_weight(trainer.batch_weight(batch)))
            return body(trainer, batch)

    return cast(F, step)


def _in_parts(body: Call, trainer: Stages, batch: Any, size: int) -> Tensor:
    """The base `step` under `micro_batch_size`. It returns the mean of the parts' losses."""
    parts = trainer._loop_parts
    whole, examples = cast(MicroBatch, parts.accumulator.step), parts.fetcher.examples_in(batch)
    losses, weights = [], []
    for part in trainer.split_batch(batch, size):
        weight = checked_weight(trainer.batch_weight(part))
        with whole.part():
            whole.weigh(part, weight)
            losses.append(body(trainer, part))
        weights.append(weight)
    if examples < parts.fetcher.examples_in(whole.batch):  # an override has split it too
        whole.note_part_for_super(examples)
    elif parts.accumulator.closes_window:
        trainer.optimizer_step()
    total = sum(weights)
    shares = [loss * (w / total) for loss, w in zip(losses, weights, strict=True) if w]
    return torch.stack(shares).sum() if shares else losses[0]


def with_autocast(call: Call, trainer: Stages, /, *args: Any, **kwargs: Any) -> Any:
    precision = trainer._loop_parts.precision
    if precision.dtype is None:
        return call(trainer, *args, **kwargs)
    with precision.autocast():
        return call(trainer, *args, **kwargs)


def whole_backward(call: Call, trainer: Stages, /, *args: Any, **kwargs: Any) -> Any:
    check_loss(first_argument(args, kwargs, "loss"))
    precision = trainer._loop_parts.precision
    if precision.dtype is None:
        return call(trainer, *args, **kwargs)
    with precision.autocast(enabled=False):
        return call(trainer, *args, **kwargs)


def backward_skipped(trainer: Stages, result: Any) -> None:
    raise TrainingError(
        "backward cannot be skipped. Raise Skip in pre-step to drop the batch, or in "
        "pre-optimizer-step to drop the update."
    )


def backward_body(body: Call, trainer: Stages, /, *args: Any, **kwargs: Any) -> Any:
    parts = trainer._loop_parts
    accumulator, step = parts.accumulator, parts.accumulator.step
    loss = args[0] if args else kwargs.pop("loss")
    is_last = step is not None and loss is step.last_loss and parts.ranks.size > 1
    if accumulator.phase in ("final", "applied"):
        accumulator.allow_unscaled_backward()
    else:
        if step is None or accumulator.phase == "idle":
            step = _micro_batch_for_backward(trainer)
        if parts.training_size.size is not None:
            _refuse_unsplit_batch(parts, step, parts.training_size.size)
        loss = accumulator.add(step, loss, as_scalar("loss", loss))
        if loss is None:
            raise SkipBody
    try:
        if parts.unused_gradients.is_due_to_trace:
            parts.unused_gradients.trace(loss, parts.optimizers.parameters())
        if is_last and accumulator.closes_window:
            overlap_if_possible(trainer, loss)
        if "backward" in overrides_of(trainer).stages and loss.requires_grad:
            accumulator.scale_when_differentiated(loss)
        return body(trainer, loss, *args[1:], **kwargs)
    except BaseException:
        accumulator.spoil()
        raise
    finally:
        accumulator.end_backward()


def _refuse_unsplit_batch(parts: Parts, step: MicroBatch, size: int) -> None:
    if not step.is_in_part and parts.fetcher.examples_in(step.batch) > size:
        raise TrainingError(
            "micro_batch_size splits the batches that reach the base step(), but this step() calls "
            "backward() itself. Call super().step(batch), or lower batch_size and raise "
            "gradient_accumulation_steps."
        )


def _micro_batch_for_backward(trainer: Stages) -> MicroBatch:
    """`backward` comes outside any step, or after its step's update."""
    parts = trainer._loop_parts
    accumulator, step = parts.accumulator, parts.accumulator.step
    if not trainer.training:
        raise TrainingError(
            "backward() was called in an evaluation, and its gradients would go into the next "
            "update. Use torch.autograd.grad() there."
        )
    if step is not None and not step.current_weight():
        raise SkipBody
    if parts.triggers.is_starting:
        raise TrainingError(
            "train() called backward() before the run had resumed, so a checkpoint would replace "
            "that update. Call self.resume() first."
        )
    if accumulator.phase == "idle":
        open_window(trainer)
    if step is not None:
        return step
    fetched = parts.fetcher.latest
    return accumulator.micro_batch_outside_step(fetched, fetched.examples if fetched else 0)


def record(parts: Parts, name: str, value: Any) -> None:
    """A number that is recorded within a step counts by the weight of its batch."""
    step = parts.accumulator.step
    if step is None or parts.accumulator.phase in ("final", "applied"):
        parts.recorder.record(name, value, in_step=False, weight=None)
    else:
        weight = step.current_weight() if step.is_in_part else None
        parts.recorder.record(name, value, in_step=True, weight=weight)


def all_gather(parts: Parts, tensor: Tensor, is_training: bool) -> Tensor:
    if not isinstance(tensor, Tensor) or not tensor.dim():
        raise TrainingError("all_gather() joins rows of a tensor. For other values, use gather().")
    if parts.ranks.size == 1:
        return tensor
    if not is_training:
        return collectives.all_gather_in_evaluation(tensor, parts.ranks)
    accumulator = parts.accumulator
    return collectives.all_gather(tensor, parts.ranks, lambda: accumulator.window.reference or 1.0)
