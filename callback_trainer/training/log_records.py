"""What goes into a log record, and the clock behind its throughput."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ..distributed.runtime import peak_memory_mb

if TYPE_CHECKING:
    from .engine import Engine


class LogRecords:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.restart()

    def restart(self) -> None:
        self._seconds, self._samples_before = 0.0, self._engine.state.samples_seen
        self._running_since = time.perf_counter()

    @contextlib.contextmanager
    def clock_stopped(self) -> Iterator[None]:
        """Throughput is that of training alone, without evaluations and saves."""
        self._seconds += time.perf_counter() - self._running_since
        yield
        self._running_since = time.perf_counter()

    def take(self, epoch: int) -> dict[str, Any]:
        """The record of all that has happened since the last one. The clock must be stopped."""
        engine, state = self._engine, self._engine.state
        means = engine.meters.take_means(engine.ranks)
        record: dict[str, Any] = {"step": state.global_step}
        if "loss" in means:
            record |= {"loss": means.pop("loss"), "learning_rate": float(engine.learning_rate)}
        if state.grad_norm_on_device is not None:
            record["grad_norm"] = state.grad_norm
        samples = state.samples_seen - self._samples_before
        record |= {"samples_per_second": samples / max(self._seconds, 1e-9), "epoch": epoch}
        if (memory := peak_memory_mb(engine.device)) is not None:
            record["peak_memory_mb"] = round(memory)
        if state.skipped_updates:
            record["skipped_updates"] = state.skipped_updates
        self.restart()
        return record | means
