"""The methods with which a transformers script writes its model and its results."""

import json
import os
from pathlib import Path
from typing import Any

import transformers
from transformers import trainer_pt_utils

from ..checkpoint.errors import writing
from ..config.credentials import hide
from ..config.run_files import refuse_url, replace_text
from ..integrations.hf_callbacks.adapter import bridge_of
from ..training.access import alone, on_main
from ..training.trainer import Trainer
from . import hub
from .folders import STAGING, move_in


class FileMethods(Trainer):
    """The part of the transformers-style trainer that saves, describes and uploads the model."""

    args: Any
    hub_model_id: str | None = None
    """The repository's full name, once it has been pushed to."""

    def is_world_process_zero(self) -> bool:
        return self.rank == 0

    def is_local_process_zero(self) -> bool:
        return int(os.environ.get("LOCAL_RANK", 0)) == 0

    def save_model(self, output_dir: str | os.PathLike[str] | None = None) -> None:
        """Export into a folder, whose other files stay. A sharded model needs all processes."""
        self._write_model(self.run_folder if output_dir is None else Path(output_dir))
        if self.args.push_to_hub:
            self.push_to_hub("Model save")

    def _write_model(self, folder: Path) -> None:
        """Scripts often ask for this on the main process alone, so that does it alone if it can."""
        refuse_url(folder)
        if self.model_is_sharded or self.config.async_save:
            self._export_into(folder)
        elif self.is_world_process_zero():
            with alone(self):
                self._export_into(folder)

    def _export_into(self, folder: Path) -> None:
        staging = self.export(folder.expanduser().absolute() / STAGING)
        if staging is None or staging.name != STAGING:  # a callback has skipped or redirected it
            return

        def finish() -> None:
            arguments = hide(json.loads(self.args.to_json_string()))
            with writing(staging):
                replace_text(staging / "training_args.json", json.dumps(arguments, indent=2))
            move_in(staging)

        on_main(self, "save_model", finish)
        if self.config.progress:
            self.report(f"Saved the model in {folder}")

    def commit(self, path: Path, step: int, kind: str) -> Path:
        return path if Path(path).name == STAGING else super().commit(path, step, kind)

    # transformers' own functions write these, so that the forms stay its own.

    def log_metrics(self, split: str, metrics: dict[str, Any]) -> None:
        """Print the metrics as a table."""
        trainer_pt_utils.log_metrics(self, split, metrics)

    def save_metrics(self, split: str, metrics: dict[str, Any], combined: bool = True) -> None:
        """Write SPLIT_results.json, and add the metrics to all_results.json."""
        trainer_pt_utils.save_metrics(self, split, metrics, combined)

    def save_state(self) -> None:
        """Write trainer_state.json."""
        trainer_pt_utils.save_state(self)

    def create_model_card(self, *details: Any, **named_details: Any) -> None:
        """Write README.md. It takes `language`, `license`, `tags`, `dataset` and the like."""
        transformers.Trainer.create_model_card(self, *details, **named_details)

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **card: Any,
    ) -> Any:
        """Save the model and its card in `output_dir`, and upload that without the run's files."""
        bridge_of(self).fire("on_push_begin")
        self._write_model(self.run_folder)
        if not self.is_world_process_zero():
            return None
        self.hub_model_id = self.hub_model_id or hub.create_repository(self.args, token, private)
        tags = card.pop("tags", None) or []
        tags = [tags] if isinstance(tags, str) else list(tags)
        tags += [tag for tag in getattr(self.model, "model_tags", None) or () if tag not in tags]
        card.setdefault("model_name", self.hub_model_id.rpartition("/")[2])
        self.create_model_card(tags=tags, **card)
        options = {"token": token, "revision": revision, "run_as_future": not blocking}
        return hub.upload(self.run_folder, self.hub_model_id, self.args, commit_message, **options)
