"""TensorBoard and the other trackers that accelerate offers."""

import contextlib
import dataclasses
import functools
import itertools
import json
import math
import time
from collections.abc import Mapping
from typing import Any

from accelerate import tracking
from pydantic import ConfigDict, Field
from pydantic.dataclasses import dataclass

from ...callbacks.base import CHECKED, PerTrainer
from ...config.credentials import hidden_places, hide, redact, remember
from ...config.errors import ConfigError
from ...config.imports import import_extra
from ...config.run_files import TRACKERS, replace_text
from ...core.errors import suggest
from ...core.markers import priority
from ...metrics.records import plain_values
from ...training.control import Ending
from ...training.trainer import Trainer
from .outbox import Outbox, is_outage
from .runs import RUNS, Outcome, TrackerRun

_OUTCOMES: dict[str, Outcome] = {
    "diverged": "failed",
    "failed": "failed",
    "interrupted": "interrupted",
}


@dataclasses.dataclass
class TrackState:
    """What a `Track` keeps for one trainer."""

    outboxes: list[Outbox] | None = None
    """One for each tracker, on the main process and while `train()` runs."""
    step: int = 0
    """The latest step for which something was sent."""
    sent: set[str] = dataclasses.field(default_factory=set)
    """The names that were sent for that step."""


