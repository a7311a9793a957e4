"""Everything that a checkpoint holds. docs/checkpoints.md describes the format."""

from __future__ import annotations

import collections
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..checkpoint.errors import CheckpointError
from ..checkpoint.store import Contents
from ..checkpoint.tree import Encoder
from ..checkpoint.weights import model_state, plain_name
from ..randomness import random_state
from .optimizer_state import capture_optimizer

if TYPE_CHECKING:
    from .trainer import Trainer

PROGRESS = (
    "global_step",
    "epoch",
    "samples_seen",
    "skipped_updates",
    "epoch_start_step",
    "best_metric",
    "best_step",
)


def stateful_callbacks(trainer: Trainer) -> dict[str, Any]:
    """By class name and count within that class, so that adding another kind shifts no key."""
    found: dict[str, Any] = {}
    counts: collections.Counter[str] = collections.Counter()
    for registration in trainer._callback_plan.registrations:
        holder, named = registration.adapted, registration.given
        if holder is None:  # a callable object, or a bound method of one
            holder = named = getattr(registration.entry[1], "__self__", registration.entry[1])
        name = type(named).__name__
        if hasattr(holder, "state_for"):  # it serves several trainers, with a state for each
            holder = holder.state_for(trainer)
        if (
            holder is trainer
            or isinstance(holder, type)
            or any(holder is h for h in found.values())
        ):
            continue
        if hasattr(holder, "state_dict") != hasattr(holder, "load_state_dict"):
            raise CheckpointError(
                f"{name} needs both state_dict() and load_state_dict(), or neither."
            )
        if hasattr(holder, "state_dict"):
            counts[name] += 1
            found[f"{name}#{counts[name]}"] = holder
    return found


def own_state(trainer: Trainer) -> dict[str, Any]:
    """What may differ between processes."""
    engine = trainer._engine
    return {
        "trainer": trainer.state_dict(),
        "callbacks": {key: c.state_dict() for key, c in stateful_callbacks(trainer).items()},
        "random": engine.held[0] if engine.held else random_state(trainer.device),
        "data": engine.feeds["train"].state_dict() if "train" in engine.feeds else None,
    }


def check_storable(trainer: Trainer) -> None:
    """Fail now, not at the first save."""
    state = {"model": model_state(trainer.unwrapped_model), "optimizer": capture_optimizer(trainer)}
    for key, value in (state | own_state(trainer)).items():
        Encoder().encode(value, key)


def switches(trainer: Trainer) -> dict[str, dict[str, bool]]:
    """Which parameters train and which modules are in training mode: callbacks change both."""
    model, held = trainer.unwrapped_model, trainer._engine.held
    modules = dict(model.named_modules())
    modes = held[1] if held else [module.training for module in modules.values()]
    return {
        "requires_grad": {plain_name(n): p.requires_grad for n, p in model.named_parameters()},
        "training": dict(zip(map(plain_name, modules), modes, strict=False)),
    }


def capture(trainer: Trainer, best_checkpoint: Path | None) -> Contents:
    engine, state = trainer._engine, trainer.state
    at_start = engine.built_with.get("switches", {})
    progress = {key: getattr(state, key) for key in PROGRESS} | {
        "in_epoch": engine.in_epoch,
        "groups_before_epoch": engine.groups_before_epoch,
        "best_checkpoint": best_checkpoint and relative_to_run(best_checkpoint, engine.run_folder),
        "log_history": json.dumps(state.log_history),  # as text: far quicker to encode
        "unlogged": engine.meters.totals(engine.ranks),
        "learning_rate": float(engine.learning_rate),
    }
    shared = {
        "world_size": trainer.world_size,
        "config": comparable_config(trainer),
        "progress": progress,
        "model": model_state(trainer.unwrapped_model),
        "switched": {
            kind: {name: on for name, on in now.items() if at_start[kind].get(name, on) != on}
            for kind, now in switches(trainer).items()
            if at_start
        },
        "optimizer": capture_optimizer(trainer),
        "loss_scale": engine.precision.state_dict(),
    }
    return Contents.of(shared, own_state(trainer), trainer.rank)


def comparable_config(trainer: Trainer) -> dict[str, Any]:
    return trainer.config.model_dump(mode="json", exclude={"output_dir", "resume"}, fallback=repr)


def relative_to_run(path: Path, run: Path) -> str:
    path = path.absolute()
    return path.relative_to(run).as_posix() if path.is_relative_to(run) else str(path)
