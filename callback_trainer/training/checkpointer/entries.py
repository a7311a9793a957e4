"""Loading a checkpoint: to resume, to go back within a run, or for its weights alone."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from ...checkpoint.errors import CheckpointError
from ...checkpoint.folders import own_manifest
from ...checkpoint.format import Checkpoint
from ...checkpoint.manifest import verify
from ...checkpoint.serialization import Encoder, tensor_key, tensor_keys
from ...config.run_files import METRICS
from ...distributed.comm import Ranks
from ...distributed.dtensor import is_sharded
from ...errors import TrainingError
from ...export.read import load_exported_weights
from ...randomness import derive_seed, seed_everything
from ...run.checkpoints import resumable_folders, verify_checkpoint
from ..loop.update import drop_window
from ..model import in_training_mode
from ..parts import Parts
from ..stages import Stages
from . import checkpointer
from .user_state import comparable_config, state_holders, upgraded


def refuse_wrong_moment(trainer: Stages, method: str) -> None:
    parts = trainer._loop_parts
    if not parts.agenda.is_running and parts.accumulator.step is None:
        drop_window(parts)  # a step() by hand has left it open
    if not parts.accumulator.is_between_windows:
        raise TrainingError(
            f"{method}() was called while gradients are being gathered for an update. Call it "
            "between updates: in post-optimizer-step, post-log, post-evaluate or post-epoch."
        )
    if parts.recorder.scores is not None and parts.recorder.scores.is_in_batch:
        raise TrainingError(
            f"{method}() was called within an evaluation. Call it in post-evaluate."
        )


def load(trainer: Stages, path: Path) -> None:
    parts, path = trainer._loop_parts, path.absolute()
    checkpointer.finish(trainer)
    is_verified = parts.origin.take_verified(path)
    parts.ranks.on_main("verify", lambda: None if is_verified else verify_checkpoint(path))
    checkpoint, rank_then = _open(path, parts.ranks)
    shared, own = upgraded(checkpoint.shared), checkpoint.own
    parameters = parts.model.named_parameters()

    def read(encoded: Any) -> Any:
        return checkpoint.load(encoded, parts.device)

    # Whatever refuses the checkpoint does so before anything has changed.
    parts.model.weights.check_fits(checkpoint)
    parts.optimizers.check_fits(shared["optimizers"], parameters)
    if own["data"] is not None and parts.data.train is not None:
        parts.data.train.load_state_dict(read(own["data"]))
    trainer.report(f"{'Resuming from' if is_verified else 'Loading'} {path}")
    parts.data.note_loaded(shared["data_replaced_at"])
    if parts.config.seed is None:
        parts.data.reseed(shared["seed"])

    run = _run_that_saved(path, shared["run"], parts.run_folder)
    parts.state.load_state_dict(read(shared["progress"]))
    parts.state.note_best_checkpoint(_find(shared["best_checkpoint"], run, parts.run_folder))
    _compare_configs(trainer, read(shared["config"]), checkpoint.world_size)
    if parts.origin.has_had_run and not parts.agenda.is_running:
        parts.journal.postpone_loading(shared["history"], run / METRICS)
    else:
        parts.journal.load_state_dict(shared["history"], run / METRICS)
    parts.recorder.load_state_dict(read(shared["unlogged"]))
    parts.agenda.load_state_dict(shared["agenda"])
    parts.inbox.withdraw_requests()

    parts.model.load_state_dict(shared["switched"])  # first, as a change of mode can change weights
    parts.model.weights.load(checkpoint, parts.device)
    scored = {tensor_key(value) or "": name for name, value in shared["scored"].items()}
    like = {key: parameters[name] for key, name in scored.items() if name in parameters}
    parts.model.set_scored(checkpoint.load(shared["scored"], parts.device, like=like))
    optimizers = _read_optimizers(checkpoint, shared["optimizers"], parameters, parts)
    parts.optimizers.load_state_dict(optimizers, parameters)
    parts.precision.load_state_dict(read(shared["loss_scale"]))

    _restore_holder(trainer, "trainer", own["trainer"], parts, checkpoint)
    _restore_callbacks(trainer, checkpoint)
    if rank_then < checkpoint.world_size:
        parts.aside.load_state_dict(read(own["random"]))
    else:
        step = parts.state.global_step
        seed_everything(derive_seed(parts.data.seed, "rank", parts.ranks.data_rank, step))
    parts.aside.keep_present(parts.model.module)
    parts.origin.note_loaded(shared["started_from"])
    parts.saver.note_durable(parts.state.global_step)


def _open(path: Path, ranks: Ranks) -> tuple[Checkpoint, int]:
    """With the state of the rank that had this one's share of the data, and that rank's number."""
    checkpoint = Checkpoint(path, ranks.rank)
    tensor_size = checkpoint.shared.get("tensor_size", 1)
    if tensor_size == ranks.tensor_size:
        return checkpoint, ranks.rank
    return Checkpoint(path, ranks.data_rank * tensor_size), ranks.data_rank * tensor_size


def _run_that_saved(path: Path, then: str | None, own: Path) -> Path:
    """It may have been moved since, and a callback may have sent the checkpoint elsewhere."""
    if path.parent.name in ("checkpoints", "snapshots", "set-aside"):
        return path.parent.parent
    return Path(then) if then and Path(then).is_dir() else own


def _find(relative: str | None, *runs: Path) -> Path | None:
    places = [run / relative for run in runs] if relative else []
    return next((place for place in places if place.exists()), None)


def _compare_configs(trainer: Stages, before: dict[str, Any], processes: int) -> None:
    parts = trainer._loop_parts
    before = before | {"processes": processes}
    for key, value in (comparable_config(parts) | {"processes": parts.ranks.size}).items():
        if key in before and before[key] != value:
            trainer.report(f"{key} changed: {before[key]} -> {value}")
            if key in ("metric_for_best", "greater_is_better"):  # the old best is no yardstick
                parts.state.forget_best()


def _read_optimizers(
    checkpoint: Checkpoint, encoded: Any, parameters: Mapping[str, Tensor], parts: Parts
) -> Any:
    """A parameter's moments are sharded and laid out as it is."""
    like = {
        key: parameters[name]
        for optimizer in encoded.values()
        for name, state in optimizer["state"].items()
        if name in parameters
        for key in tensor_keys(state)
    }
    return checkpoint.load(encoded, parts.device, like=like)


