"""Callbacks that keep a script's records and folders up to date."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from ..checkpoint.folders import own_manifest, usual_folder
from ..core.markers import only_watches
from ..integrations.hf_callbacks.adapter import bridge_of
from ..training.access import on_main
from . import hub
from .folders import model_folder_of, tidy_model_folders


class ModelFolders:
    """Writes `checkpoint-N` with each checkpoint, for `from_pretrained` and for the Hub."""

    def post_save_callback(self, trainer: Any, checkpoint: Path) -> None:
        if checkpoint == _latest_checkpoint(trainer):
            trainer.finish_saving()
            _write_beside(trainer, checkpoint)

    def catch_up(self, trainer: Any) -> None:
        """After a resume: the run may have gone back, or been killed between the two folders."""
        checkpoint = _latest_checkpoint(trainer)

        def lacks_its_folder() -> bool:
            tidy_model_folders(trainer.run_folder, trainer.global_step, retains=False)
            return checkpoint.exists() and not model_folder_of(checkpoint).exists()

        if on_main(trainer, "the models' folders", lacks_its_folder):
            _write_beside(trainer, checkpoint)


def _latest_checkpoint(trainer: Any) -> Path:
    return usual_folder(trainer.run_folder, "checkpoint", trainer.global_step)


def _write_beside(trainer: Any, checkpoint: Path) -> None:
    if not on_main(trainer, "a checkpoint", lambda: _is_finite(checkpoint)):
        return
    folder = trainer.export(model_folder_of(checkpoint))
    if folder is not None:  # a callback may have skipped it
        on_main(trainer, "a model's folder", lambda: _complete(trainer, folder))


def _is_finite(checkpoint: Path) -> bool:
    manifest = own_manifest(checkpoint)
    return manifest is not None and manifest.finite is not False


def _complete(trainer: Any, folder: Path) -> None:
    args, step = trainer.args, trainer.global_step
    trainer.state.save_to_json(folder / "trainer_state.json")
    tidy_model_folders(trainer.run_folder, step, retains=trainer.config.keep_last is not None)
    if args.push_to_hub and args.hub_strategy == "every_save" and not trainer.control.is_trial:
        try:
            hub.upload(folder, hub.create_repository(args), args, f"The model at step {step}")
        except Exception as error:  # whatever the network does, the training must go on
            trainer.report(f"Step {step} was not pushed to the Hub: {error}", "WARNING")


class EventsOutsideTraining:
    """Fires transformers' events for what a script calls itself. Within a run, the adapter does."""

    def post_log_callback(self, trainer: Any, metrics: dict[str, Any]) -> None:
        if not trainer.is_running:
            bridge_of(trainer).log(metrics)

    def post_evaluate_callback(self, trainer: Any, metrics: dict[str, Any]) -> None:
        if not trainer.is_running:
            bridge_of(trainer).log(metrics)
            bridge_of(trainer).evaluated(metrics)

    def post_predict_callback(self, trainer: Any, output: Any) -> None:
        bridge_of(trainer).fire("on_predict", metrics=getattr(output, "metrics", {}))


class InputCounter:
    """Counts the inputs that this process has trained on, for transformers' `total_flos`."""

    def __init__(self) -> None:
        self.count = 0

    @only_watches
    def pre_step_callback(self, trainer: Any, batch: Any) -> None:
        name = getattr(trainer.model, "main_input_name", "input_ids")
        if isinstance(batch, Mapping) and isinstance(inputs := batch.get(name), Tensor):
            self.count += inputs.numel()

    def operations(self, trainer: Any) -> float:
        """The usual estimate: six for each input and parameter. All processes must call this."""
        (count,), model = trainer.sum_over_processes(self.count), trainer.unwrapped_model
        if not hasattr(model, "num_parameters"):
            return 0.0
        return float(6 * count * model.num_parameters(exclude_embeddings=True))

    def state_dict(self) -> dict[str, int]:
        return {"count": self.count}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self.count = state["count"]
