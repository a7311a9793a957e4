"""An accumulation window: the micro-batches of one update, and the arithmetic that joins them.

Each loss is scaled by its batch's weight over a reference, which keeps fp16 in range. When the
window closes its total weight is known, and one multiplication turns the sum into the mean.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

from ..distributed.comm import Ranks
from ..distributed.dtensor import is_sharded, scale_gradients
from ..distributed.strategy import Strategy
from ..errors import TrainingError
from .gradients import has_gradients
from .micro_batch import MicroBatch
from .precision import Precision

_BARE_BACKWARD = (
    "Gradients were made without self.backward(loss), which scales them for accumulation, fp16 "
    "and FSDP. Call that in place of loss.backward(), and torch.autograd.grad() for gradients "
    "that are not meant for the update."
)
_CLEARED = (
    "The gradients of earlier micro-batches were cleared before their update. Remove the call of "
    "zero_grad(): the trainer clears them after each update."
)
_SPOILT = (
    "A backward pass failed half way, which spoilt the gradients that earlier ones had made for "
    "this update. Let that error end train(), and call train() again: the whole window is then "
    "repeated. If memory ran out, lower batch_size."
)
_SECOND_UPDATE = (
    "backward() was called after optimizer_step() in one step, which asks for two updates. That "
    "needs one process and no accumulation. Call optimizer_step() once, after the last backward(); "
    "to train two networks in turns, give a dict of optimizers and define active_optimizers()."
)


Phase = Literal["idle", "collecting", "final", "applied"]
"""How far a window has come. Final gradients are the window's mean, and wait for the optimizer.

