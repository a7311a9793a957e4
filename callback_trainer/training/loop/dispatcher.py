"""Calling the stages that the triggers have due, with all ranks in step."""

from collections.abc import Callable

from ..evaluator import CutShort, checked_result
from ..inbox import News
from ..stages import Stages
from ..triggers import SAVES


class Interrupted(SystemExit):
    """A signal ended the run, after a save."""


class Dispatcher:
    """Runs what is due between two updates, and saves when a signal has come."""

    def __init__(self, trainer: Stages, on_evaluated: Callable[[], None]) -> None:
        self._trainer, self._parts, self._on_evaluated = trainer, trainer._loop_parts, on_evaluated
        self._triggers = self._parts.triggers
        self.is_reading = False
        """The epoch's data is open."""
        self.latest_action: str | None = None
        """The one that is under way, or that has failed."""
        self._was_restarted = False

    def restart(self) -> None:
        """A checkpoint has been loaded, so what was due before that is due no longer."""
        self._was_restarted = True
        self._parts.logger.restart_clock()

    def run_due(self, collected: bool = False) -> None:
        parts, triggers, self._was_restarted = self._parts, self._triggers, False
        parts.blueprint.refuse_changes(parts.config)
        with parts.logger.clock_stopped(), parts.recorder.after_update():
            if not collected:
                self.collect_requests()
            while not self._was_restarted and (action := triggers.next_action()):
                parts.logger.wait_for_queued_work()
                self._run_one(action)
        if self._was_restarted:
            return
        triggers.note_all_served()
        if parts.inbox.signal and triggers.epoch != "over" and not triggers.limit_reached():
            parts.checkpointer.finish(self._trainer)
            triggers.clear()
            raise Interrupted(128 + parts.inbox.signal)

    def _run_one(self, action: str) -> None:
        parts, triggers = self._parts, self._triggers
        if action == "evaluate" and parts.inbox.signal:
            self._save_for_signal(go_on=triggers.is_at_limit())
        self.latest_action = action
        try:
            with triggers.while_serving(action), parts.recorder.kept_on_error():
                self._perform(action)
                # Before it counts as done, which it then does on all ranks or on none.
                news = parts.inbox.collect(
                    parts.checkpointer.writer.is_writing(), parts.recorder.has_late()
                )
        except CutShort:
            self.collect_requests()
            self._save_for_signal(go_on=False)
        self.latest_action = None
        self._act_on(news)

    def _perform(self, action: str) -> None:
        if action == "log":
            self._log()
        elif action == "evaluate":
            self._evaluate()
        elif action != "export" or self._can_export():
            getattr(self._trainer, action)()

    def _log(self) -> None:
        parts = self._parts
        epoch = parts.state.epoch - (self._triggers.epoch == "counted")
        self._trainer.log(parts.logger.take_record(parts.optimizers.rates(), epoch))

    def _evaluate(self) -> None:
        best = self._parts.evaluator.best
        best.start_again_if_changed()
        result = self._trainer.evaluate()
        if result is None or self._was_restarted:  # it was skipped, or a callback went back
            return
        self._parts.logger.write(checked_result(result))
        if best.count(result):
            self._triggers.request_again("save")
        self._on_evaluated()

    def _can_export(self) -> bool:
        """Weights that are not finite are no error yet: a callback may still go back."""
        parts = self._parts
        if not parts.ranks.any("finite values", not parts.model.is_finite()):
            return True
        parts.notices.warn(f"Step {parts.state.global_step} is not finite, and is not exported.")
        return False

    def collect_requests(self) -> None:
        parts = self._parts
        has_late, has_save = (
            parts.recorder.has_late(),
            parts.checkpointer.writer.pending is not None,
        )
        if parts.ranks.size > 1 or has_late or has_save or parts.inbox.has_news():
            self._act_on(parts.inbox.collect(parts.checkpointer.writer.is_writing(), has_late))

    def _act_on(self, news: News) -> None:
        parts, triggers = self._parts, self._triggers
        triggers.request(news.requests)
        if triggers.wants("end_epoch") and self.is_reading and triggers.serving is None:
            self._end_epoch_if_trained()
        if news.has_late_numbers:
            parts.logger.write_late_numbers()
        if parts.checkpointer.writer.pending is not None and not news.is_writing:
            self._parts.checkpointer.finish(self._trainer)
            self.collect_requests()

    def _end_epoch_if_trained(self) -> None:
        state = self._parts.state
        if state.global_step > state.epoch_start_step:
            self._triggers.note_end_of_data()

    def _save_for_signal(self, go_on: bool) -> None:
        """An evaluation can take longer than the sender waits, so the save comes first."""
        self.save_ahead_of_turn()
        if not go_on:
            raise Interrupted(128 + self._parts.inbox.signal)

    def save_ahead_of_turn(self) -> None:
        """The checkpoint lists what is still due, and is written again once that is done."""
        self._parts.checkpointer.finish(self._trainer)
        if self._parts.checkpointer.writer.durable_step == self._parts.state.global_step:
            return
        self.latest_action = "save"
        with self._triggers.while_serving("save"):
            self._trainer.save()
        self._triggers.request_again("save")
        self._parts.checkpointer.finish(self._trainer)

    def has_failed_to_save(self) -> bool:
        """A save in the background fails later, in the middle of anything else."""
        return self.latest_action in SAVES or self._parts.checkpointer.writer.has_failed
