"""TensorBoard and the other trackers that accelerate offers."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from accelerate import tracking
from pydantic import Field
from pydantic.dataclasses import dataclass

from ..callbacks.base import CHECKED, PerTrainer
from ..config.errors import ConfigError
from ..config.imports import import_extra
from ..core.errors import suggest
from ..core.markers import priority
from ..metrics.records import plain_values
from ..training.trainer import Trainer


@dataclasses.dataclass
class Connections:
    trackers: list[Any] | None = None


@dataclass(config=CHECKED, eq=False)
class Track(PerTrainer[Connections]):
    """Sends logs and evaluations to `trackers`, from the main process.

    Files go to the run folder, under `project` or else the tracker's name. `options` holds
    each tracker's own keyword arguments, under its name.
    """

    trackers: str | list[str] = "tensorboard"
    project: str | None = None
    options: dict[str, dict[str, Any]] = Field(default_factory=dict)

    def __post_init__(self) -> None:
        names = self.trackers = [self.trackers] if isinstance(self.trackers, str) else self.trackers
        available = {str(name) for name in tracking.get_available_trackers()}
        for name in (name for name in names if name not in available):
            if name not in tracking.LOGGER_TYPE_TO_CLASS:
                raise ConfigError(
                    f"There is no tracker {name!r}. {suggest(name, tracking.LOGGER_TYPE_TO_CLASS)}"
                )
            if name == "tensorboard":
                import_extra("tensorboard", "tensorboard")
            raise ConfigError(f"The tracker {name} is not installed. Run: pip install {name}")
        for name in (name for name in self.options if name not in names):
            raise ConfigError(f"Track has options for {name!r}, which is not among its trackers.")

    def new_state(self, trainer: Trainer) -> Connections:
        return Connections()

    def around_train_callback(self, trainer: Trainer) -> Iterator[None]:
        state = self.state_for(trainer)
        try:
            yield
        finally:
            trackers, state.trackers = state.trackers or [], None
            for tracker in trackers:
                tracker.finish()

    def pre_epoch_callback(self, trainer: Trainer) -> None:
        self._connect(trainer)

    @priority(100)  # after callbacks that add metrics
    def post_log_callback(self, trainer: Trainer, metrics: dict[str, Any]) -> None:
        self._send(trainer, metrics)

    @priority(100)
    def post_evaluate_callback(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        self._send(trainer, metrics)

    def _send(self, trainer: Trainer, metrics: Mapping[str, Any]) -> None:
        values = plain_values(metrics)
        values.pop("step", None)
        for tracker in self._connect(trainer):
            tracker.log(values, step=trainer.global_step)

    def _connect(self, trainer: Trainer) -> list[Any]:
        """On first use, since only then is it known which step the run goes on from."""
        state = self.state_for(trainer)
        if state.trackers is None and trainer.is_running and trainer.rank == 0:
            state.trackers = [self._start(name, trainer) for name in self.trackers]
        return state.trackers or []

    def _start(self, name: str, trainer: Trainer) -> Any:
        cls, options = tracking.LOGGER_TYPE_TO_CLASS[name], dict(self.options.get(name, {}))
        project = self.project or "callback_trainer"
        if cls.requires_logging_directory:
            project = self.project or name
            options.setdefault("logging_dir", trainer.run_folder)
        if name == "tensorboard":  # hide what a killed run wrote after its last checkpoint
            options.setdefault("purge_step", trainer.global_step + bool(trainer.global_step))
        tracker = cls(project, **options)
        tracker.start()
        settings = trainer.config.model_dump(mode="json", fallback=repr)
        tracker.store_init_configuration(
            {k: v for k, v in settings.items() if isinstance(v, int | float | str)}
        )
        return tracker
