"""One call of `train()`: taking the run folder, resuming, and recording how it ended."""

import collections
import contextlib
import enum
import signal
from collections.abc import Iterator
from pathlib import Path

from ...config.choices import is_chosen
from ...config.errors import ConfigError
from ...config.run_files import CONFIG, METRICS
from ...distributed.comm import OutOfStep
from ...errors import TrainingError
from ...run.activity import Sampler
from ...run.checkpoints import relative_to_run, set_aside_later_saves
from ...run.folder import RunFolder
from ...run.result_file import Standing
from .. import evaluator
from ..checkpointer import checkpointer
from ..checkpointer.user_state import check_storable, comparable_config
from ..control import Ending
from ..logger import write_record
from ..setup import validation
from ..stages import Stages
from .dispatcher import Interrupted
from .epoch import Loop
from .update import drop_window

_MANY_RETURNS = 5


class Stage(enum.Enum):
    BEFORE = enum.auto()
    RESUMING = enum.auto()
    TRAINING = enum.auto()
    AFTER = enum.auto()


class Session:
    def __init__(self, trainer: Stages) -> None:
        self._trainer, self._parts = trainer, trainer._loop_parts
        parts = self._parts
        self.stage = Stage.BEFORE
        self.folder = RunFolder(parts.run_folder, parts.ranks, parts.console, self._standing)
        self.loop = Loop(trainer, self.folder.update_result)
        self._resume = parts.origin.resume_setting(parts.config.resume)
        self._source: Path | None = None
        self._first_step = 0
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

    @contextlib.contextmanager
    def open(self) -> Iterator[None]:
        """Whatever refuses the run does so here, before anything of an earlier run changes."""
        parts = self._parts
        if parts.data.train is None:
            raise ConfigError("There is no train_data. Pass some, or return it from create_data().")
        with (
            self.folder.taken(self._resume, comparable_config(parts)),
            parts.inbox.listening(self.folder.peer_has_failed),
            self._watching_for_stalls(),
            self._announcing_the_end(),
            self._recording_the_end(),
            self._until_the_end,
        ):
            try:
                yield
                if numbers := parts.recorder.take_late():
                    write_record(parts, numbers)
            finally:
                self._let_go()

    def begin(self) -> Loop:
        """After pre-train, so that a checkpoint overrides whatever those callbacks set up."""
        if self.stage is Stage.TRAINING:
            return self.loop
        trainer, parts = self._trainer, self._parts
        self.stage, self._at_end = Stage.RESUMING, None
        validation.before_training(trainer)
        parts.optimizers.stretch_schedules(parts.blueprint.total_steps, parts.total_steps())
        check_storable(trainer)
        parts.model.prepare_for_training()
        drop_window(parts)
        self._resume_from_checkpoint()
        parts.journal.load_postponed()
        evaluator.settle_direction(parts)
        parts.model.note_run()
        parts.origin.note_training()
        parts.inbox.start_clock(parts.config.snapshot_minutes)
        parts.agenda.begin_run()
        self.stage, self._first_step = Stage.TRAINING, parts.state.global_step
        if not parts.agenda.limit_reached():
            self._announce()
        self._start_from_present_state()
        return self.loop

    def _resume_from_checkpoint(self) -> None:
        parts = self._parts
        resume, self._resume = self._resume, None
        if resume is None:
            return
        self._source = self.folder.choose_checkpoint(
            resume, comparable_config(parts), parts.notices.warn
        )
        if self._source is not None:
            parts.origin.note_verified(self._source)
            self._trainer.load(self._source)
            if isinstance(resume, Path):
                parts.origin.note_start(relative_to_run(resume, parts.run_folder))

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
        parts.ranks.on_main("the run's files", self._open_files)
        self._progress_bar.close()
        if not parts.agenda.limit_reached():
            bar = parts.console.progress_from(parts.state.global_step, parts.total_steps())
            self._progress_bar.enter_context(bar)
        self.loop.start()

    def _open_files(self) -> None:
        parts, run = self._parts, self._parts.run_folder
        set_aside_later_saves(run, parts.state.global_step, parts.notices.warn)
        parts.journal.attach(run / METRICS)
        self._trainer.dump_config(run / CONFIG)
        self.folder.start_result(parts.total_steps(), parts.config.metric_for_best, self._source)

    def _announce(self) -> None:
        parts, size = self._parts, self._parts.ranks.size
        count = sum(p.numel() for p in parts.model.module.parameters() if p.requires_grad)
        where = f"{size} x {parts.device.type}" if size > 1 else parts.device
        parts.console.say(
            f"Training {count:,} parameters on {where}, in {parts.run_folder}", routine=True
        )

    def end(self) -> None:
        """Training is over. What the trainer does from here on is no part of the run's course."""
        if self.stage is not Stage.TRAINING:
            return
        trainer, parts = self._trainer, self._parts
        self.loop.finish()
        checkpointer.finish(trainer)
        is_paused = parts.agenda.wants("pause") and not parts.agenda.limit_reached()
        has_trained = parts.agenda.has_trained
        validation.after_training(trainer, moved=parts.state.global_step > self._first_step)
        if parts.ranks.any("finite values", not parts.model.is_finite()):
            self._status = "diverged"
        else:
            self._status = "finished" if parts.agenda.limit_reached() else "stopped"
        self._stop_training()
        parts.agenda.forget_served_run()
        parts.optimizers.set_training(False)
        if parts.config.load_best_at_end and not is_paused:
            self._end_with_the_best(export=has_trained or not self.folder.has_export())
        self._at_end = self._standing()

    def _stop_training(self) -> None:
        self.stage = Stage.AFTER
        self._progress_bar.close()
        self._parts.agenda.end_run()
        self._parts.model.note_run()

    def _end_with_the_best(self, export: bool) -> None:
        trainer, state, config = self._trainer, self._parts.state, self._parts.config
        if state.best_checkpoint is None:
            trainer.report("There is no best checkpoint, so the last weights stay.", "WARNING")
            return
        trainer.load_weights(state.best_checkpoint)
        self._parts.origin.note_best_weights()
        trainer.report(
            f"Ending with the weights of step {state.best_step}, whose {config.metric_for_best} "
            f"was {state.best_metric:.5g}."
        )
        if export and (config.export_at_end or not is_chosen(config, "export_at_end")):
            trainer.export()

    def end_if_over(self) -> None:
        """For an override of `train` that has left its own loop and goes on to other things."""
        is_idle = not self.loop.is_in_epoch and self._parts.agenda.serving is None
        if self.stage is Stage.TRAINING and is_idle and not self.loop.has_another_epoch():
            self.end()

    def note_return(self) -> None:
        """The body of `train` has returned. What post-train records belongs to the last update."""
        self._until_the_end.enter_context(self._parts.recorder.after_update())

    def rescue(self, error: BaseException) -> None:
        """After an error between updates, save the last of them."""
        if self.stage is not Stage.TRAINING or isinstance(error, Interrupted | KeyboardInterrupt):
            return
        loop = self.loop
        is_between = self._parts.accumulator.is_between_windows and not loop.batch_is_out
        # Ranks that are within an update may wait in a collective, and never come to a meeting.
        if not (is_between or isinstance(error, OutOfStep)):
            return
        try:
            if self.folder.agree_to_save(
                error, is_between and not loop.server.has_failed_to_save()
            ):
                loop.server.save_ahead_of_turn()
        except Exception as second:
            self._parts.notices.warn(f"The last update could not be saved: {second}")

    def _let_go(self) -> None:
        """Whatever has happened, the parts are left as they were after the last update."""
        parts = self._parts
        self._stop_training()
        drop_window(parts)
        parts.accumulator.forget_batches()
        parts.fetcher.forget()
        parts.data.close()
        try:
            checkpointer.finish(self._trainer)  # after an error, it may be the last
        except Exception as error:
            parts.notices.warn(f"A save in the background failed too: {error}")
        parts.saver.free_memory()

    def _watching_for_stalls(self) -> contextlib.AbstractContextManager[None]:
        parts, stages = self._parts, self._trainer._callback_plan.stages

        def counters() -> object:
            return parts.state.global_step, parts.state.samples_seen, parts.fetcher.latest

        return self.folder.watched_for_stalls(
            Sampler(counters, [stage.method for stage in stages], has_peers=parts.ranks.size > 1),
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
            is_shared = error is None or isinstance(error, Interrupted)
            self._parts.inbox.announce_end(Ending(self.folder.final_status, error, is_shared))
            del error  # its traceback refers to this frame

    @contextlib.contextmanager
    def _recording_the_end(self) -> Iterator[None]:
        parts = self._parts
        try:
            yield
            (signals,) = parts.ranks.tally("the end of the run", parts.inbox.received)
        except (Interrupted, KeyboardInterrupt) as interruption:
            self._record_interruption(saved=isinstance(interruption, Interrupted))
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
        if self._status == "diverged":
            parts.notices.warn(
                f"The run has diverged: at step {step} its weights are not finite. Lower "
                "learning_rate, set max_grad_norm, or add the Rollback callback, and train again."
            )
        elif self._status == "finished" and step == self._first_step and not self._has_gone_back:
            self._trainer.report(
                f"This run has already finished, at step {step}, so train() made no update and "
                "the model has that run's weights. To go on, raise epochs or max_steps; for a new "
                "run, choose another output_dir.",
                "WARNING",
            )
        else:
            parts.console.say(f"{self._status.capitalize()} at step {step}.", routine=True)
        parts.journal.sync()
        self.folder.finish_result(self._status)

    def _record_interruption(self, saved: bool) -> None:
        parts = self._parts
        cause = signal.Signals(parts.inbox.signal).name if saved else "Ctrl-C, without a save"
        self._trainer.report(
            f"Interrupted at step {parts.state.global_step} by {cause}. To resume, run the same "
            f"program or recipe with output_dir={parts.run_folder}"
        )
        self.folder.finish_result("interrupted")
