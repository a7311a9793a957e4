"""The guard of `optimizer_step`: a window's way from its first gradient to its update."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ...core.markers import SkipBody
from ...distributed.comm import checksum
from ...errors import TrainingError
from ...optimization.micro_batch import MicroBatch
from ...optimization.nonfinite import gradients_are_finite
from ..parts import Parts
from ..setup.validation import check_parts
from ..stages import Call, Stages, overrides_of

STRAY_GRADIENTS = (
    "A callback made gradients between updates, and they belong to no batch. To train on them, "
    "add their loss in post-loss. For other uses, call torch.autograd.grad(), or "
    "trainer.model.zero_grad() afterwards."
)
_STEPPED_BY_HAND = (
    "step() called the optimizer's own step(), which leaves out accumulation, clipping and the "
    "other processes, and the loop would apply the gradients again. Call self.optimizer_step() in "
    "its place."
)


def open_window(trainer: Stages) -> None:
    parts = trainer._loop_parts
    optimizers = parts.optimizers
    parts.unused_gradients.check(optimizers.parameters)
    if optimizers.needs_check:
        check_parts(parts)
    may_recompute = overrides_of(trainer).may_recompute or optimizers.need_closure()
    may_recompute = may_recompute or parts.training_size.is_auto
    parts.accumulator.open(optimizers.parameters, keep_passes=may_recompute)
    parts.nonfinite.open_window()
    if parts.accumulator.step is not None:
        parts.accumulator.continue_step(parts.state.global_step + 1)
        if parts.config.max_steps is None and parts.config.scheduler != "constant":
            raise TrainingError(
                "step() makes several updates for one batch, so the data's length does not tell "
                "how long the schedule is. Set max_steps."
            )
    if _has_a_choice(trainer):  # now that `current_update` is the coming one
        optimizers.activate(trainer.active_optimizers())
    optimizers.start_counting_steps()


def _has_a_choice(trainer: Stages) -> bool:
    return trainer._loop_parts.optimizers.are_named and overrides_of(trainer).chooses_optimizers


def adopt_bare_gradients(trainer: Stages, step: MicroBatch) -> None:
    """An override of `step` may have called `loss.backward()` itself."""
    accumulator = trainer._loop_parts.accumulator
    if accumulator.phase not in ("idle", "collecting") or accumulator.window.weight:
        return
    if step.weight and trainer._loop_parts.optimizers.have_new_gradients():
        if accumulator.phase == "idle":
            open_window(trainer)
        accumulator.adopt_bare_backward(step)


def whole_update(call: Call, trainer: Stages, /, *args: Any, **kwargs: Any) -> Any:
    """Makes the gradients final before any callback sees them, and clears them afterwards."""
    parts = trainer._loop_parts
    accumulator = parts.accumulator
    if not _is_time_to_update(trainer):
        return None
    result = None
    try:
        _close_window(trainer)
        if accumulator.totals.weight and _finish_gradients(parts):
            if parts.precision.dtype is None:
                result = call(trainer, *args, **kwargs)
            else:
                with _outside_autocast(parts):
                    result = call(trainer, *args, **kwargs)
        if accumulator.phase == "final":
            _settle(parts, applied=False)
        if parts.unused_gradients.have_grown():
            raise TrainingError(STRAY_GRADIENTS)
    except BaseException:
        # Once the optimizer has stepped, running the window again would apply it twice.
        if accumulator.phase == "final" and parts.optimizers.have_stepped():
            _settle(parts, applied=True)
        elif accumulator.phase == "final":
            parts.state.count_samples(-accumulator.totals.samples)
        raise
    finally:
        drop_window(parts)
    parts.nonfinite.give_up_if_hopeless(parts.state.global_step)
    return result


def _is_time_to_update(trainer: Stages) -> bool:
    parts = trainer._loop_parts
    accumulator, step = parts.accumulator, parts.accumulator.step
    if accumulator.phase in ("final", "applied"):
        return False
    if step is None:
        if not accumulator.window.steps and parts.optimizers.have_new_gradients():
            raise TrainingError(
                "There are gradients that self.backward(loss) did not make, outside step(). Call "
                "that in place of loss.backward()."
            )
        return True
    if "step" in overrides_of(trainer).stages:
        adopt_bare_gradients(trainer, step)
    if accumulator.closes_window:
        return True
    if accumulator.phase == "collecting":
        step.note_early_request()  # an override may call this for every micro-batch
    return False


def _close_window(trainer: Stages) -> None:
    parts = trainer._loop_parts
    accumulator, optimizers = parts.accumulator, parts.optimizers
    took_part = accumulator.phase == "collecting"
    if took_part and optimizers.have_stepped():
        _refuse_unless_harmless(parts)
    if accumulator.step is not None:
        accumulator.step.note_update()
        parts.recorder.end_batch(accumulator.step.weight)
    optimizers.start_counting_steps()
    optimizers.drop_inactive_gradients()
    if not took_part:
        accumulator.open(optimizers.parameters, keep_passes=False)
    may_ask = parts.ranks.size == 1 or _may_ask(trainer)
    totals = accumulator.close(overrides_of(trainer).may_skip_update, may_ask)
    parts.state.count_samples(totals.samples)
    parts.weigher.agree()
    if totals.steps and parts.ranks.size > 1 and _has_a_choice(trainer):
        if not took_part:
            optimizers.activate(trainer.active_optimizers())
        _refuse_different_choices(parts)


def _refuse_unless_harmless(parts: Parts) -> None:
    """The step has called the optimizer itself."""
    is_unclipped = parts.config.max_grad_norm is None
    if not (parts.accumulator.is_plain and is_unclipped):
        raise TrainingError(_STEPPED_BY_HAND)
    if parts.optimizers.have_new_gradients():
        if "optimizer_step" not in parts.overrides.stages:
            raise TrainingError(_STEPPED_BY_HAND)
        parts.accumulator.note_step_by_hand()  # the override may do nothing


def _refuse_different_choices(parts: Parts) -> None:
    (choices,) = parts.ranks.tally("active_optimizers", checksum(sorted(parts.optimizers.active)))
    if not choices.is_unanimous:
        raise TrainingError(
            "active_optimizers() gave different names on different processes. Let it depend on "
            "self.global_step, or on a value that self.gather() has made the same for all."
        )


def overlap_if_possible(trainer: Stages, loss: Tensor) -> None:
    """For a window's last loss. Code that follows `backward` is to see its own gradients."""
    parts, overrides = trainer._loop_parts, overrides_of(trainer)
    # A pass that may be tried again must not have sent anything.
    if not (overrides.acts_after_backward or parts.training_size.is_auto):
        parameters = parts.optimizers.active_parameters()
        parts.accumulator.overlap(loss, parameters, overrides.may_skip_update, _may_ask(trainer))


