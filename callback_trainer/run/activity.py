"""What the training thread is doing, as seen from another thread, at no cost to it."""

import sys
import threading
import traceback
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

from ..core.codegen import GENERATED_FILE

_BUSY_BYTES_PER_SECOND = 100_000
_WAITING_IN = ("torch.distributed.", "torch.autograd.", "callback_trainer.distributed.")
"""Where a process waits for others. Gradients may be exchanged within the backward pass."""


@dataclass(frozen=True)
class Activity:
    """One look at the training thread."""

    idle_seconds: float
    stage: str
    is_waiting: bool
    """It is in a collective, so the fault is probably another process's."""
    stack: str


class ActivityMonitor:
    """Progress is a change in `counters`, in stage or in layer, or much reading and writing.

    A moving stack alone is none, since a loop that polls forever has that too.
    """

    def __init__(
        self, counters: Callable[[], object], stages: Collection[str], has_peers: bool
    ) -> None:
        self._thread = threading.get_ident()
        self._counters, self._stages, self._has_peers = counters, stages, has_peers
        self._seen: object = None
        self._bytes = _bytes_moved()
        self._idle_seconds = 0.0

    def sample(self, seconds_since_last: float) -> Activity:
        frames = list(traceback.walk_stack(sys._current_frames()[self._thread]))[::-1]
        stages = list(dict.fromkeys(filter(None, (self._stage_of(frame) for frame, _ in frames))))
        seen = self._counters(), stages, _way_into_model(frames)
        moved = _bytes_moved() - self._bytes
        # A step is counted, so files that are read or written meanwhile do not excuse it.
        moves_data = moved > _BUSY_BYTES_PER_SECOND * seconds_since_last and "step" not in stages
        modules = (_module_of(frame) for frame, _ in reversed(frames))
        outside_python = (m for m in modules if m.partition(".")[0] not in sys.stdlib_module_names)
        is_waiting = self._has_peers and next(outside_python, "").startswith(_WAITING_IN)
        if seen != self._seen or (moves_data and not is_waiting):
            self._seen, self._idle_seconds = seen, 0.0
        else:
            self._idle_seconds += seconds_since_last
        # Reading the source lines is left until somebody may want them.
        stack = traceback.StackSummary.extract(iter(frames)).format() if self._idle_seconds else []
        return Activity(self._idle_seconds, " > ".join(stages), is_waiting, "".join(stack))

    def count_bytes_from_here(self) -> None:
        """What the watcher itself has read and written is no progress."""
        self._bytes = _bytes_moved()

    def _stage_of(self, frame: FrameType) -> str | None:
        name = frame.f_code.co_name
        is_ours = frame.f_code.co_filename.startswith(GENERATED_FILE)
        return name if is_ours and name in self._stages else None


def _way_into_model(frames: list[tuple[FrameType, int]]) -> list[int]:
    """The lines that lead to the innermost call of a module. They vary while a model runs."""
    calls = [
        depth for depth, (frame, _) in enumerate(frames) if frame.f_code.co_name == "_call_impl"
    ]
    return [line for _, line in frames[: max(calls, default=0)]]


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _bytes_moved() -> int:
    """By this process, where the system tells: Linux does."""
    try:
        lines = Path("/proc/self/io").read_text().splitlines()
    except OSError:
        return 0
    counts = dict(line.split(": ") for line in lines)
    return sum(int(counts.get(name, 0)) for name in ("rchar", "wchar", "read_bytes"))
