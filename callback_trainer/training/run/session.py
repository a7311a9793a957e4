"""One call of `train()`: taking the run folder, resuming, and recording how it ended."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...checkpoint.folders import set_aside
from ...config.errors import ConfigError
from ...config.run_files import CONFIG, LOG, METRICS
from ...core.errors import UserError
from ...errors import TrainingError
from ...run.failures import Failure, FailureRelay, describe
from ...run.lock import locked
from ...run.signals import Signals
from .. import resuming
from ..assembly import refuse_late_changes
from ..capture import check_storable, switches
from ..flow import Flow, Interrupted
from ..optimizers import Schedule, parameters_of
from ..updates import clear_gradients
from .metrics_file import MetricsFile
from .result_file import ResultFile

if TYPE_CHECKING:
    from ..trainer import Trainer


class Session:
    def __init__(self, trainer: Trainer, cleanup: contextlib.ExitStack) -> None:
        self._trainer, self._engine, self._cleanup = trainer, trainer._engine, cleanup
        self._run, self._ranks = self._engine.run_folder, self._engine.ranks
        self._signals, self._relay = Signals(), FailureRelay(self._run)
        self._result = ResultFile(self._run, trainer.state) if self._ranks.is_main else None
        self._metrics: MetricsFile | None = None
        self._held_record: dict[str, Any] | None = None
        self._source: Path | None = None
        self._progress = cleanup.enter_context(contextlib.ExitStack())
        self.hold_records = False
        self.flow = Flow(trainer, self._signals)

    @classmethod
    @contextlib.contextmanager
    def open(cls, trainer: Trainer) -> Iterator[None]:
        engine = trainer._engine
        if engine.running is not None:
            raise TrainingError("train() is already running. To go on longer, raise the limits.")
        if "train" not in engine.feeds:
            raise ConfigError("There is no train_data. Pass some, or return it from create_data().")
        engine.config = trainer.config
        trainer.config.output_dir = engine.run_folder.absolute()
        with contextlib.ExitStack() as cleanup:
            session = cls(trainer, cleanup)
            session._take_folder()
            engine.running = session
            cleanup.callback(session._let_go)
            with session._recording_the_end():
                yield

    def _take_folder(self) -> None:
        """Whatever refuses the run does so here, before anything of an earlier run changes."""
        self._ranks.on_main("the lock", lambda: self._cleanup.enter_context(locked(self._run)))
        if not all(self._ranks.exchange("the run folder", self._run.is_dir())[0]):
            raise ConfigError(
                f"Not every process sees {self._run}. Put it on a shared file system."
            )
        self._cleanup.enter_context(self._engine.console.logging_to(self._run / LOG))
        self._source = self._ranks.on_main("resume", self._choose_source)
        self._cleanup.enter_context(self._signals.caught())
        if self._ranks.size > 1:
            self._cleanup.enter_context(self._relay.watched(self._record_failure))

    def _choose_source(self) -> Path | None:
        assert self._result is not None
        self._relay.clear()
        if self._engine.has_progress:  # it has trained or loaded, and goes on from memory
            return None
        resume, redirected = self._trainer.config.resume, self._result.redirected_checkpoint
        return resuming.choose_checkpoint(self._run, resume, redirected, self._warn)

    def _warn(self, message: str) -> None:
        self._trainer.report(message, "WARNING")

    def begin(self) -> Flow:
        """After pre-train, so that a checkpoint overrides whatever those callbacks set up."""
        trainer, engine = self._trainer, self._engine
        refuse_late_changes(trainer)
        if not trainer.unwrapped_model.training:
            trainer.model.train()
        if isinstance(trainer.scheduler, Schedule):  # the limits may have been raised
            trainer.scheduler.stretch_to(trainer.total_steps)
        engine.built_with.setdefault("switches", switches(trainer))
        self._ranks.on_each("storable state", lambda: check_storable(trainer))
        if self._source is not None:
            engine.verified, loads = self._source, engine.ran["load"]
            trainer.load(self._source)
            if engine.ran["load"] == loads:
                raise TrainingError(
                    "Skipping load would overwrite this run. Choose another output_dir."
                )
        self._ranks.on_main("the run's files", self._open_files)
        clear_gradients(trainer.optimizer, parameters_of(trainer.optimizer))
        engine.window.reset()
        self.flow.begin()
        if not self.flow.limit_reached():
            self._announce()
            self._progress.enter_context(
                engine.console.progress_from(trainer.global_step, trainer.total_steps)
            )
        return self.flow

    def _open_files(self) -> None:
        assert self._result is not None
        trainer, metrics = self._trainer, self._run / METRICS
        resuming.set_aside_later_saves(self._run, trainer.global_step, self._warn)
        if not self._engine.has_progress and metrics.exists() and metrics.stat().st_size:
            moved = set_aside(self._run, metrics)
            self._warn(
                f"There is no checkpoint to go on from. The earlier metrics are now {moved}."
            )
        last = next(reversed(trainer.state.log_history), None)
        self._metrics = MetricsFile(metrics, trainer.global_step, last)
        self._cleanup.callback(self._metrics.close)
        trainer.dump_config(self._run / CONFIG)
        self._result.start(trainer.total_steps, trainer.config.metric_for_best, self._source)

    def _announce(self) -> None:
        trainer = self._trainer
        count = sum(p.numel() for p in trainer.model.parameters() if p.requires_grad)
        where = (
            f"{trainer.world_size} x {trainer.device.type}"
            if trainer.world_size > 1
            else trainer.device
        )
        self._engine.console.say(
            f"Training {count:,} parameters on {where}, in {self._run}", routine=True
        )

    def write_record(self, record: dict[str, Any]) -> None:
        if self._held_record is not None and self._held_record["step"] != record["step"]:
            self.release_records()
        self._held_record = record
        if not self.hold_records:
            self.release_records()

    def release_records(self) -> None:
        record, self._held_record, self.hold_records = self._held_record, None, False
        if record is not None and self._metrics is not None and self._result is not None:
            self._metrics.write(record)
            self._result.metrics = self._result.metrics | record

    def note_evaluated(self) -> None:
        self.release_records()
        if self._result is not None:
            self._result.update()

    def note_saved(self, path: Path, kind: str) -> None:
        if self._metrics is not None and self._result is not None:
            self._metrics.sync()
            self._result.note_saved(path, kind)

    @contextlib.contextmanager
    def _recording_the_end(self) -> Iterator[None]:
        try:
            try:
                yield
                late = max(self._ranks.exchange("the end of the run", self._signals.received)[0])
            finally:
                self._progress.close()
        except (Interrupted, KeyboardInterrupt) as interruption:
            self._record_interruption(saved=isinstance(interruption, Interrupted))
            raise
        except BaseException as error:
            own = describe(error, self._ranks.rank)
            first = (self._relay.first(own) if self._ranks.size > 1 else None) or own
            with contextlib.suppress(UserError):
                self.release_records()
            self._record_failure(first)
            if first["message"] != own["message"]:
                raise TrainingError(
                    f"Rank {first['rank']} failed: {first['type']}: {first['message']}"
                ) from None
            raise
        self._record_success()
        if late:  # the run was at its end, but the sender still wants the process gone
            raise Interrupted(128 + int(late))

    def _record_success(self) -> None:
        step, finished = self._trainer.global_step, self.flow.limit_reached()
        if finished and step == self.flow.first_step:
            self._trainer.report(
                f"This run has already finished, at step {step}. "
                "To go on, raise epochs or max_steps."
            )
        else:
            self._engine.console.say(
                f"{'Finished' if finished else 'Stopped'} at step {step}.", routine=True
            )
        if self._result is not None:
            self._result.finish("finished" if finished else "stopped")

    def _record_interruption(self, saved: bool) -> None:
        cause = signal.Signals(self.flow.signal).name if saved else "Ctrl-C, without a save"
        self._trainer.report(
            f"Interrupted at step {self._trainer.global_step} by {cause}. To resume, run the same "
            f"program or recipe with output_dir={self._run}"
        )
        if self._result is not None:
            self._result.finish("interrupted")

    def _record_failure(self, failure: Failure) -> None:
        if self._result is not None:
            self._engine.console.write(
                f"Rank {failure['rank']} failed:\n{failure['traceback']}", "ERROR"
            )
            self._result.finish("failed", failure)

    def _let_go(self) -> None:
        self._engine.running = None
        self._engine.window.has_last_batch = False
        self._engine.saver.abandon()
        for feed in self._engine.feeds.values():
            feed.close()
