"""A checkpoint is the parts' states. docs/checkpoints.md describes the format."""

import collections
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...checkpoint.errors import CheckpointError
from ...checkpoint.format import Contents
from ...checkpoint.serialization import Encoder
from ...metrics.best import greater_is_better
from ...optimization.optimizers import ONLY
from ...run.checkpoints import relative_to_run
from ..parts import Parts
from ..stages import Stages
from ..triggers import Epoch


def callback_objects(trainer: Stages) -> Iterator[tuple[str, Any]]:
    """For each registration, the name of its class and the object that has its state."""
    for registration in trainer._callback_plan.registrations:
        holder, named = registration.adapted, registration.given
        if holder is None:  # a callable object, or a bound method of one
            holder = named = getattr(registration.entry[1], "__self__", registration.entry[1])
        if hasattr(holder, "state_for"):  # it serves several trainers, with a state for each
            holder = holder.state_for(trainer)
        if holder is not trainer and not isinstance(holder, type):
            yield type(named).__name__, holder


def state_holders(trainer: Stages) -> dict[str, Any]:
    """Callbacks by class name and count within that class, so that another kind shifts no key."""
    found: dict[str, Any] = {}
    counts: collections.Counter[str] = collections.Counter()
    for name, holder in callback_objects(trainer):
        if any(holder is other for other in found.values()):
            continue
        if hasattr(holder, "state_dict") != hasattr(holder, "load_state_dict"):
            raise CheckpointError(
                f"{name} needs both state_dict() and load_state_dict(), or neither."
            )
        if hasattr(holder, "state_dict"):
            counts[name] += 1
            found[f"{name}#{counts[name]}"] = holder
    return found


def _own_state(trainer: Stages) -> dict[str, Any]:
    """What may differ between processes."""
    parts = trainer._loop_parts
    return {
        "trainer": trainer.state_dict(),
        "callbacks": {key: holder.state_dict() for key, holder in state_holders(trainer).items()},
        "random": parts.aside.state_dict(),
        "data": parts.data.train and parts.data.train.state_dict(),
    }


def capture(trainer: Stages, best_checkpoint: Path | None, is_best: bool) -> Contents:
    parts = trainer._loop_parts
    parts.aside.use_training_modes()
    shared = {
        "world_size": parts.ranks.size,
        "tensor_size": parts.ranks.tensor_size,
        "config": comparable_config(parts),
        "run": str(parts.run_folder.absolute()),
        "started_from": parts.origin.started_from,
        "seed": parts.data.seed,
        "data_replaced_at": parts.data.replaced_at,
        "progress": parts.state.state_dict(),
        "best_checkpoint": best_checkpoint and relative_to_run(best_checkpoint, parts.run_folder),
        "agenda": parts.agenda.state_dict(),
        "history": parts.journal.state_dict(),
        "unlogged": parts.recorder.state_dict(),
        **parts.model.weights.capture(),
        "switched": parts.model.state_dict(),
        "scored": parts.model.scored if is_best else {},
        "optimizers": parts.optimizers.state_dict(parts.model.named_parameters()),
        "loss_scale": parts.precision.state_dict(),
    }
    return Contents.of(shared, _own_state(trainer), parts.ranks.rank)


def check_storable(trainer: Stages) -> None:
    """Fail now, not at the first save."""
    parts = trainer._loop_parts
    state = parts.model.weights.capture()
    state["optimizers"] = parts.optimizers.state_dict(parts.model.named_parameters())

    def encode() -> None:
        for key, value in (state | _own_state(trainer)).items():
            Encoder().encode(value, key)

    parts.ranks.on_each("storable state", encode)


def comparable_config(parts: Parts) -> dict[str, Any]:
    config = parts.config
    values = config.model_dump(mode="json", exclude={"output_dir", "resume"}, fallback=repr)
    return values | {"greater_is_better": greater_is_better(config)}


def upgraded(shared: dict[str, Any]) -> dict[str, Any]:
    """The still encoded state.json of format version 1, as version 2 has it."""
    if "agenda" in shared:
        return shared
    progress = shared["progress"]
    records = json.loads(progress["log_history"])
    latest = {key: value for record in records for key, value in record.items()}
    epoch = Epoch.OPEN if progress["in_epoch"] else Epoch.NOT_BEGUN
    optimizer = shared["optimizer"] | {
        "updates": progress["global_step"],
        "rate": progress["learning_rate"],
        "groups_before_epoch": progress.get("groups_before_epoch"),
        "replaced": False,
        "scheduler_replaced": False,
        "kernels": {},
        "scheduler_built_with": {},
    }
    return shared | {
        "run": None,
        "started_from": None,
        "data_replaced_at": None,
        "seed": shared["config"]["seed"],
        "best_checkpoint": progress["best_checkpoint"],
        "agenda": {"epoch": epoch.value, "wanted": [], "done": []},
        "history": {
            "last": json.dumps(records[-1] if records else None),
            "latest": json.dumps(latest),
            "lines": "".join(f"{json.dumps(record)}\n" for record in records),
        },
        "unlogged": progress["unlogged"],
        "scored": {},
        "optimizers": {ONLY: optimizer},
    }
