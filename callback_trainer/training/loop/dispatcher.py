"""Serving the agenda: calling the stages that are due, with all ranks in step."""

import time
from collections.abc import Callable
from typing import Any

from ...distributed.launch import peak_memory_mb, wait_for_device
from .. import evaluator
from ..checkpointer import checkpointer
from ..control import News
from ..logger import write_record
from ..stages import Stages
from ..triggers import SAVES, Epoch


class Interrupted(SystemExit):
    """A signal ended the run, after a save."""


class Server:
    def __init__(self, trainer: Stages, on_evaluated: Callable[[], None]) -> None:
        self._trainer, self._parts, self._on_evaluated = trainer, trainer._loop_parts, on_evaluated
        self._agenda = self._parts.agenda
        self.is_reading = False
        """The epoch's data is open."""
        self.latest_action: str | None = None
        """The one that is under way, or that has failed."""
        self._was_restarted = False
        self._seconds = self._running_since = 0.0
        self._samples_before = 0

    def restart(self) -> None:
        """What was being served belongs to a state that has been left."""
        self._was_restarted = True
        self._restart_clock()

    def note_reading(self, is_reading: bool) -> None:
        self.is_reading = is_reading

    def serve(self, collected: bool = False) -> None:
        parts, agenda, self._was_restarted = self._parts, self._agenda, False
        # Throughput is that of training alone, without evaluations and saves.
        self._seconds += time.perf_counter() - self._running_since
        with parts.recorder.after_update():
            if not collected:
                self.collect_requests()
            while not self._was_restarted and (action := agenda.next_action()):
                self._count_queued_work()
                self._serve_one(action)
        self._running_since = time.perf_counter()
        if self._was_restarted:
            return
        agenda.note_all_served()
        if parts.inbox.signal and agenda.epoch is not Epoch.OVER and not agenda.limit_reached():
            checkpointer.finish(self._trainer)
            agenda.forget_served_run()
            raise Interrupted(128 + parts.inbox.signal)

    def _serve_one(self, action: str) -> None:
        parts, agenda = self._parts, self._agenda
        if action == "evaluate" and parts.inbox.signal:
            self._save_for_signal(go_on=agenda.is_at_limit())
        self.latest_action = action
        try:
            with agenda.while_serving(action), parts.recorder.kept_on_error():
                self._perform(action)
                # Before it counts as done, which it then does on all ranks or on none.
                news = parts.inbox.collect(parts.saver.is_writing(), parts.recorder.has_late())
        except evaluator.CutShort:
            self.collect_requests()
            self._save_for_signal(go_on=False)
        self.latest_action = None
        self._act_on(news)

    def _perform(self, action: str) -> None:
        trainer = self._trainer
        if action == "log":
            trainer.log(self._take_record())
        elif action == "evaluate":
            result = trainer.evaluate()
            if result is not None and not self._was_restarted:  # it may have been skipped
                write_record(self._parts, evaluator.checked_result(result))
                evaluator.count_result(self._parts, result)
                self._on_evaluated()
        else:
            getattr(trainer, action)()

    def collect_requests(self) -> None:
        parts = self._parts
        has_late, has_save = parts.recorder.has_late(), parts.saver.pending is not None
        if parts.ranks.size > 1 or has_late or has_save or parts.inbox.has_news():
            self._act_on(parts.inbox.collect(parts.saver.is_writing(), has_late))

    def _act_on(self, news: News) -> None:
        parts, agenda = self._parts, self._agenda
        agenda.request(news.requests)
        if agenda.wants("end_epoch") and self.is_reading and agenda.serving is None:
            self._end_epoch_if_trained()
        if news.has_late_numbers:
            write_record(parts, parts.recorder.take_late())
        if parts.saver.pending is not None and not news.is_writing:
            checkpointer.finish(self._trainer)
            self.collect_requests()

    def _end_epoch_if_trained(self) -> None:
        state = self._parts.state
        if state.global_step > state.epoch_start_step:
            self._agenda.note_end_of_data()

    def _save_for_signal(self, go_on: bool) -> None:
        """An evaluation can take longer than the sender waits, so the save comes first."""
        self.save_ahead_of_turn()
        if not go_on:
            raise Interrupted(128 + self._parts.inbox.signal)

    def save_ahead_of_turn(self) -> None:
        """The checkpoint lists what is still due, and is written again once that is served."""
        checkpointer.finish(self._trainer)
        if self._parts.saver.durable_step == self._parts.state.global_step:
            return
        self.latest_action = "save"
        with self._agenda.while_serving("save"):
            self._trainer.save()
        self._agenda.request_again("save")
        checkpointer.finish(self._trainer)

    def has_failed_to_save(self) -> bool:
        return self.latest_action in SAVES

    # Log records

    def _count_queued_work(self) -> None:
        start = time.perf_counter()
        wait_for_device(self._parts.device)
        self._seconds += time.perf_counter() - start

    def _restart_clock(self) -> None:
        self._seconds, self._running_since = 0.0, time.perf_counter()
        self._samples_before = self._parts.state.samples_seen

    def _take_record(self) -> dict[str, Any]:
        """All that has happened since the last one."""
        parts, state = self._parts, self._parts.state
        means = parts.recorder.take_means()
        record: dict[str, Any] = {"step": state.global_step}
        if "loss" in means:
            record |= {"loss": means.pop("loss"), **parts.optimizers.rates()}
        if state.grad_norm_on_device is not None:
            record["grad_norm"] = state.grad_norm
        samples = state.samples_seen - self._samples_before
        record["samples_per_second"] = samples / max(self._seconds, 1e-9)
        record["epoch"] = state.epoch - 1 if self._agenda.epoch is Epoch.COUNTED else state.epoch
        if (memory := peak_memory_mb(parts.device)) is not None:
            record["peak_memory_mb"] = round(memory)
        if state.skipped_updates:
            record["skipped_updates"] = state.skipped_updates
        self._restart_clock()
        return record | means
