"""Log records: making them from what has happened, and writing them."""

import contextlib
import time
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ..config.schema import TrainerConfig
from ..distributed.comm import Ranks
from ..distributed.launch import peak_memory_mb, wait_for_device
from ..metrics.media import split_media
from ..metrics.media_files import write_media
from ..metrics.recorder import Recorder
from ..metrics.records import plain_record
from ..run.console import Console
from ..run.journal import Journal
from ..run.notices import Notices
from .state import TrainerState


class Logger:
    """The numbers that wait for a record, the records so far, and the clock for throughput."""

    def __init__(
        self,
        state: TrainerState,
        console: Console,
        notices: Notices,
        ranks: Ranks,
        device: torch.device,
        config: TrainerConfig,
    ) -> None:
        self._state, self._console, self._device = state, console, device
        self._config, self._is_main = config, ranks.is_main
        self.recorder = Recorder(ranks)
        self.journal = Journal(state.history, notices.warn)
        self.restart_clock()

    def write(self, metrics: Mapping[str, Any]) -> None:
        """To the history, metrics.jsonl and the console; media to files of their own."""
        numbers, media = split_media(metrics)
        record = plain_record({"step": self._state.global_step, **numbers})
        if media and self._is_main:
            assert self._config.output_dir is not None
            write_media(self._config.output_dir, media, record["step"])
        if media and len(record) == 1:
            return
        self.journal.add(record)
        self._console.show_record(record)

    def write_late_numbers(self) -> None:
        """Those recorded after the latest update, which belong in that update's record."""
        if numbers := self.recorder.take_late():
            self.write(numbers)

    def take_record(self, rates: Mapping[str, float], epoch: int) -> dict[str, Any]:
        """All that has happened since the last one."""
        state, means = self._state, self.recorder.take_means()
        record: dict[str, Any] = {"step": state.global_step}
        if "loss" in means:
            record |= {"loss": means.pop("loss"), **rates}
        if state.grad_norm_on_device is not None:
            record["grad_norm"] = state.grad_norm
        samples = state.samples_seen - self._samples_before
        record["samples_per_second"] = samples / max(self._seconds, 1e-9)
        record["epoch"] = epoch
        if (memory := peak_memory_mb(self._device)) is not None:
            record["peak_memory_mb"] = round(memory)
        if state.skipped_updates:
            record["skipped_updates"] = state.skipped_updates
        self.restart_clock()
        return record | means

    def restart_clock(self) -> None:
        self._seconds, self._running_since = 0.0, time.perf_counter()
        self._samples_before = self._state.samples_seen

    @contextlib.contextmanager
    def clock_stopped(self) -> Iterator[None]:
        """Throughput is that of training alone, without evaluations and saves."""
        self._seconds += time.perf_counter() - self._running_since
        yield
        self._running_since = time.perf_counter()

    def wait_for_queued_work(self) -> None:
        """While the clock is stopped: what the device still has to do counts as training."""
        start = time.perf_counter()
        wait_for_device(self._device)
        self._seconds += time.perf_counter() - start
