"""Noticing that a process has stopped making progress, and saying which one and where.

Processes tell each other through the run folder, since a stuck one joins no collective.
"""

import contextlib
import dataclasses
import json
import math
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from ..config.run_files import STALL, replace_text
from .activity import Activity, ActivityMonitor
from .failures import Failure

_LONGEST_POLL_SECONDS = 30.0
_MOST_STACKS = 4
_BOARD = ".activity"


def forget_stalls(run: Path) -> None:
    """Remove what an earlier job has left."""
    shutil.rmtree(run / _BOARD, ignore_errors=True)
    (run / STALL).unlink(missing_ok=True)


class StallWatch:
    """`say` reports a stall and its end. `give_up` ends the job when others wait too long."""

    def __init__(
        self,
        run: Path,
        rank: int,
        size: int,
        stall_seconds: float,
        timeout_seconds: float,
        say: Callable[[str, str], None],
        give_up: Callable[[Failure], object],
    ) -> None:
        self._run, self._rank, self._size = run, rank, size
        self._say, self._give_up = say, give_up
        self._timeout = timeout_seconds if size > 1 else math.inf
        self._patience = min(stall_seconds, self._timeout)
        self._poll = min(self._patience / 10, _LONGEST_POLL_SECONDS)
        self._board = run / _BOARD
        self._reported: list[int] = []
        self._has_given_up = False

    @contextlib.contextmanager
    def watching(self, monitor: ActivityMonitor) -> Iterator[None]:
        done = threading.Event()

        def watch() -> None:
            # Time is counted in polls, so that a suspended job does not wake up to a timeout.
            while not done.wait(self._poll):
                with contextlib.suppress(OSError):  # the folder may be full or gone
                    self._review(monitor.sample(self._poll))
                monitor.count_bytes_from_here()

        thread = threading.Thread(target=watch, name="callback-trainer-stalls", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
            with contextlib.suppress(OSError):
                if self._reported:
                    (self._run / STALL).unlink(missing_ok=True)
                (self._board / f"rank-{self._rank}.json").unlink()
                self._board.rmdir()  # the last to leave succeeds

    def _review(self, own: Activity) -> None:
        if self._size > 1:
            self._post(own)
        if own.idle_seconds < self._patience:
            self._report_recovery()
            return
        everyone = [own if rank == self._rank else self._read(rank) for rank in range(self._size)]
        idle = [
            r for r, seen in enumerate(everyone) if seen and seen.idle_seconds >= self._patience
        ]
        stuck = self._stuck_among(everyone, idle)
        if not stuck:
            self._report_recovery()
        elif self._rank == idle[0]:  # one report is enough
            self._report(stuck, everyone)

    def _report(self, stuck: list[int], everyone: list[Activity | None]) -> None:
        summary, stacks = _describe(stuck, everyone)
        with contextlib.suppress(OSError):
            replace_text(self._run / STALL, json.dumps({"summary": summary, "ranks": stuck}))
        if stuck != self._reported:
            self._reported = stuck
            self._say(f"Stalled: {summary}.\n{stacks}".rstrip(), "WARNING")
        waited = max((a.idle_seconds for a in everyone if a and a.is_waiting), default=0.0)
        if waited >= self._timeout and not self._has_given_up:
            self._has_given_up = True
            message = f"The job ends, as {summary}. To wait longer, raise timeout_minutes."
            self._say(message, "ERROR")
            self._give_up(
                {"rank": stuck[0], "type": "Stall", "message": message, "traceback": stacks}
            )

    def _stuck_among(self, everyone: list[Activity | None], idle: list[int]) -> list[int]:
        """A process that waits for a busy one is not stuck. If all wait, all are."""
        stuck = [
            rank
            for rank, seen in enumerate(everyone)
            if seen is None or (rank in idle and not seen.is_waiting)
        ]
        return stuck or (idle if len(idle) == self._size else [])

    def _report_recovery(self) -> None:
        if self._reported:
            self._reported = []
            (self._run / STALL).unlink(missing_ok=True)
            self._say("The run makes progress again.", "INFO")

    def _post(self, own: Activity) -> None:
        posted = {"time": time.time(), "activity": dataclasses.asdict(own)}
        self._board.mkdir(exist_ok=True)
        replace_text(self._board / f"rank-{self._rank}.json", json.dumps(posted))

    def _read(self, rank: int) -> Activity | None:
        """`None` for a process that does not even post: it is frozen, or its machine is gone."""
        with contextlib.suppress(OSError, ValueError):
            posted = json.loads((self._board / f"rank-{rank}.json").read_bytes())
            if time.time() - posted["time"] < self._patience * 0.8:
                return Activity(**posted["activity"])
        return None


def _describe(stuck: list[int], everyone: list[Activity | None]) -> tuple[str, str]:
    """One clause for each of the first stuck ranks, and their stacks."""
    clauses, stacks = [], []
    for rank in stuck[:_MOST_STACKS]:
        seen = everyone[rank]
        if seen is None:
            clauses.append(f"rank {rank} does not respond")
            continue
        state = "has waited for the others" if seen.is_waiting else "has made no progress"
        minutes = f"{seen.idle_seconds / 60:.3g} minutes"
        clauses.append(f"rank {rank} {state} for {minutes}, in {seen.stage or 'train'}")
        stacks.append(f"Stack of rank {rank}, most recent call last:\n{seen.stack}")
    if len(stuck) > _MOST_STACKS:
        clauses.append(f"so do {len(stuck) - _MOST_STACKS} more ranks")
    return "; ".join(clauses), "".join(stacks)
