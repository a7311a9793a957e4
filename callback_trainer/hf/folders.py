"""The folders that a transformers script expects in `output_dir`, beside the run's own."""

import os
import re
import shutil
from pathlib import Path
from typing import Any, Literal

from ..checkpoint.errors import CheckpointError, writing
from ..checkpoint.folders import looks_saved, own_manifest, set_aside, step_of, usual_folder
from ..checkpoint.manifest import MANIFEST, sync
from ..run.checkpoints import resumable_folders

STAGING = ".saving"
"""Within a folder that may have other files, where a model is written before it moves in."""
_MODEL_FOLDER = re.compile(r"checkpoint-([0-9]+)")
_WEIGHT_FILE = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|adapter_config\.json")


def model_folder_of(checkpoint: Path) -> Path:
    """`checkpoint-N` for `checkpoints/step-N`. A checkpoint that is elsewhere has none."""
    step = step_of(checkpoint.name)
    return checkpoint if step is None else checkpoint.parent.parent / f"checkpoint-{step}"


def _model_folders(run: Path) -> dict[int, Path]:
    matches = ((_MODEL_FOLDER.fullmatch(path.name), path) for path in run.glob("checkpoint-*"))
    return {int(match[1]): path for match, path in matches if match and path.is_dir()}


def tidy_model_folders(run: Path, step: int, retains: bool) -> None:
    """A `checkpoint-N` goes the way that its checkpoint has gone."""
    for other, folder in _model_folders(run).items():
        if own_manifest(folder) is None or usual_folder(run, "checkpoint", other).exists():
            continue
        if other > step:
            set_aside(run, folder)
        elif retains:
            with writing(folder):
                shutil.rmtree(folder)


def move_in(staging: Path) -> None:
    """File by file. An earlier model's weights that are not replaced would be loaded instead."""
    folder = staging.parent
    with writing(folder):
        (staging / MANIFEST).unlink()
        names = {path.name for path in staging.iterdir()}
        if own_manifest(folder) is not None:  # of an export that this one overwrites
            (folder / MANIFEST).unlink()
        for path in sorted(staging.rglob("*")):
            target = folder / path.relative_to(staging)
            if path.is_dir():
                target.mkdir(exist_ok=True)
            else:
                os.replace(path, target)
        for path in folder.iterdir():
            is_of_same_kind = "adapter_config.json" not in names  # a base may lie under adapters
            if is_of_same_kind and path.name not in names and _WEIGHT_FILE.fullmatch(path.name):
                path.unlink()
        shutil.rmtree(staging)
        sync(folder)


def resume_setting(wanted: Any, run: Path) -> Literal["auto", False] | Path:
    """The config's `resume` for transformers' `resume_from_checkpoint`."""
    for folder in _model_folders(run).values():
        if _is_transformers_own(folder):
            raise _cannot_resume(folder)
    if wanted is True and not resumable_folders(run):
        raise CheckpointError(
            f"There is no checkpoint in {run}. Call train() without resume_from_checkpoint, which "
            "resumes whenever it can."
        )
    if wanted is False and resumable_folders(run):
        raise CheckpointError(
            f"{run} holds the checkpoints of a run, which starting afresh would replace. Choose "
            "another output_dir, or call train() without resume_from_checkpoint to go on."
        )
    if wanted is None or isinstance(wanted, bool):
        return False if wanted is False else "auto"
    path = Path(wanted).expanduser().absolute()
    if not (match := _MODEL_FOLDER.fullmatch(path.name)) or (path / "state.json").exists():
        return path
    checkpoint = usual_folder(path.parent, "checkpoint", int(match[1]))
    if not looks_saved(checkpoint):
        raise _cannot_resume(path)
    # A script asks for the last of these to mean the newest state, which may be a later snapshot.
    is_last = int(match[1]) == max(_model_folders(run), default=None)
    return "auto" if is_last and path.parent.resolve() == run.resolve() else checkpoint


def _is_transformers_own(folder: Path) -> bool:
    return (folder / "training_args.bin").exists()


def _cannot_resume(folder: Path) -> CheckpointError:
    if _is_transformers_own(folder):
        return CheckpointError(
            f"{folder} was written by transformers' own Trainer, whose runs cannot go on here. "
            "Choose another output_dir; from_pretrained() can start the model from that folder."
        )
    step = folder.name.rpartition("-")[2]
    return CheckpointError(
        f"A run goes on from {folder} through checkpoints/step-{step} beside it, which is not "
        "there. Name another, or start from its weights with from_pretrained()."
    )
