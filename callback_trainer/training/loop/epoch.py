"""Epochs: reading their batches, and running what is due between updates."""

import contextlib
from collections.abc import Callable, Generator, Iterator
from typing import Any

from ...core.markers import SkipBody
from ...data.source import END, DataSource
from ...errors import TrainingError
from ..stages import Stages, overrides_of
from .dispatcher import Dispatcher
from .reentry import HeldState
from .update import STRAY_GRADIENTS


class WentBack(BaseException):
    """A checkpoint has been loaded, so the epoch under way is left as if the process had died."""


class RunIsOver(BaseException):
    """Ends an override of `train` that would go on calling `epoch` for ever."""


class EpochLoop:
    """Runs the epochs of one call of `train()`."""

    def __init__(self, trainer: Stages, on_evaluated: Callable[[], None]) -> None:
        self._trainer, self._parts = trainer, trainer._loop_parts
        self._triggers, self._state = self._parts.triggers, self._parts.state
        self.dispatcher = Dispatcher(trainer, on_evaluated)
        self.is_in_epoch = self.batch_is_out = False
        self._must_start = self._owes_epoch = False
        self._calls_of_epoch = 0
        self._batches: Generator[Any, None, None] | None = None
        self._held: HeldState | None = None
        self._until_epoch_ends = contextlib.ExitStack()

    @property
    def _source(self) -> DataSource:
        source = self._parts.data.train
        if source is None:
            raise TrainingError("train_data was removed during the run. Assign other data.")
        return source

    def start(self) -> None:
        """From the parts' present state, be that fresh, loaded, or left by an error."""
        self._must_start, self._held = True, None
        self.dispatcher.restart()

    def has_another_epoch(self) -> bool:
        triggers = self._triggers
        while self._must_start:
            self._must_start = False
            self._owes_epoch = triggers.has_trained and triggers.is_in_epoch()
            if not self._owes_epoch and (triggers.has_trained or not triggers.limit_reached()):
                self.dispatcher.run_due()  # what is left over, or pre-train has asked for
        return self._owes_epoch or not triggers.is_stopping()

    def finish(self) -> None:
        """An override of `train` may have returned before any limit."""
        if not self._parts.accumulator.is_between_windows:
            self._trainer.optimizer_step()
        if self._triggers.has_trained and not self._triggers.is_stopping():
            self._triggers.request(["stop"])
        if self._triggers.has_trained:
            self.dispatcher.run_due()

    # The guards of `epoch`

    def whole_epoch(self, call: Callable[[], Any]) -> Any:
        if not self._count_call():
            return None
        result, goal = None, self._state.epoch + 1
        while self._state.epoch < goal and self.has_another_epoch():
            with contextlib.suppress(WentBack), self._entering_epoch():
                result = call()
                self._run_due()
        return result

    def _count_call(self) -> bool:
        """Whether there is an epoch to run.

        After a resume, a user's own loop calls `epoch()` too often. The extra calls do nothing.
        """
        self._calls_of_epoch += 1
        config = self._parts.config
        if self.has_another_epoch():
            return True
        if self._calls_of_epoch <= (config.epoch_limit or 0):
            return False
        if self._triggers.limit_reached() and config.epochs is None and config.max_steps is None:
            raise TrainingError(
                "train() calls epoch() again, but without a limit the run has one epoch. Set "
                "epochs or max_steps, by which the schedule and a resume go."
            )
        raise RunIsOver

    @contextlib.contextmanager
    def _entering_epoch(self) -> Iterator[None]:
        self._owes_epoch, self._batches, self.is_in_epoch = False, None, True
        if self._triggers.is_in_epoch():
            self._held = HeldState(self._trainer)
        else:
            self._parts.optimizers.note_start_of_epoch()
            self._parts.isolation.begin_epoch(overrides_of(self._trainer).prepares_epochs)
        try:
            with self._until_epoch_ends:
                yield
        finally:
            self.is_in_epoch = False
            self._put_back()

    def _put_back(self) -> None:
        held, self._held = self._held, None
        if held is not None:
            held.put_back()

    def epoch_body(self, body: Callable[[], Any]) -> Any:
        self._leave_if_loaded()
        try:
            result = body()
        finally:
            if self._batches is not None:
                self._batches.close()
        self.batch_is_out = False
        self._leave_if_loaded()
        if self._batches is None:
            raise TrainingError(
                "epoch() must take its batches from `for batch in self.iter_batches()`."
            )
        if not self._end_epoch():
            raise SkipBody  # paused: post-epoch fires when the resumed run ends this epoch
        return result

    def _end_epoch(self) -> bool:
        triggers = self._triggers
        if triggers.epoch != "over" and not triggers.is_stopping():  # an override broke out
            self._trainer.optimizer_step()
            self._note_end_of_data()
            self._run_due()
        self._parts.fetcher.forget()
        self._until_epoch_ends.enter_context(self._parts.recorder.after_update())
        if triggers.epoch != "over":
            return triggers.wants("stop") or triggers.limit_reached()
        self._parts.place.end_epoch()
        self._parts.optimizers.end_epoch()
        self._state.count_epoch()
        triggers.note_epoch_counted()
        return True

    # Batches

    def batches(self) -> Iterator[Any]:
        if not self.is_in_epoch:
            return self._batches_of_own_epoch()
        if self._batches is None:
            self._batches = self._read_epoch()
        return self._batches

    def _batches_of_own_epoch(self) -> Iterator[Any]:
        """For an override of `train` that does without `epoch`, and so without its events."""
        if self._count_call():
            with contextlib.suppress(WentBack), self._entering_epoch():
                yield from self._read_epoch()
                self._end_epoch()
                self._run_due()

    def _read_epoch(self) -> Generator[Any, None, None]:
        self._put_back()
        triggers, accumulator, fetcher = (
            self._triggers,
            self._parts.accumulator,
            self._parts.fetcher,
        )
        triggers.begin_epoch()
        self._run_due()  # what is left over, or pre-epoch has asked for
        if triggers.epoch == "open" and triggers.is_stopping():
            return
        source = self._source
        self._parts.place.settle(is_at_end=triggers.epoch == "over")
        source.open(self._state.epoch)
        if triggers.epoch == "open":
            self._parts.length.follow_data()
        self._stretch_schedules()
        self.dispatcher.is_reading = True
        try:
            while triggers.epoch == "open" and not triggers.is_stopping():
                self._refuse_stray_gradients()
                while (batch := fetcher.fetch(source)) is not END:
                    accumulator.note_batch()
                    self.batch_is_out = True
                    yield batch
                    self.batch_is_out = False
                    self._leave_if_loaded()
                    if accumulator.is_between_windows:
                        break
                else:
                    self._trainer.optimizer_step()
                    self._leave_if_loaded()
                self._after_window(source, found_nothing=batch is END)
        finally:
            self.dispatcher.is_reading = False

    def _stretch_schedules(self) -> None:
        """A callback may have changed the limits, or the data."""
        self._parts.optimizers.stretch_schedules(self._parts.length.total_steps())

    def _refuse_stray_gradients(self) -> None:
        if not self._parts.accumulator.is_between_windows:
            raise TrainingError(
                "A callback called backward() or step() between updates and left the window open, "
                "so its gradients would go into the next update. Call optimizer_step() after it."
            )
        if self._parts.optimizers.have_new_gradients():
            raise TrainingError(STRAY_GRADIENTS)

    def _after_window(self, source: DataSource, found_nothing: bool) -> None:
        triggers, totals = self._triggers, self._parts.accumulator.totals
        self._parts.fetcher.forget()
        if totals.may_ask:
            self.dispatcher.collect_requests()
        eventful = triggers.is_eventful()
        look_ahead = eventful or (found_nothing and not totals.batches)
        if source.at_end(look_ahead) or triggers.wants("end_epoch"):
            self._note_end_of_data()
        elif not eventful:
            return
        self._run_due(collected=True)
        if not triggers.is_stopping():
            self._stretch_schedules()

    def _note_end_of_data(self) -> None:
        is_allowed = self._parts.inbox.take_idle_permit()
        is_idle = self._state.global_step == self._state.epoch_start_step
        if is_idle and not self._parts.ranks.any("an idle epoch", is_allowed):
            had_examples = self._parts.ranks.any("an idle epoch", self._source.samples_done > 0)
            self._source.rewind()  # for the next attempt
            cause = (
                "every update was skipped, was not finite or had no weight. Check the data for "
                "NaN, the callbacks that raise Skip, the labels, and that step() calls "
                "self.backward(loss)"
                if had_examples
                else "train_data gave no example. An iterator runs dry; pass a list or a dataset"
            )
            raise TrainingError(f"Epoch {self._state.epoch + 1} made no update: {cause}.")
        self._triggers.note_end_of_data()

    def _run_due(self, collected: bool = False) -> None:
        self._leave_if_loaded()
        self.dispatcher.run_due(collected)
        self._leave_if_loaded()

    def _leave_if_loaded(self) -> None:
        if self._must_start:
            raise WentBack
