"""One run in a tracker. accelerate starts and feeds it; going on and failing are added here."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
from accelerate import tracking

from ...metrics.media import Histogram, Image, Media, Table, Text
from ...metrics.media_files import media_path
from .markup import table_as_html, text_as_html

Outcome = Literal["finished", "interrupted", "failed"]


class TrackerRun:
    """A run in any of accelerate's trackers. `earlier_id` names the one to go on with at `step`."""

    def __init__(
        self,
        name: str,
        project: str | None,
        options: Mapping[str, Any],
        folder: Path,
        step: int,
        earlier_id: str | None,
    ) -> None:
        cls = tracking.LOGGER_TYPE_TO_CLASS[name]
        options = self._defaults(options, step, earlier_id) | dict(options)
        if cls.requires_logging_directory:
            self.tracker = cls(project or name, **{"logging_dir": folder} | options)
        else:
            self.tracker = cls(project or "callback_trainer", **options)
        self.tracker.start()

    def _defaults(
        self, options: Mapping[str, Any], step: int, earlier_id: str | None
    ) -> dict[str, Any]:
        return {}

    @property
    def id(self) -> str | None:
        """What a later `train()` needs in order to go on with this run."""
        return None

    def store_settings(self, settings: dict[str, Any]) -> None:
        self.tracker.store_init_configuration(settings)

    def log(self, values: dict[str, Any], step: int) -> None:
        self.tracker.log(values, step=step)

    def log_media(self, name: str, media: Media, step: int) -> None:
        """Through the methods that some of accelerate's trackers have."""
        if isinstance(media, Image) and hasattr(self.tracker, "log_images"):
            self.tracker.log_images({name: media.pixels}, step=step)
        elif isinstance(media, Table) and hasattr(self.tracker, "log_table"):
            self.tracker.log_table(name, columns=media.columns, data=media.rows, step=step)
        elif isinstance(media, Text):
            self.log({name: media.text}, step)
        else:
            kind = type(media).__name__
            raise TypeError(f"It has no form for the {kind} {name!r}, which is in the run folder")

    def went_back(self, step: int) -> None:
        """What was logged after `step` no longer counts."""

    def finish(self, outcome: Outcome) -> None:
        self.tracker.finish()


class TensorBoardRun(TrackerRun):
    """A TensorBoard log, in which the steps that the run has abandoned are hidden."""

    def _defaults(
        self, options: Mapping[str, Any], step: int, earlier_id: str | None
    ) -> dict[str, Any]:
        # This hides what a killed run wrote after its last checkpoint.
        return {"purge_step": step + 1 if step else 0}

    def log_media(self, name: str, media: Media, step: int) -> None:
        writer = self.tracker.writer
        if isinstance(media, Image):
            writer.add_image(name, media.pixels, step, dataformats="HWC")
        elif isinstance(media, Histogram):
            edges, counts = media.edges, media.counts
            moments = sum(counts), media.sum, media.sum_of_squares
            writer.add_histogram_raw(name, edges[0], edges[-1], *moments, edges[1:], counts, step)
        elif isinstance(media, Text):
            writer.add_text(name, text_as_html(media), step)
        elif isinstance(media, Table):
            writer.add_text(name, table_as_html(media), step)
        writer.flush()

    def went_back(self, step: int) -> None:
        writer = self.tracker.writer
        writer.close()  # it opens a new file for the next value, and starts that with the purge
        writer.purge_step = step + 1


class WandbRun(TrackerRun):
    """A wandb run, which a resumed run goes on with."""

    def _defaults(
        self, options: Mapping[str, Any], step: int, earlier_id: str | None
    ) -> dict[str, Any]:
        if earlier_id is None or options.keys() & {"resume_from", "fork_from"}:
            return {}
        return {"id": earlier_id, "resume": "allow"}

    @property
    def id(self) -> str:
        return str(self.tracker.run.id)

    def store_settings(self, settings: dict[str, Any]) -> None:
        super().store_settings(settings)
        self.tracker.run.define_metric("*", step_metric="global_step")

    def log(self, values: dict[str, Any], step: int) -> None:
        # wandb drops what is logged for a step that it has passed, as after going back.
        row = step if step >= self.tracker.run.step else None
        self.tracker.log(values | {"global_step": step}, step=row)

    def log_media(self, name: str, media: Media, step: int) -> None:
        import wandb

        if isinstance(media, Image):
            self.log({name: wandb.Image(media.pixels)}, step)
        elif isinstance(media, Histogram):
            bins = np.array(media.counts), np.array(media.edges)
            self.log({name: wandb.Histogram(np_histogram=bins)}, step)
        elif isinstance(media, Text):
            self.log({name: wandb.Html(text_as_html(media), data_is_not_path=True)}, step)
        elif isinstance(media, Table):
            table = wandb.Table([*media.columns], [*media.rows], allow_mixed_types=True)
            self.log({name: table}, step)

    def finish(self, outcome: Outcome) -> None:
        self.tracker.run.finish(exit_code={"finished": 0, "failed": 1, "interrupted": 255}[outcome])


class MLflowRun(TrackerRun):
    """An mlflow run, which a resumed run goes on with unless it has been deleted."""

    def _defaults(
        self, options: Mapping[str, Any], step: int, earlier_id: str | None
    ) -> dict[str, Any]:
        import mlflow

        if earlier_id is None:
            return {}
        try:
            stage = mlflow.get_run(earlier_id).info.lifecycle_stage
        except mlflow.MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return {}
        return {"run_id": earlier_id} if stage == "active" else {}

    @property
    def id(self) -> str:
        return str(self.tracker.active_run.info.run_id)

    def store_settings(self, settings: dict[str, Any]) -> None:
        import mlflow

        # mlflow refuses a second value for a parameter, so one that changed becomes a tag.
        known = self.tracker.active_run.data.params
        super().store_settings({k: v for k, v in settings.items() if k not in known})
        changed = {k: v for k, v in settings.items() if known.get(k, str(v)) != str(v)}
        mlflow.set_tags({f"resumed.{key}": value for key, value in changed.items()})

    def log_media(self, name: str, media: Media, step: int) -> None:
        """As an artifact with the path that it has in the run folder."""
        import mlflow

        # mlflow refuses a path that changes when it is unquoted.
        path = str(media_path(name, media, step)).replace("%", "_")
        if isinstance(media, Image):
            mlflow.log_image(media.pixels, path)
        else:
            mlflow.log_text(media.encode().decode(), path)

    def finish(self, outcome: Outcome) -> None:
        import mlflow

        mlflow.end_run(
            {"finished": "FINISHED", "failed": "FAILED", "interrupted": "KILLED"}[outcome]
        )


RUNS: dict[type, type[TrackerRun]] = {
    tracking.TensorBoardTracker: TensorBoardRun,
    tracking.WandBTracker: WandbRun,
    tracking.MLflowTracker: MLflowRun,
}
"""By accelerate's class, since a user can register another under the same name."""
