"""Choosing the checkpoint to go on from, and restoring it."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic_core import from_json

from ..checkpoint.errors import CheckpointError, DamagedCheckpoint
from ..checkpoint.folders import looks_saved, own_manifest, saved_folders, set_aside, tidy
from ..checkpoint.manifest import verify
from ..checkpoint.store import Checkpoint
from ..checkpoint.tree import Encoder, is_sharded
from ..checkpoint.weights import check_model_fits, load_model, plain_name
from ..metrics.meters import Meters
from ..randomness import derive_seed, seed_everything, set_random_state
from .capture import PROGRESS, comparable_config, stateful_callbacks, switches
from .optimizer_state import check_optimizer_fits, restore_optimizer

if TYPE_CHECKING:
    from .trainer import Trainer


def resumable_folders(run: Path, redirected: Path | None = None) -> list[tuple[int, Path]]:
    """Checkpoints and snapshots with their steps, newest first."""
    found = [*saved_folders(run, "snapshot"), *saved_folders(run, "checkpoint")]
    if redirected and redirected.is_dir() and (manifest := own_manifest(redirected)):
        found.insert(0, (manifest.step, redirected))
    ours = [(step, path) for step, path in dict.fromkeys(found) if looks_saved(path)]
    return sorted(ours, key=lambda item: item[0])[::-1]


def choose_checkpoint(
    run: Path, resume: Any, redirected: Path | None, warn: Callable[[str], None]
) -> Path | None:
    """The verified checkpoint that `resume` asks for, or `None` to start afresh."""
    tidy(run)
    existing = resumable_folders(run, redirected)
    if resume == "auto":
        return _newest_whole(run, [path for _, path in existing], warn)
    path = None if resume is False else Path(resume).absolute()
    if path is not None:
        _verified(path)
    if existing and (path is None or not path.resolve().is_relative_to(run.resolve())):
        raise CheckpointError(
            f"{run} already holds checkpoints, the newest at step {existing[0][0]}. To go on with "
            "them set resume to auto; to start another run, choose another output_dir."
        )
    return path


def _newest_whole(run: Path, candidates: list[Path], warn: Callable[[str], None]) -> Path | None:
    damaged: dict[Path, str] = {}
    for path in candidates:
        try:
            return _verified(path)
        except DamagedCheckpoint as error:
            damaged[path] = str(error)
            warn(f"Cannot resume from {path.parent.name}/{path.name}: {error}")
    if damaged:
        raise CheckpointError(
            f"No checkpoint in {run} can be used: {' '.join(damaged.values())} Restore one from a "
            "copy, or start again in another output_dir."
        )
    return None


def set_aside_later_saves(run: Path, step: int, warn: Callable[[str], None]) -> None:
    """They are damaged or belong to a history that has been left, and would pass for newest."""
    for later_step, path in resumable_folders(run):
        if later_step > step:
            warn(f"{path} is later than this run's step {step}, and is now {set_aside(run, path)}.")


def _verified(path: Path) -> Path:
    if verify(path).kind == "export":
        raise CheckpointError(f"{path} is an export, which holds weights alone. Name a checkpoint.")
    return path


def restore(trainer: Trainer, path: Path) -> None:
    engine, path = trainer._engine, path.absolute()
    already_verified, engine.verified = engine.verified == path, None
    path = engine.ranks.on_main("verify", lambda: path if already_verified else _verified(path))
    checkpoint = Checkpoint(path, trainer.rank)
    check_model_fits(trainer.unwrapped_model, checkpoint)
    check_optimizer_fits(trainer, checkpoint)
    shared, own = checkpoint.shared, checkpoint.own

    def read(encoded: Any) -> Any:
        return checkpoint.load(encoded, trainer.device)

    if own["data"] is not None and "train" in engine.feeds:
        engine.feeds["train"].load_state_dict(read(own["data"]))
    trainer.report(f"Resuming from {path}")
    _restore_progress(trainer, read(shared["progress"]), path)
    _compare_configs(trainer, read(shared["config"]), checkpoint.world_size)
    load_model(trainer.unwrapped_model, checkpoint, trainer.device)
    _restore_switches(trainer, shared["switched"])
    restore_optimizer(trainer, checkpoint)
    engine.precision.load_state_dict(read(shared["loss_scale"]))
    _restore_holder(trainer, "trainer", own["trainer"], trainer, checkpoint)
    _restore_callbacks(trainer, checkpoint)
    if trainer.rank < checkpoint.world_size:
        set_random_state(read(own["random"]), trainer.device)
    else:
        seed_everything(derive_seed(trainer.config.seed, "rank", trainer.rank, trainer.global_step))


def _compare_configs(trainer: Trainer, before: dict[str, Any], processes: int) -> None:
    before = before | {"processes": processes}
    for key, value in (comparable_config(trainer) | {"processes": trainer.world_size}).items():
        if key in before and before[key] != value:
            trainer.report(f"{key} changed: {before[key]} -> {value}")
            if key in ("metric_for_best", "greater_is_better"):  # the old best is no yardstick
                trainer.state.best_metric = trainer.state.best_step = None


def _restore_progress(trainer: Trainer, progress: dict[str, Any], path: Path) -> None:
    engine, state = trainer._engine, trainer.state
    for key in PROGRESS:
        setattr(state, key, progress[key])
    state.log_history[:] = _parsed(progress["log_history"])
    # Relative to the run that saved it, which need not be the one that goes on.
    best = progress["best_checkpoint"]
    places = [run / best for run in (path.parent.parent, engine.run_folder)] if best else []
    state.best_checkpoint = next((place for place in places if place.exists()), None)
    engine.in_epoch, engine.has_progress = progress["in_epoch"], True
    engine.groups_before_epoch = progress.get("groups_before_epoch")
    engine.learning_rate = progress["learning_rate"]
    engine.meters = Meters(progress["unlogged"] if engine.ranks.is_main else None)
    trainer.control.requests &= {"stop", "pause"}


def _parsed(history: str) -> Any:
    """The one part of a resume that grows with the run, so it gets the quicker parser."""
    try:
        return from_json(history)
    except ValueError:  # it refuses text with half a surrogate pair, as odd file names have
        return json.loads(history)


def _restore_switches(trainer: Trainer, switched: dict[str, dict[str, bool]]) -> None:
    trainer._engine.built_with.setdefault("switches", switches(trainer))
    model = trainer.unwrapped_model
    for kind, parts in (
        ("requires_grad", model.named_parameters()),
        ("training", model.named_modules()),
    ):
        for name, part in parts:
            if plain_name(name) in switched.get(kind, ()):
                setattr(part, kind, switched[kind][plain_name(name)])


def _restore_callbacks(trainer: Trainer, checkpoint: Checkpoint) -> None:
    saved, ours = checkpoint.own["callbacks"], stateful_callbacks(trainer)
    for key in sorted(saved.keys() - ours.keys()):
        trainer.report(f"The checkpoint has state for {key}, which this run lacks.", "WARNING")
    for key, callback in ours.items():
        if key in saved:
            _restore_holder(callback, f"callbacks/{key}", saved[key], trainer, checkpoint)
        else:
            trainer.report(
                f"The checkpoint has no state for {key}, so it starts afresh.", "WARNING"
            )


def _restore_holder(
    holder: Any, path: str, encoded: Any, trainer: Trainer, checkpoint: Checkpoint
) -> None:
    """Tensors that the holder now keeps sharded are restored sharded."""
    current = Encoder()
    current.encode(holder.state_dict(), path)
    sharded = {key: tensor for key, tensor in current.tensors.items() if is_sharded(tensor)}
    like = sharded | {
        f"rank-{trainer.rank % checkpoint.world_size}/{k}": t for k, t in sharded.items()
    }
    holder.load_state_dict(checkpoint.load(encoded, trainer.device, like=like))