def _restore_callbacks(trainer: Stages, checkpoint: Checkpoint) -> None:
    saved, ours = checkpoint.own["callbacks"], state_holders(trainer)
    for key in sorted(saved.keys() - ours.keys()):
        trainer.report(f"The checkpoint has state for {key}, which this run lacks.", "WARNING")
    for key, callback in ours.items():
        if key in saved:
            _restore_holder(
                callback, f"callbacks/{key}", saved[key], trainer._loop_parts, checkpoint
            )
        else:
            trainer.report(
                f"The checkpoint has no state for {key}, so it starts afresh.", "WARNING"
            )


def _restore_holder(
    holder: Any, path: str, encoded: Any, parts: Parts, checkpoint: Checkpoint
) -> None:
    """A tensor goes where the holder now keeps the one of that name, and is sharded as that is."""
    current = Encoder()
    current.encode(holder.state_dict(), path)
    saved = {re.sub(r"^rank-\d+/", "", key): key for key in tensor_keys(encoded)}
    present = {saved[name]: tensor for name, tensor in current.tensors.items() if name in saved}
    like = {key: tensor for key, tensor in present.items() if is_sharded(tensor)}
    devices = {key: tensor.device for key, tensor in present.items()}
    holder.load_state_dict(checkpoint.load(encoded, parts.device, like=like, devices=devices))


def load_weights(trainer: Stages, path: Path) -> None:
    parts, path = trainer._loop_parts, path.expanduser().absolute()
    refuse_wrong_moment(trainer, "load_weights")
    if not path.exists():
        raise CheckpointError(f"There is no {path}. Name a checkpoint's or an export's folder.")
    checkpointer.finish(trainer)
    is_ours = path.is_dir() and (own_manifest(path) or (path / "state.json").exists())
    kind = parts.ranks.on_main("verify", lambda: verify(path).kind if is_ours else "export")
    parts.optimizers.forget_training_weights()
    if kind == "export":
        with in_training_mode(parts.model.unwrapped):
            load_exported_weights(parts.model.unwrapped, path)
    else:
        checkpoint = Checkpoint(path, parts.ranks.rank)
        checkpoint.shared["model"] |= checkpoint.shared.get("scored", {})
        parts.model.weights.check_fits(checkpoint)
        with in_training_mode(parts.model.unwrapped):
            parts.model.weights.load(checkpoint, parts.device)
    parts.origin.note_weights_given()


def honour_resume(trainer: Stages) -> None:
    """Before a new trainer's model is used without training, which is what resumes otherwise."""
    parts, resume = trainer._loop_parts, trainer._loop_parts.config.resume
    if not parts.origin.is_blank or parts.state.global_step:
        return
    if isinstance(resume, Path):
        trainer.load(resume)
        parts.origin.note_loaded_for_use()
    elif resume == "auto" and resumable_folders(parts.run_folder):
        parts.notices.warn_once(
            f"This uses the model as it was built, although {parts.run_folder} has checkpoints. "
            "To use one of those, call load() or load_weights() first."
        )
