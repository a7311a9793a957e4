"""What is due between updates: counters and requests go in, and actions come out in order."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, get_args

from ..checkpoint.errors import CheckpointError
from ..config.schema import TrainerConfig
from .state import TrainerState

INTERVALS = {
    "log": "log_every",
    "evaluate": "eval_every",
    "export": "export_every",
    "save": "save_every",
    "snapshot": "snapshot_every",
}
"""The stages that run at an interval, in the order in which they run, with their keys."""
SAVES = frozenset({"save", "snapshot"})
ENDINGS = frozenset({"stop", "pause"})


Epoch = Literal["not begun", "open", "over", "counted"]
"""How far the current epoch has come.

It is over once its last update is made. Saves wait until it is counted, when post-epoch has fired,
so that they hold what that changes.
"""


class Triggers:
    """Decides which stages are due after an update, and calls none of them.

    It is the same on every rank, since it hears only of what all of them have agreed on.
    """

    def __init__(self, config: TrainerConfig, state: TrainerState) -> None:
        self._config, self._state = config, state
        self.can_evaluate = False
        self.is_starting = False
        """The body of `train` has begun, and the run has not resumed yet."""
        self.is_running = False
        self.epoch: Epoch = "not begun"
        self.serving: str | None = None
        """The stage that the loop has called, and that has not returned yet."""
        self.has_trained = False
        """Training has advanced since the final log, evaluation and save last ran."""
        self._wanted: set[str] = set()
        self._done: set[str] = set()  # since the latest update

    # What happened

    def begin_run(self) -> None:
        self.is_running = True

    def end_run(self) -> None:
        """What is still due, after an error or a signal, stays for the next run."""
        self.is_starting = self.is_running = False
        self._wanted.discard("pause")

    def clear(self) -> None:
        self.has_trained, self._wanted, self._done = False, set(), set()

    def begin_epoch(self) -> None:
        if self.epoch != "over":
            self.epoch = "open"

    def note_window(self, updated: bool) -> None:
        if not self.is_running or self.epoch == "not begun":
            return
        self.has_trained = True
        if updated:
            self._done.clear()
            self._wanted.update(self.due_by_count())

    def note_end_of_data(self) -> None:
        self.epoch, self.has_trained = "over", True
        self._wanted.discard("end_epoch")

    def note_epoch_counted(self) -> None:
        self.epoch = "counted"

    def note_steps_by_hand(self) -> None:
        """They have no place in the data to resume from, so an export keeps their result."""
        self._wanted.add("export")
        self._wanted.update(a for a in ("log", "evaluate") if self._is_set(a))

    def request(self, requests: Iterable[str]) -> None:
        self._wanted.update(requests)

    def request_again(self, action: str) -> None:
        self._wanted.add(action)
        self._done.discard(action)

    def note_checkpoint(self) -> None:
        if self.serving == "save":
            self._done.add("snapshot")

    @contextlib.contextmanager
    def while_serving(self, action: str | None) -> Iterator[None]:
        """The action counts as done unless the block raises, or loads a checkpoint."""
        before, done, self.serving = self.serving, self._done, action
        try:
            yield
            done.add(action or "")
        finally:
            self.serving = before if done is self._done else None

    def note_all_served(self) -> None:
        if self.epoch != "over":
            self._wanted.difference_update(INTERVALS)
        if self.epoch == "counted":
            self.epoch = "not begun"
            self._wanted.discard("end_epoch")

    # What follows from it

    def wants(self, request: str) -> bool:
        return request in self._wanted

    def is_eventful(self) -> bool:
        return bool(self._wanted) or self.limit_reached()

    def limit_reached(self, epochs_ending: int = 0) -> bool:
        steps, epochs = self._config.max_steps, self._config.epoch_limit
        return (steps is not None and self._state.global_step >= steps) or (
            epochs is not None and self._state.epoch + epochs_ending >= epochs
        )

    def is_at_limit(self) -> bool:
        """Whether no update is left to make, even if the last epoch is still to be counted."""
        return self.limit_reached(self.epoch == "over")

    def is_stopping(self) -> bool:
        return self.limit_reached() or not self._wanted.isdisjoint(ENDINGS)

    def is_in_epoch(self) -> bool:
        return self.epoch in ("open", "over")

    def due_by_count(self) -> list[str]:
        config, step = self._config, self._state.global_step
        due = ["log"] if step == 1 and config.log_first_step else []
        for action, key in INTERVALS.items():
            every = getattr(config, key)
            if every and every != "epoch" and step % every == 0 and self._is_allowed(action):
                due.append(action)
        return due

    def _is_allowed(self, action: str) -> bool:
        delayed = self._state.global_step < self._config.eval_delay
        return action != "evaluate" or (self.can_evaluate and not delayed)

    def _is_set(self, action: str) -> bool:
        return bool(getattr(self._config, INTERVALS[action])) and self._is_allowed(action)

    def due(self) -> list[str]:
        """The actions that are still to be served for the latest update, in order."""
        config, wanted = self._config, set(self._wanted)
        intervals = {a: getattr(config, key) for a, key in INTERVALS.items() if self._is_allowed(a)}
        if self.epoch in ("over", "counted"):
            wanted.update(action for action, every in intervals.items() if every == "epoch")
        if self.has_trained and ("stop" in wanted or self.is_at_limit()):
            wanted.update(action for action in ("log", "evaluate") if self._is_set(action))
            if (config.export_every or config.export_at_end) and not self._exports_the_best():
                wanted.add("export")
            if config.save_at_end:
                wanted.add("save")
        if self.has_trained and "pause" in wanted:
            wanted.add("save")
        return [action for action in INTERVALS if action in wanted and action not in self._done]

    def _exports_the_best(self) -> bool:
        return self._config.load_best_at_end and self._state.best_step is not None

    def next_action(self) -> str | None:
        for action in self.due():
            if not (action in SAVES and self.epoch == "over"):
                return action
        return None

    # State

    def state_dict(self) -> dict[str, Any]:
        """A checkpoint that is written ahead of its turn tells the resumed run what is left."""
        left = {action for action in self.due() if action != self.serving} - SAVES
        epoch = self.epoch if self.is_in_epoch() else "not begun"
        if not left and epoch != "over":
            return {"epoch": epoch, "wanted": [], "done": []}
        wanted = left | {"save"} | (self._wanted & {"stop", "end_epoch"})
        done = (self._done | {self.serving or ""}) - SAVES - {""}
        return {"epoch": epoch, "wanted": sorted(wanted), "done": sorted(done)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["epoch"] not in get_args(Epoch):
            raise CheckpointError(
                f"The checkpoint's epoch is in the unknown state {state['epoch']!r}, so it is "
                "damaged. Resume from another one."
            )
        self.epoch, self.serving = state["epoch"], None
        self._wanted = set(state["wanted"]) | (self._wanted & ENDINGS if self.is_running else set())
        self._done = set(state["done"])
        self.has_trained = bool(state["wanted"])