Every step tests it some twenty times, and an enum's members are slow to look up before Python 3.12.
"""


@dataclass(slots=True)
class Window:
    """What this rank has put into a window."""

    steps: int = 0
    samples: int = 0
    weight: float = 0.0
    reference: float = 0.0
    losses: list[tuple[Tensor | float, float]] = field(default_factory=list)
    passes: list[Callable[[], Any]] | None = None
    """For each micro-batch, a function that runs it again; `None` if they are not kept."""
    agreement: "_Agreement | None" = None
    """Set if the ranks have agreed on their totals before the last backward pass."""
    had_gradients: bool = False
    """A backward pass has made some, so they must still be there at the next."""
    had_bare_backward: bool = False
    """User code has called `loss.backward()` in place of `self.backward(loss)`."""
    is_spoilt: bool = False
    was_stepped_by_hand: bool = False


@dataclass(slots=True)
class Totals:
    """What all ranks together put into a window."""

    batches: int  # taken from the data
    steps: int
    samples: int
    weight: float
    may_be_skipped: bool
    may_ask: bool  # some rank has a request for the loop, or code yet to run that could make one


class _Agreement(NamedTuple):
    """The result of the collective at the end of a window."""

    totals: Totals
    alike: tuple[bool, bool]  # the strategy's layouts
    overlaps: bool


class Accumulator:
    """Scales the losses of a window, and turns their gradients into its weighted mean."""

    def __init__(self, size: int, strategy: Strategy, precision: Precision, ranks: Ranks) -> None:
        self.size, self._strategy, self._precision, self._ranks = size, strategy, precision, ranks
        self.is_plain = size == 1 and ranks.size == 1 and precision.scaler is None
        """Losses are not scaled and gradients not shared, as in a plain loop."""
        self.phase: Phase = "idle"
        self.window = Window()
        self.step: MicroBatch | None = None
        """The micro-batch whose `step` is under way."""
        self.batches = 0
        """Taken from the data since the last window that was settled."""
        self.totals = Totals(0, 0, 0, 0.0, False, False)
        """Of the window that closed last."""
        self._parameters: Callable[[], list[nn.Parameter]] = list
        self._loose: MicroBatch | None = None
        self._factor: float | None = None  # of the backward pass that is under way
        self._scaling_hook: Any = None
        self._watchers: list[Any] = []

    @property
    def is_between_windows(self) -> bool:
        return self.phase in ("idle", "applied") and not self.batches

    @property
    def closes_window(self) -> bool:
        step = self.step
        return step is not None and step.closes and not step.is_in_part

    def note_batch(self) -> None:
        self.batches += 1

    def open(self, parameters: Callable[[], list[nn.Parameter]], keep_passes: bool) -> None:
        self.phase, self._parameters = "collecting", parameters
        self.window.passes = [] if keep_passes else None
        if self.size > 1 or self._precision.scaler:
            self._watch_for_bare_backward()

    def _watch_for_bare_backward(self) -> None:
        self._watchers = [
            parameter.register_post_accumulate_grad_hook(self._note_gradient)
            for parameter in self._parameters()
            if parameter.requires_grad and not is_sharded(parameter)
        ]

    def _note_gradient(self, parameter: Tensor) -> None:
        if self._factor is None:
            self.window.had_bare_backward = True

    def _check_gradients(self) -> None:
        """They must be those of the losses that were counted, no more and no fewer."""
        window = self.window
        if window.is_spoilt:
            raise TrainingError(_SPOILT)
        if window.had_bare_backward:
            # A callback may make gradients for itself, if it clears them and there were none yet.
            if window.weight or has_gradients(self._parameters()):
                raise TrainingError(_BARE_BACKWARD)
            window.had_bare_backward = False

    # Micro-batches

    def begin_step(self, samples: int, is_last: bool, update: int) -> MicroBatch:
        window = self.window
        window.steps += 1
        window.samples += samples
        self.step = MicroBatch(update, closes=window.steps >= self.size or is_last)
        return self.step

    def begin_step_again(self, update: int) -> None:
        self.window.steps += 1
        self.step = MicroBatch(update, closes=False)

    def note_last_loss(self, loss: Tensor) -> None:
        """After this loss's backward pass, the step does nothing but close the window if due."""
        if self.step is not None:
            self.step.last_loss = loss

    def end_step(self) -> None:
        self.step = None

    def keep_pass(self, again: Callable[[], Any]) -> None:
        if self.window.passes is not None:
            self.window.passes.append(again)

    def continue_step(self, update: int) -> None:
        """The step has made its update and makes more gradients, which get an update too."""
        assert self.step is not None
        if self.size > 1 or self._ranks.size > 1:
            raise TrainingError(_SECOND_UPDATE)
        self.window.steps, self.window.passes = 1, None
        self.step.begin_another_update(update)

    def micro_batch_outside_step(self, batch: object, samples: int) -> MicroBatch:
        """For `backward` by hand. Calls belong together while the batch in hand is the same."""
        if batch is None or self._loose is None or self._loose.batch is not batch:
            self.window.steps += 1
            self.window.samples += samples
            self.window.passes = None
            self._loose = MicroBatch(update=0, closes=False)
            self._loose.weigh(batch, samples or 1.0)
        return self._loose

    # Backward passes

    def add(self, step: MicroBatch, loss: Tensor, value: Tensor | float) -> Tensor | None:
        """Count a loss. Returns it ready for `scaled`, or `None` if it is to add nothing."""
        weight, window = step.current_weight(), self.window
        ready = self._strategy.before_backward(loss, weight)
        if ready is None:
            return None  # the loss may be NaN, and zero times NaN is NaN
        if step.has_asked_for_update:
            raise TrainingError(_SECOND_UPDATE)
        self._check_gradients()
        if window.had_gradients and not has_gradients(self._parameters()):
            self._start_batch_again(step)
        self.make_room(weight, self._strategy.may_rescale)
        window.weight += step.count()
        window.losses.append((value, weight))
        self._factor = weight / window.reference
        return ready

    def _start_batch_again(self, step: MicroBatch) -> None:
        """The step has cleared the gradients, as one does that tries again with smaller parts."""
        window = self.window
        if not math.isclose(window.weight, step.counted_weight):
            raise TrainingError(_CLEARED)
        window.weight, window.losses, window.had_gradients = 0.0, [], False
        step.begin_another_count()

    def overlap(
        self, loss: Tensor, parameters: list[nn.Parameter], may_skip: bool, may_ask: bool
    ) -> None:
        """For a loss after whose backward pass nothing can happen before `close`.

        The ranks agree now, not in `close`. If all have such a loss, its pass sends gradients.
        """
        plan, window = self._strategy.plan_overlap(loss, parameters), self.window
        if not plan:
            return
        window.agreement = self._agree(may_skip, may_ask, plan)
        if not window.agreement.overlaps:
            return
        # With this reference on every rank, the mean over the ranks is the window's mean.
        reference = window.agreement.totals.weight / self._ranks.data_size
        scale_gradients(parameters, window.reference / reference)
        self._factor, window.reference = window.losses[-1][1] / reference, reference
        self._strategy.begin_overlap()

    def allow_unscaled_backward(self) -> None:
        """For an `optimizer_step` that makes gradients of its own."""
        if self.phase == "applied":
            raise TrainingError(
                "backward() was called after the update, so its gradients would be lost. Call it "
                "in step(), or add the term in post-loss."
            )
        if not self.is_plain:
            raise TrainingError(
                "backward() in optimizer_step would leave out accumulation, fp16's scale and the "
                "other processes. Call self.recompute_gradients() there."
            )
        self._factor = 1.0

    def adopt_bare_backward(self, step: MicroBatch) -> None:
        """There are gradients, and `backward` was not called. Are they right as they are?"""
        if self.size > 1 or self._precision.scaler or any(map(is_sharded, self._parameters())):
            raise TrainingError(_BARE_BACKWARD)
        self.make_room(step.current_weight(), may_rescale=True)
        self.window.weight += step.count()
        step.note_bare_backward()

    def note_step_by_hand(self) -> None:
        self.window.was_stepped_by_hand = True

    def add_bare_loss(self, value: Tensor | float) -> None:
        self.window.losses.append((value, self.window.weight))

    def make_room(self, weight: float, may_rescale: bool) -> None:
        """Keep weight over reference at most 1, even if the window began with a light batch."""
        window = self.window
        if weight > window.reference and (may_rescale or not window.reference):
            if window.reference:
                scale_gradients(self._parameters(), window.reference / (weight * self.size))
            window.reference = weight * self.size

    def scaled(self, loss: Tensor) -> Tensor:
        if self._scaling_hook is not None:
            self._scaling_hook.remove()
        return self._scale(loss)

    def scale_when_differentiated(self, loss: Tensor) -> None:
        """For an override of `backward` that does not call the base method, and so `scaled`."""
        self._scaling_hook = loss.register_hook(self._scale)

    def _scale(self, loss: Tensor) -> Tensor:
        if self._factor is None:
            raise TrainingError("Call self.backward(loss), which scales it, in place of super()'s.")
        loss = loss if self._factor == 1 else loss * self._factor
        return self._precision.scaler.scale(loss) if self._precision.scaler else loss

    def end_backward(self) -> None:
        if self._scaling_hook is not None:
            self._scaling_hook.remove()
        self._factor = self._scaling_hook = None
        is_in_part = self.step is not None and self.step.is_in_part
        if (self.size > 1 or is_in_part) and not self.window.had_gradients:
            self.window.had_gradients = has_gradients(self._parameters())

    def spoil(self) -> None:
        """A backward pass has failed half way, so the gradients so far cannot be trusted."""
        if self.phase != "collecting":
            return
        for parameter in self._parameters():
            parameter.grad = None
        window = self.window
        window.is_spoilt = len(window.losses) > 1  # else the step can simply try again
        window.weight, window.losses, window.agreement = 0.0, [], None
        self._strategy.end_window()
        if self.step is not None:
            self.step.begin_another_count()

    # The end of a window

    def close(self, may_skip: bool, may_ask: bool) -> Totals:
        """Agree on the window's totals, and make the gradients its weighted mean."""
        self._stop_watching()
        self._check_gradients()
        window, alike = self.window, (True, True)
        totals = Totals(
            self.batches, window.steps, window.samples, window.weight, may_skip, may_ask
        )
        if self._ranks.size > 1:
            totals, alike, _ = window.agreement or self._agree(may_skip, may_ask)
        if totals.weight and not (self.is_plain and window.reference == totals.weight):
            self._strategy.combine(self._parameters(), window.reference / totals.weight, alike)
        self.phase, self.totals = "final", totals
        return totals

    def _agree(self, may_skip: bool, may_ask: bool, plan: int = 0) -> _Agreement:
        window = self.window
        counts = self.batches, window.steps, window.samples, window.weight
        layouts = self._strategy.layouts(self._parameters())
        batches, steps, samples, weight, skip, ask, gradients, buffers, plans = self._ranks.tally(
            "the end of a window",
            *(counts if self._ranks.speaks_for_data else (0, 0, 0, 0)),
            *(may_skip, may_ask, *layouts, plan),
        )
        whole = int(batches.sum), int(steps.sum), int(samples.sum)
        totals = Totals(*whole, weight.sum, bool(skip.max), bool(ask.max))
        # A rank that comes with a plan does not have all of its gradients yet.
        alike = gradients.is_unanimous and not plans.max, buffers.is_unanimous
        return _Agreement(totals, alike, overlaps=plan > 0 and plans.is_unanimous)

    def settle(self) -> None:
        """The window's update has been applied or left out, so its batches are done with."""
        self.phase, self.batches = "applied", 0

    def reset(self) -> None:
        self._stop_watching()
        self.phase, self.window, self._loose = "idle", Window(), None
        if self._ranks.size > 1:
            self._strategy.end_window()

    def forget_batches(self) -> None:
        """The data will give again what was taken from it."""
        self.batches = 0

    def _stop_watching(self) -> None:
        while self._watchers:
            self._watchers.pop().remove()

    @contextlib.contextmanager
    def starting_again(self) -> Iterator[list[Callable[[], Any]]]:
        """Empty the open window. The block runs the micro-batches before the current one again."""
        window, step = self.window, self.step
        assert step is not None and window.passes
        for parameter in self._parameters():
            parameter.grad = None
        self.window = Window(samples=window.samples)
        try:
            yield window.passes[:-1]
        finally:
            self.window.steps, self.window.passes, self.step = window.steps, window.passes, step
            step.begin_another_count()

    @contextlib.contextmanager
    def running_again(self) -> Iterator[list[Callable[[], Any]]]:
        """Inside the block, a window of its own collects the passes that are given."""
        window, step, totals = self.window, self.step, self.totals
        if self.phase != "final" or (window.steps and window.passes is None):
            raise TrainingError(
                "recompute_gradients() runs the batches of step() again, so call it in "
                "optimizer_step(), and let step() make one update."
            )
        self.window = Window()
        self.open(self._parameters, keep_passes=False)
        try:
            yield window.passes or []
        finally:
            self._stop_watching()
            self.phase, self.window, self.step, self.totals = "final", window, step, totals
