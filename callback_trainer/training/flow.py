"""What happens between updates: deciding, on all ranks alike, what is due, and serving it."""

from __future__ import annotations

import contextlib
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

from ..core.markers import SkipBody
from ..data.feed import END, Feed
from ..errors import TrainingError
from . import evaluation
from .log_records import LogRecords
from .reentry import hold_state
from .state import FLAGS

if TYPE_CHECKING:
    from ..run.signals import Signals
    from .trainer import Trainer

INTERVALS = {
    "log": "log_every",
    "evaluate": "eval_every",
    "export": "export_every",
    "save": "save_every",
    "snapshot": "snapshot_every",
}
"""In the order in which they are served."""
_SAVES = {"save", "snapshot"}


class Interrupted(SystemExit):
    """A signal ended the run, after a save."""


class Flow:
    def __init__(self, trainer: Trainer, signals: Signals) -> None:
        self._trainer, self._engine, self._signals = trainer, trainer._engine, signals
        self._config, self._state = trainer.config, trainer.state
        self._can_evaluate = evaluation.is_possible(trainer)
        self._wanted: set[str] = set()
        self._served: set[str] = set()
        self._batches: Generator[Any, None, None] | None = None
        self._restore_held: Any = None
        self.epoch_is_over = self._has_trained = False
        self._records = LogRecords(self._engine)
        self.reads_data = False
        self.signal = 0
        self.first_step = 0

    @property
    def _feed(self) -> Feed:
        return self._engine.feeds["train"]

    def begin(self) -> None:
        self.first_step = self._state.global_step
        self._records.restart()

    def limit_reached(self, epochs_ending: int = 0) -> bool:
        steps, epochs = self._config.max_steps, self._config.epoch_limit
        return (steps is not None and self._state.global_step >= steps) or (
            epochs is not None and self._state.epoch + epochs_ending >= epochs
        )

    def has_another_epoch(self) -> bool:
        if not self._has_trained and not self.limit_reached():
            self._serve()  # what pre-train and post-load callbacks have asked for
        return not (self.limit_reached() or self._wanted & {"stop", "pause"})

    @contextlib.contextmanager
    def around_epoch(self) -> Iterator[None]:
        # An epoch that is entered again fires pre-epoch again, which must not count twice.
        self._restore_held = hold_state(self._trainer) if self._engine.in_epoch else None
        self._engine.groups_before_epoch = len(self._trainer.optimizer.param_groups)
        ran = self._engine.ran["epoch"]
        yield
        if self._engine.ran["epoch"] == ran:
            raise TrainingError("A skipped epoch makes no update. Set control.should_stop instead.")
        self._serve()
        self.epoch_is_over = False
        self._wanted.discard("end_epoch")

    @contextlib.contextmanager
    def around_epoch_body(self) -> Iterator[None]:
        self._batches = None
        try:
            yield
        finally:
            batches, self.reads_data = self._batches, False
            if batches is not None:
                batches.close()
        if batches is None:
            raise TrainingError(
                "epoch() must take its batches from `for batch in self.iter_batches()`."
            )
        if not self.epoch_is_over and not self._stopping():  # an override broke out of its loop
            self._trainer.optimizer_step()
            self.epoch_is_over = self._has_trained = True
            self._refuse_idle_epoch()
            self._serve()
        if self.epoch_is_over:
            self._end_epoch()
        elif "stop" not in self._wanted and not self.limit_reached():
            raise SkipBody  # paused: post-epoch fires when the resumed run ends this epoch

    def batches(self) -> Iterator[Any]:
        self._batches = self._read_epoch()
        return self._batches

    def _read_epoch(self) -> Generator[Any, None, None]:
        engine, feed, window = self._engine, self._feed, self._engine.window
        if self._restore_held is not None:
            self._restore_held()
            self._restore_held = None
        engine.in_epoch = True
        self._serve()  # what pre-epoch callbacks have asked for
        if self._stopping():
            return
        feed.open(self._state.epoch)
        self.reads_data = True
        while True:
            closed, step = engine.windows_closed, self._state.global_step
            while engine.windows_closed == closed:
                batch = engine.next_batch(feed)
                if batch is END:
                    self._trainer.optimizer_step()
                else:
                    window.batches += 1
                    window.has_last_batch = feed.known_empty
                    yield batch
                    window.has_last_batch = False
            if self._after_window(updated=self._state.global_step > step):
                return

    def _after_window(self, updated: bool) -> bool:
        """True if no more batches are to be read."""
        self._has_trained = True
        if updated:
            self._engine.console.advance()
            self._served.clear()
            self._wanted.update(self.due_by_count())
        if self._engine.some_rank_may_ask:
            self._collect_requests()
        eventful = bool(self._wanted) or self.limit_reached()
        self.epoch_is_over = self._feed.at_end(look_ahead=eventful) or "end_epoch" in self._wanted
        self._refuse_idle_epoch()
        if eventful or self.epoch_is_over:
            self._serve(collected=True)
        return self.epoch_is_over or self._stopping()

    def due_by_count(self) -> list[str]:
        config, step = self._config, self._state.global_step
        due = ["log"] if step == 1 and config.log_first_step else []
        for action, key in INTERVALS.items():
            every = getattr(config, key)
            if every and every != "epoch" and step % every == 0 and self._is_allowed(action):
                due.append(action)
        return due

    def _is_allowed(self, action: str) -> bool:
        delayed = self._state.global_step < self._config.eval_delay
        return action != "evaluate" or (self._can_evaluate and not delayed)

    def has_news(self) -> bool:
        """Whether `_collect_requests` would find anything on this rank."""
        asked = self._trainer.control.requests or self._signals.received
        return bool(asked) or self._engine.saver.pending is not None

    def _collect_requests(self) -> None:
        """One collective carries every rank's flags, signal and unfinished save."""
        engine, requests = self._engine, self._trainer.control.requests
        signal, writing = self._signals.received, engine.saver.is_writing()
        if engine.ranks.size > 1:
            flags = [request in requests for request in FLAGS.values()]
            *columns, signals, writers = engine.ranks.exchange(
                "between updates", *flags, signal, writing
            )
            requests.update(
                r for r, set_by in zip(FLAGS.values(), columns, strict=True) if any(set_by)
            )
            signal, writing = int(max(signals)), any(writers)
        if requests:
            self._wanted |= requests
            requests.clear()
        if signal:
            self.signal = signal
            self._wanted.add("pause")
        if engine.saver.pending is not None and not writing:
            engine.saver.finish(self._trainer)
            self._collect_requests()

    def _stopping(self) -> bool:
        return self.limit_reached() or bool(self._wanted & {"stop", "pause"})

    def _serve(self, collected: bool = False) -> None:
        with self._records.clock_stopped():
            if not collected:
                self._collect_requests()
            while action := self._next_action():
                self._served.add(action)
                self._perform(action)
                self._collect_requests()
        if not (self.epoch_is_over and self._engine.in_epoch):
            self._wanted -= set(INTERVALS)
            if self.signal and not self.limit_reached():
                self._engine.saver.finish(self._trainer)
                raise Interrupted(128 + self.signal)

    def _next_action(self) -> str | None:
        config, wanted, in_epoch = self._config, self._wanted, self._engine.in_epoch
        self.epoch_is_over |= "end_epoch" in wanted and self.reads_data
        is_set = {a: getattr(config, key) for a, key in INTERVALS.items() if self._is_allowed(a)}
        if self.epoch_is_over:
            wanted.update(action for action, every in is_set.items() if every == "epoch")
        last = "stop" in wanted or self.limit_reached(self.epoch_is_over and in_epoch)
        if last and self._has_trained:
            wanted.update(action for action in is_set.keys() - _SAVES if is_set[action])
            wanted.update(["export"] * config.export_at_end + ["save"] * config.save_at_end)
        if "pause" in wanted and self._has_trained:
            wanted.add("save")
        # At the end of an epoch, saves wait for post-epoch, so that they hold what it changes.
        held_back = _SAVES if self.epoch_is_over and in_epoch else set()
        return next((a for a in INTERVALS if a in wanted - self._served - held_back), None)

    def _perform(self, action: str) -> None:
        trainer, engine = self._trainer, self._engine
        if action == "log":
            # Held back while an evaluation may add to it, so that a step is one line.
            engine.session.hold_records = "evaluate" in self._wanted
            has_just_ended = self.epoch_is_over and not engine.in_epoch
            trainer.log(self._records.take(self._state.epoch - has_just_ended))
            return
        ran = engine.ran[action]
        result = getattr(trainer, action)()
        has_run = engine.ran[action] > ran
        if action == "evaluate":
            if not has_run:  # a Skip may bring a result
                results = engine.ranks.gather("a skipped evaluation", result)
                result = next((given for given in results if given is not None), None)
            if (has_run or result is not None) and evaluation.note_result(trainer, result):
                self._wanted.add("save")
                self._served.discard("save")
            engine.session.note_evaluated()
        elif action == "save" and has_run:
            self._served.add("snapshot")

    def _end_epoch(self) -> None:
        self._feed.end_epoch()
        self._engine.in_epoch = False
        self._state.epoch += 1
        self._state.epoch_start_step = self._state.global_step

    def _refuse_idle_epoch(self) -> None:
        if self.epoch_is_over and self._state.global_step == self._state.epoch_start_step:
            cause = (
                "every update was skipped, overflowed in fp16 or had no weight. Check the "
                "callbacks that raise Skip, the labels, and that step() calls self.backward(loss)"
                if self._engine.ranks.any("an idle epoch", self._feed.samples_done > 0)
                else "train_data gave no example. An iterator runs dry; pass a list or a dataset"
            )
            raise TrainingError(f"Epoch {self._state.epoch + 1} made no update: {cause}.")
