"""A run folder while one `train()` has it: the lock, train.log, the result, and failures."""

import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ..config.errors import ConfigError
from ..config.run_files import LOG
from ..distributed.comm import OutOfStep, Ranks
from ..distributed.groups import set_timeout
from .activity import ActivityMonitor
from .checkpoints import Warn, candidates_for, choose_checkpoint
from .console import Console
from .failures import Failure, FailureRelay, describe, redacted
from .lock import locked
from .result_file import ResultFile, Standing
from .stalls import StallWatch, forget_stalls

_LOOK_SECONDS = 0.25


class RunFolder:
    """The folder of a running `train()`, and the threads that watch its processes."""

    def __init__(
        self, path: Path, ranks: Ranks, console: Console, standing: Callable[[], Standing]
    ) -> None:
        self._path, self._ranks, self._console = path, ranks, console
        self._result = ResultFile(path, standing) if ranks.is_main else None
        self._relay, self._watching = FailureRelay(path), contextlib.ExitStack()
        self._next_look = 0.0
        self.final_status = "failed"

    @contextlib.contextmanager
    def taken(
        self, resume: Any, settings: Mapping[str, Any], update_seconds: Callable[[], float]
    ) -> Iterator[None]:
        """`resume` is `None` for a trainer that goes on from memory."""
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self._forget_result)

            def take() -> None:
                cleanup.enter_context(locked(self._path))
                self._relay.clear()
                forget_stalls(self._path)
                if resume is not None:
                    candidates_for(self._path, resume, self._redirected(), settings)

            self._ranks.on_main("the lock", take)
            if self._ranks.any("the run folder", not self._path.is_dir()):
                raise ConfigError(
                    f"Not every process sees {self._path}. Put it on a shared file system."
                )
            cleanup.enter_context(self._console.logging_to(self._path / LOG))
            cleanup.enter_context(self._watching)
            if self._ranks.size > 1:
                self._watching.enter_context(self._relay.watched(self._give_up, update_seconds))
            yield

    def _forget_result(self) -> None:
        self._result = None  # it refers back to whoever made this object

    def _redirected(self) -> Path | None:
        return self._result.redirected_checkpoint() if self._result else None

    def choose_checkpoint(
        self, resume: Any, settings: Mapping[str, Any], warn: Warn
    ) -> Path | None:
        return self._ranks.on_main(
            "resume",
            lambda: choose_checkpoint(self._path, resume, self._redirected(), settings, warn),
        )

    # train_result.json, which the main process writes

    def start_result(
        self, total_steps: int | None, metric: str | None, source: Path | None
    ) -> None:
        if self._result is not None:
            self._result.start(total_steps, metric, source)

    def update_result(self) -> None:
        if self._result is not None:
            self._result.update()

    def note_saved(self, path: Path, kind: str) -> None:
        if self._result is not None:
            self._result.note_saved(path, kind)

    def finish_result(self, status: str, error: BaseException | None = None) -> None:
        self.final_status = status
        if self._result is not None:
            failure = None if error is None else describe(error, self._ranks.rank)
            self._result.finish(status, failure)

    # Failures

    def watched_for_stalls(
        self, monitor: ActivityMonitor, stall_minutes: float | None, timeout_minutes: float
    ) -> contextlib.AbstractContextManager[None]:
        ranks = self._ranks
        if ranks.size > 1:
            set_timeout(timeout_minutes)
        elif stall_minutes is None:
            return contextlib.nullcontext()
        limits = 60 * (stall_minutes or math.inf), 60 * timeout_minutes
        watch = StallWatch(
            self._path, ranks.rank, ranks.size, *limits, self._console.say, self._relay.first
        )
        return watch.watching(monitor)

    def peer_has_failed(self) -> bool:
        if self._ranks.size == 1 or time.monotonic() < self._next_look:
            return False
        self._next_look = time.monotonic() + _LOOK_SECONDS
        return self._relay.first() is not None

    def agree_to_save(self, error: BaseException, step: int | None) -> bool:
        """Whether every rank can save the same step; `None` says that this one cannot.

        The first rank to fail waits here, and the others' next collective brings them too.
        """
        if self._ranks.size == 1:
            return step is not None
        self._first_failure(error)
        own = -1 if step is None else step
        try:
            (steps,) = self._ranks.tally("a failure", own)
        except OutOfStep:  # which the others have had too, and so they come
            (steps,) = self._ranks.tally("a failure", own)
        self._watching.close()  # nobody is stuck, and the save may take longer than its patience
        return steps.is_unanimous and step is not None

    def _first_failure(self, error: BaseException) -> Failure:
        own = describe(error, self._ranks.rank)
        return (self._relay.first(own) if self._ranks.size > 1 else None) or own

    def record_failure(self, error: BaseException) -> Failure | None:
        """Returns the job's first failure, if that is another than this one."""
        first = self._first_failure(error)
        self._write_failure(first)
        self._watching.close()  # this process is not stuck, and may have last things to do
        return first if first["message"] != str(error) else None

    def _give_up(self, failure: Failure) -> None:
        """The process is about to be ended, so no exception will show what went wrong."""
        if failure["rank"] == self._ranks.rank:
            print(redacted(failure)["traceback"], file=sys.stderr, flush=True)
        self._write_failure(failure)

    def _write_failure(self, failure: Failure) -> None:
        if failure["type"] == "TrialPruned":  # how Optuna ends a trial that it has seen enough of
            self._console.write("The trial was pruned.", "INFO")
            self.finish_result("stopped")
        elif self._result is not None:
            self._console.write(f"Rank {failure['rank']} failed:\n{failure['traceback']}", "ERROR")
            self._result.finish("failed", failure)