def _may_ask(trainer: Stages) -> bool:
    """Whether this rank could still set a control flag. If none can, they skip one collective."""
    parts = trainer._loop_parts
    is_saving = parts.checkpointer.writer.pending is not None
    return overrides_of(trainer).may_set_flags or parts.inbox.has_news() or is_saving


def _finish_gradients(parts: Parts) -> bool:
    """False if they have overflowed in fp16."""
    optimizers = parts.optimizers
    if parts.precision.scaler and not parts.precision.unscale(optimizers.active_parameters()):
        parts.nonfinite.undo_if_spoilt()
        return False
    if (max_norm := parts.config.max_grad_norm) is not None:
        parts.state.grad_norm_on_device = optimizers.clip(max_norm)
    return True


@contextlib.contextmanager
def _outside_autocast(parts: Parts) -> Iterator[None]:
    # Its copies of the weights take memory that the optimizer needs, and are about to be stale.
    torch.clear_autocast_cache()
    try:
        with parts.precision.autocast(enabled=False):
            yield
    finally:
        torch.clear_autocast_cache()


def checks_finiteness(parts: Parts) -> bool:
    return parts.config.skip_nonfinite and not parts.inbox.control.handles_nonfinite


def update_skipped(trainer: Stages, result: Any) -> Any:
    trainer._loop_parts.ranks.tally("optimizer_step", True, False)
    return result


def _must_skip(parts: Parts) -> bool:
    """Whether another rank's callback has skipped the update, or its gradients are not finite."""
    was_open_to_callbacks = parts.accumulator.totals.may_be_skipped
    is_known = parts.precision.scaler is not None and not was_open_to_callbacks
    is_checked = checks_finiteness(parts) and not is_known
    is_spoilt = is_checked and not gradients_are_finite(parts.optimizers.active_parameters())
    # Otherwise all ranks have the same gradients, and come to the same verdict.
    may_differ = was_open_to_callbacks or (is_checked and parts.strategy.is_sharded)
    if parts.ranks.size > 1 and may_differ:
        skipped, spoilt = parts.ranks.tally("optimizer_step", False, is_spoilt)
        if skipped.max:
            return True
        is_spoilt = bool(spoilt.max)
    if is_spoilt:
        parts.nonfinite.skip(parts.state.global_step + 1)
    return is_spoilt


def update_body(body: Call, trainer: Stages, /, *args: Any, **kwargs: Any) -> Any:
    parts = trainer._loop_parts
    if _must_skip(parts):
        raise SkipBody
    parts.optimizers.note_rates()
    parts.model.weights.before_update()
    result = body(trainer, *args, **kwargs)
    if parts.accumulator.window.was_stepped_by_hand and parts.optimizers.have_stepped():
        raise TrainingError(_STEPPED_BY_HAND)
    _settle(parts, applied=True)
    if overrides_of(trainer).acts_after_update:
        parts.unused_gradients.mark(parts.optimizers.parameters())
    return result


def _settle(parts: Parts, applied: bool) -> None:
    """Every part moves past the window at once, so that a checkpoint is whole from here on."""
    accumulator = parts.accumulator
    totals, window = accumulator.totals, accumulator.window
    accumulator.settle()
    parts.nonfinite.keep_window(applied)
    if totals.batches and parts.data.train is not None:
        parts.data.train.commit(totals.batches)
    if not totals.steps:
        return
    parts.state.count_window(applied)
    parts.recorder.end_window(window.losses, window.weight)
    parts.triggers.note_window(applied)
    if applied:
        parts.optimizers.note_update()
        parts.console.advance()


def current_update(parts: Parts) -> int:
    accumulator, done = parts.accumulator, parts.state.global_step
    if accumulator.step is not None:
        return accumulator.step.update
    return done + 1 if accumulator.phase in ("collecting", "final") else done


def drop_window(parts: Parts) -> None:
    """Whatever is left of it, so that nothing leaks into the next."""
    if parts.accumulator.phase != "applied":
        parts.recorder.discard_window()
    if parts.nonfinite.has_open_window:
        parts.nonfinite.undo_window()
    parts.optimizers.clear_gradients()
    parts.unused_gradients.forget_mark()
    parts.accumulator.reset()