@dataclass(config=ConfigDict(**CHECKED, hide_input_in_errors=True), eq=False)
class Track(PerTrainer[TrackState]):
    """A callback that sends logs and evaluations to `trackers`, from the main process.

    A resumed run goes on with its wandb or mlflow run, which also shows how it ended. A tracker
    that fails never ends the training, and gets what it has missed when it works again.
    """

    trackers: str | list[str] = "tensorboard"
    """Names of accelerate's trackers, also of those that you registered with it."""
    project: str | None = None
    """The project or experiment, or the subfolder of a tracker that writes files."""
    options: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """Each tracker's own keyword arguments, under its name."""

    def __post_init__(self) -> None:
        names = self.trackers = [self.trackers] if isinstance(self.trackers, str) else self.trackers
        for name in names:
            _check_available(name)
        if unused := [name for name in self.options if name not in names]:
            raise ConfigError(
                f"Track has options for {unused[0]!r}, which is not among its trackers."
            )
        if places := hidden_places(self.options):
            raise ConfigError(f"Track: {places[0]} was hidden when it was written. Give it again.")
        remember(self.options)
        # The fields appear in `repr` and in recipes.
        self._options, self.options = self.options, hide(self.options)

    def new_state(self, trainer: Trainer) -> TrackState:
        return TrackState()

    def pre_epoch_callback(self, trainer: Trainer) -> None:
        self._connect(trainer)

    def pre_load_callback(self, trainer: Trainer) -> None:
        self._catch_up(trainer)

    def post_load_callback(self, trainer: Trainer) -> None:
        state = self.state_for(trainer)
        if state.outboxes and trainer.control.is_training:
            for outbox in state.outboxes:
                outbox.went_back(trainer.global_step)
            self._start_from_here(trainer)

    @priority(100)  # after callbacks that add metrics
    def post_log_callback(self, trainer: Trainer, metrics: dict[str, Any]) -> None:
        self._send_now(trainer, metrics)

    @priority(100)
    def post_evaluate_callback(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        self._send_now(trainer, metrics)

    def _send_now(self, trainer: Trainer, metrics: Mapping[str, Any]) -> None:
        if self._connect(trainer):
            self._catch_up(trainer, before=trainer.global_step)
            _send(self.state_for(trainer), plain_values(metrics), trainer.global_step)

    def _catch_up(self, trainer: Trainer, before: float = math.inf) -> None:
        """Numbers that are recorded between updates reach the history without a log event."""
        state = self.state_for(trainer)
        newest_first = reversed(trainer.state.log_history if state.outboxes else [])
        recent = list(itertools.takewhile(lambda r: r["step"] >= state.step, newest_first))
        for record in reversed(recent):
            sent = state.sent if record["step"] == state.step else set()
            if record["step"] < before:
                _send(state, {k: v for k, v in record.items() if k not in sent}, record["step"])

    def _start_from_here(self, trainer: Trainer) -> None:
        """What the history holds by now was sent by the run that made it."""
        state, last = self.state_for(trainer), trainer.state.history.last()
        state.step = trainer.global_step
        state.sent = set(last) if last and last["step"] == state.step > 0 else set()

    def _connect(self, trainer: Trainer) -> list[Outbox]:
        """On first use, since only then is it known which step the run goes on from."""
        state = self.state_for(trainer)
        is_real = trainer.is_running and not trainer.control.is_trial
        if state.outboxes is None and is_real and trainer.rank == 0:
            state.outboxes = []
            trainer.control.call_at_end(functools.partial(self._finish, trainer))
            self._start_from_here(trainer)
            for name in self.trackers:
                state.outboxes.append(self._open(name, trainer))
        return state.outboxes or []

    def _open(self, name: str, trainer: Trainer) -> Outbox:
        """A wrong set-up is refused here, before the first update. An outage is not."""
        settings = trainer.config.model_dump(mode="json", fallback=repr)
        outbox = Outbox(
            functools.partial(self._start, name, trainer, trainer.global_step),
            {k: v for k, v in settings.items() if isinstance(v, int | float | str)},
            lambda message: trainer.report(f"Track: {name} {message}", "WARNING"),
        )
        since = time.monotonic()
        try:
            outbox.open()
        except Exception as error:
            # A resumed run has had its set-up accepted before, unless its arguments have changed.
            is_wrong = not trainer.global_step or isinstance(error, TypeError | ValueError)
            if is_wrong and not is_outage(error):
                raise ConfigError(
                    f"Track cannot start {name}: {type(error).__name__}: "
                    f"{redact(str(error)).rstrip('.')}. Check its options and its login."
                ) from None
            outbox.note_failure(error, since)
        return outbox

    def _finish(self, trainer: Trainer, ending: Ending) -> None:
        state = self.state_for(trainer)
        self._catch_up(trainer)
        outboxes, state.outboxes = state.outboxes, None
        for outbox in outboxes or ():
            outbox.close(_OUTCOMES.get(ending.status, "finished"))

    def _start(self, name: str, trainer: Trainer, step: int) -> TrackerRun:
        # The ids belong to the folder and not to a checkpoint, which can start another run.
        file, key = trainer.run_folder / TRACKERS, f"{name}/{self.project or ''}"
        ids: dict[str, str] = {}
        with contextlib.suppress(FileNotFoundError, ValueError, AttributeError):
            ids = {k: v for k, v in json.loads(file.read_bytes()).items() if isinstance(v, str)}
        earlier_id = ids.get(key) if step else None
        run = RUNS.get(tracking.LOGGER_TYPE_TO_CLASS[name], TrackerRun)(
            name,
            self.project,
            self._options.get(name, {}),
            trainer.run_folder,
            step,
            earlier_id,
        )
        if run.id is not None:
            if earlier_id not in (None, run.id):
                trainer.report(f"Track: {name} run {run.id} takes over from {earlier_id}.")
            try:
                replace_text(file, json.dumps(ids | {key: run.id}))
            except OSError as error:  # the tracker's run has begun, and must not begin twice
                message = f"Track cannot write {file} ({error.strerror}), so a resumed run will "
                trainer.report(f"{message}have a {name} run of its own.", "WARNING")
        return run


def _check_available(name: str) -> None:
    known = tracking.LOGGER_TYPE_TO_CLASS
    if name not in known:
        raise ConfigError(f"There is no tracker {name!r}. {suggest(name, known)}")
    is_registered = known[name].__module__ != tracking.__name__
    if not is_registered and name not in map(str, tracking.get_available_trackers()):
        if name == "tensorboard":
            import_extra("tensorboard", "tensorboard")
        raise ConfigError(f"The tracker {name} is not installed. Run: pip install {name}")


def _send(state: TrackState, record: Mapping[str, Any], step: int) -> None:
    if step != state.step:
        state.step, state.sent = step, set()
    state.sent.update(record)
    values = {k: redact(v) if isinstance(v, str) else v for k, v in record.items() if k != "step"}
    for outbox in state.outboxes if state.outboxes and values else ():
        outbox.send(values, step)
