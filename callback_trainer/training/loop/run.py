"""One call of `train()`: taking the run folder, resuming, and recording how it ended."""

import collections
import contextlib
import enum
import signal
import time
from collections.abc import Iterator
from pathlib import Path

from ...config.choices import is_chosen
from ...config.errors import ConfigError
from ...config.run_files import CONFIG, METRICS
from ...distributed.comm import OutOfStep
from ...errors import Diverged, TrainingError
from ...metrics.media_files import set_aside_later_media
from ...run.activity import ActivityMonitor
from ...run.checkpoints import set_aside_later_saves
from ...run.folder import RunFolder
from ...run.result_file import Standing
from ..checkpointer.settings import settings_that_matter, stored_settings
from ..control import Ending
from ..setup import validation
from ..stages import Stages
from .dispatcher import Interrupted
from .epoch import EpochLoop
from .update import drop_window

_MANY_RETURNS = 5


class RunPhase(enum.Enum):
    """How far a call of `train()` has come."""

    BEFORE = enum.auto()
    RESUMING = enum.auto()
    TRAINING = enum.auto()
    AFTER = enum.auto()


class Run:
    """One call of `train()`."""

    def __init__(self, trainer: Stages) -> None:
        self._trainer, self._parts = trainer, trainer._loop_parts
        parts = self._parts
        self.phase = RunPhase.BEFORE
        self.folder = RunFolder(parts.run_folder, parts.ranks, parts.console, self._standing)
        self.loop = EpochLoop(trainer, self.folder.update_result)
        self._resume = parts.checkpointer.resume_setting()
        self._source: Path | None = None
        self._first_step, self._began = 0, time.monotonic()
        self._has_gone_back = False
        self._returns: collections.Counter[Path] = collections.Counter()
        self._status = "stopped"
        self._at_end: Standing | None = None
        """Kept, since post-train may load an earlier checkpoint."""
        self._progress_bar, self._until_the_end = contextlib.ExitStack(), contextlib.ExitStack()

    def _standing(self) -> Standing:
        state = self._parts.state
        return self._at_end or Standing(
            state.global_step,
            state.epoch,
            state.history.latest,
            state.best_metric,
            state.best_checkpoint,
        )

    def _update_seconds(self) -> float:
        """How long an update has taken so far, on average."""
        updates = self._parts.state.global_step - self._first_step
        return (time.monotonic() - self._began) / max(1, updates)

    @contextlib.contextmanager
    def open(self) -> Iterator[None]:
        """Whatever refuses the run does so here, before anything of an earlier run changes."""
        parts = self._parts
        if parts.data.train is None:
            raise ConfigError("There is no train_data. Pass some, or return it from create_data().")
        with (
            self.folder.taken(self._resume, stored_settings(parts.config), self._update_seconds),
            parts.inbox.listening(self.folder.peer_has_failed),
            self._watching_for_stalls(),
            self._announcing_the_end(),
            self._recording_the_end(),
            self._until_the_end,
        ):
            try:
                yield
                parts.logger.write_late_numbers()
            finally:
                self._let_go()

    def begin(self) -> EpochLoop:
        """After pre-train, so that a checkpoint overrides whatever those callbacks set up."""
        if self.phase in (RunPhase.TRAINING, RunPhase.RESUMING):
            return self.loop
        parts = self._parts
        self.phase, self._at_end, parts.triggers.is_starting = RunPhase.RESUMING, None, False
        self._prepare()
        self._resume_from_checkpoint()
        is_over = parts.triggers.is_at_limit() or parts.inbox.is_asked_to_stop()
        parts.identity.check_loaded(parts.state, is_over)
        parts.identity.refuse_foreign_folder(parts.run_folder)
        parts.logger.journal.begin_run()
        parts.evaluator.best.prepare()
        parts.model.keep_modes()
        parts.checkpointer.begin_training()
        parts.inbox.start_clock(parts.config.snapshot_minutes)
        parts.triggers.begin_run()
        self.phase, self._first_step = RunPhase.TRAINING, parts.state.global_step
        self._began = time.monotonic()
        if not parts.triggers.limit_reached():
            self._announce()
        self._start_from_present_state()
        return self.loop

    def _prepare(self) -> None:
        trainer, parts = self._trainer, self._parts
        validation.before_training(trainer)
        parts.optimizers.stretch_schedules(parts.length.total_steps())
        parts.identity.begin_training(
            settings_that_matter(trainer, parts.config, parts.optimizers, parts.ranks.data_size)
        )
        parts.checkpointer.check_storable(trainer)
        parts.model.prepare_for_training()
        drop_window(parts)

    def _resume_from_checkpoint(self) -> None:
        parts = self._parts
        resume, self._resume = self._resume, None
        if resume is None:
            return
        settings = stored_settings(parts.config)
        self._source = self.folder.choose_checkpoint(resume, settings, parts.notices.warn)
        if self._source is not None:
            parts.checkpointer.resume_from(self._trainer, self._source, resume)

    def check_loaded_scores(self) -> None:
        """Before post-load, in which a callback may stop a run whose scores no longer improve."""
        if "eval_data" in self._parts.config.allow_changes:
            self._parts.evaluator.best.start_again_if_changed()

    def go_back_to(self, loaded: Path) -> None:
        self._returns[loaded] += 1
        if self._returns[loaded] == _MANY_RETURNS:
            self._parts.notices.warn(
                f"The run has gone back to {loaded} {_MANY_RETURNS} times. load() takes the "
                "counters back too, so it may never end. For the weights alone, use load_weights()."
            )
        self._start_from_present_state(loaded)

    def _start_from_present_state(self, loaded: Path | None = None) -> None:
        """The files, the progress bar and the loop follow the parts, wherever those are."""
        parts = self._parts
        self._source = loaded or self._source
        self._has_gone_back = loaded is not None
        self._first_step = min(self._first_step, parts.state.global_step)
        parts.optimizers.set_training(True)
        parts.optimizers.is_half_applied = False
        parts.ranks.on_main("the run's files", self._open_files)
        self._progress_bar.close()
        if not parts.triggers.limit_reached():
            bar = parts.console.progress_from(parts.state.global_step, parts.length.total_steps())
            self._progress_bar.enter_context(bar)
        self.loop.start()

    def _open_files(self) -> None:
        parts, run = self._parts, self._parts.run_folder
        set_aside_later_saves(run, parts.state.global_step, parts.notices.warn)
        set_aside_later_media(run, parts.state.global_step, parts.notices.say)
        parts.logger.journal.attach(run / METRICS)
        self._trainer.dump_config(run / CONFIG)
        self.folder.start_result(
            parts.length.total_steps(), parts.config.metric_for_best, self._source
        )

    def _announce(self) -> None:
        parts, size = self._parts, self._parts.ranks.size
        count = sum(p.numel() for p in parts.model.module.parameters() if p.requires_grad)
        where = f"{size} x {parts.device.type}" if size > 1 else parts.device
        parts.console.say(
            f"Training {count:,} parameters on {where}, in {parts.run_folder}", routine=True
        )

    def end(self) -> None:
        """Training is over. What the trainer does from here on is no part of the run's course."""
        if self.phase is not RunPhase.TRAINING:
            return
        trainer, parts = self._trainer, self._parts
        self.loop.finish()
        self._keep_steps_by_hand()
        parts.checkpointer.finish(trainer)
        parts.blueprint.refuse_changes(parts.config)
        parts.unused_gradients.check(parts.optimizers.parameters)
        is_paused = parts.triggers.wants("pause") and not parts.triggers.limit_reached()
        has_trained = parts.triggers.has_trained
        is_finite = not parts.ranks.any("finite values", not parts.model.is_finite())
        self._status = "finished" if parts.triggers.limit_reached() else "stopped"
        self._stop_training()
        parts.triggers.clear()
        parts.optimizers.set_training(False)
        if not is_paused:
            self._deliver_weights(has_trained, is_finite)
        self._at_end = self._standing()

    def _keep_steps_by_hand(self) -> None:
        """An override of `train` may have made its updates without `iter_batches()`."""
        parts, step = self._parts, self._parts.state.global_step
        is_unsaved = step > max(self._first_step, parts.checkpointer.writer.durable_step)
        if is_unsaved and not parts.triggers.has_trained:
            parts.triggers.note_steps_by_hand()
            self.loop.dispatcher.run_due()

    def _stop_training(self) -> None:
        if self.phase is RunPhase.TRAINING:
            self._parts.logger.journal.end_run()
        self.phase = RunPhase.AFTER
        self._progress_bar.close()
        self._parts.triggers.end_run()
        self._parts.model.keep_modes()

    def _deliver_weights(self, has_trained: bool, is_finite: bool) -> None:
        """End with the best weights if that is asked for, and make a last export that is owed."""
        config, checkpointer = self._parts.config, self._parts.checkpointer
        if config.load_best_at_end:
            checkpointer.load_best_weights(self._trainer)
            exports = config.export_at_end or not is_chosen(config, "export_at_end")
            if exports and (has_trained or not checkpointer.has_export()):
                self._trainer.export()
        elif not is_finite:
            raise Diverged(
                f"The run has diverged: at step {self._parts.state.global_step} its weights are "
                "not finite. Lower learning_rate, set max_grad_norm, or add the Rollback callback, "
                "and train again."
            )
        elif config.export_at_end and not has_trained and not checkpointer.has_export():
            self._trainer.export()

    def end_if_over(self) -> None:
        """For an override of `train` that has left its own loop and goes on to other things."""
        is_idle = not self.loop.is_in_epoch and self._parts.triggers.serving is None
        if self.phase is RunPhase.TRAINING and is_idle and not self.loop.has_another_epoch():
            self.end()

    def note_return(self) -> None:
        """The body of `train` has returned. What post-train records belongs to the last update."""
        self._until_the_end.enter_context(self._parts.recorder.after_update())

    def rescue(self, error: BaseException) -> None:
        """After an error, save the last complete update, if all processes still can."""
        if self.phase is not RunPhase.TRAINING or isinstance(
            error, Interrupted | KeyboardInterrupt
        ):
            return
        parts, dispatcher = self._parts, self.loop.dispatcher
        is_between = parts.accumulator.is_between_windows and not self.loop.batch_is_out
        # Within a step, the other shards wait in a collective that this one will never join.
        can_agree = is_between or not parts.strategy.is_sharded
        if not (can_agree or isinstance(error, OutOfStep)):
            return
        is_whole = can_agree and not parts.optimizers.is_half_applied
        can_save = is_whole and not dispatcher.has_failed_to_save()
        try:
            if self.folder.agree_to_save(error, parts.state.global_step if can_save else None):
                self._drop_unfinished_work()
                dispatcher.save_ahead_of_turn()
        except Exception as second:
            parts.notices.warn(f"The last update could not be saved: {second}")

    def _drop_unfinished_work(self) -> None:
        drop_window(self._parts)
        self._parts.accumulator.forget_batches()
        self._parts.fetcher.forget()

    def _let_go(self) -> None:
        """Whatever has happened, the parts are left as they were after the last update."""
        parts = self._parts
        self._stop_training()
        self._drop_unfinished_work()
        parts.data.close()
        try:
            parts.checkpointer.finish(self._trainer)  # after an error, it may be the last
        except Exception as error:
            parts.notices.warn(f"A save in the background failed too: {error}")
        parts.checkpointer.writer.free_memory()

    def _watching_for_stalls(self) -> contextlib.AbstractContextManager[None]:
        parts, stages = self._parts, self._trainer._callback_plan.stages

        def counters() -> object:
            return parts.state.global_step, parts.state.samples_seen, parts.fetcher.latest

        return self.folder.watched_for_stalls(
            ActivityMonitor(
                counters, [stage.method for stage in stages], has_peers=parts.ranks.size > 1
            ),
            parts.config.stall_minutes,
            parts.config.timeout_minutes,
        )

    @contextlib.contextmanager
    def _announcing_the_end(self) -> Iterator[None]:
        error = None
        try:
            yield
        except BaseException as raised:
            error = raised
            raise
        finally:
            is_shared = error is None or isinstance(error, Interrupted | Diverged)
            self._announce_end(Ending(self.folder.final_status, error, is_shared))
            del error  # its traceback refers to this frame

    def _announce_end(self, ending: Ending) -> None:
        try:
            self._parts.inbox.announce_end(ending)
        except Exception as error:  # as when the last copy of the run does not arrive
            if ending.error is None:
                self.folder.finish_result("failed", error)
            raise

    @contextlib.contextmanager
    def _recording_the_end(self) -> Iterator[None]:
        parts = self._parts
        try:
            yield
            (signals,) = parts.ranks.tally("the end of the run", parts.inbox.received)
        except (Interrupted, KeyboardInterrupt) as interruption:
            self._record_interruption(saved=isinstance(interruption, Interrupted))
            raise
        except Diverged as error:  # which all ranks find together
            self.folder.finish_result("diverged", error)
            raise
        except BaseException as error:
            if isinstance(error, SystemExit) and not error.code:
                self._record_success()
                raise
            if peer := self.folder.record_failure(error):
                raise TrainingError(
                    f"Rank {peer['rank']} failed: {peer['type']}: {peer['message']}"
                ) from None
            raise
        self._record_success()
        if signals.max:  # the run was at its end, but the sender still wants the process gone
            raise Interrupted(128 + int(signals.max))

    def _record_success(self) -> None:
        parts, step = self._parts, self._standing().global_step
        if self._status == "finished" and step == self._first_step and not self._has_gone_back:
            self._trainer.report(
                f"This run has already finished, at step {step}, so train() made no update and "
                "the model has that run's weights. To go on, raise epochs or max_steps; for a new "
                "run, choose another output_dir.",
                "WARNING",
            )
        else:
            parts.console.say(f"{self._status.capitalize()} at step {step}.", routine=True)
        parts.logger.journal.sync()
        self.folder.finish_result(self._status)

    def _record_interruption(self, saved: bool) -> None:
        parts = self._parts
        cause = signal.Signals(parts.inbox.signal).name if saved else "Ctrl-C, without a save"
        self._trainer.report(
            f"Interrupted at step {parts.state.global_step} by {cause}. To resume, run the same "
            f"program or recipe with output_dir={parts.run_folder}"
        )
        self.folder.finish_result("interrupted")
