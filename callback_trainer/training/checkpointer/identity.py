"""Which run a checkpoint belongs to, so that no run is ever taken for another."""

import json
import math
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...checkpoint.errors import CheckpointError
from ...checkpoint.format import Checkpoint, read_shared
from ...checkpoint.model_description import model_difference
from ...config.schema import TrainerConfig
from ...core.errors import first_few
from ...data.fingerprint import difference
from ...data.splits import Splits
from ...distributed.comm import Ranks
from ...run.checkpoints import newest_shared_state
from ..best_score import sets_difference
from ..model import ModelSlot
from ..state import TrainerState
from .entries import Captured, Entry

Identity = dict[str, Any]
_SUBJECTS = {
    "model": "The model",
    "train_data": "The training data",
    "eval_data": "The evaluation data",
    "seed": "The seed",
}
_NEW_RUN = "For a new run, choose another output_dir"


class RunIdentity(Entry):
    """The model, data, seed and settings that a program began to train with, and the run's id.

    What the program changes later, it will change again when it is started again.
    """

    def __init__(self, config: TrainerConfig, slot: ModelSlot, data: Splits, ranks: Ranks) -> None:
        self._config, self._slot, self._data, self._ranks = config, slot, data, ranks
        self.run_id: str = ranks.on_main("the run's id", lambda: uuid.uuid4().hex)
        self._at_start: Identity | None = None
        self._loaded: tuple[Path, Identity] | None = None
        self._was_used_before_training = False

    def _own(self) -> Identity:
        """A collective."""
        if self._at_start is not None:
            return self._at_start
        train, sets = self._data.train, self._data.evaluation
        return {
            "model": self._slot.current.description,
            "train_data": train and train.fingerprint(),
            "eval_data": {name: source.fingerprint() for name, source in sets.items()},
            "seed": self._config.seed,
            "settings": {},
            "used_before_training": self._was_used_before_training,
        }

    def begin_training(self, settings: dict[str, Any]) -> None:
        """`settings` are those that bear on the result."""
        if self._at_start is None:
            self._at_start = self._own() | {"settings": json.loads(json.dumps(settings))}

    # In a checkpoint

    def capture(self, is_best: bool) -> Captured:
        has_only_loaded = self._at_start is None and self._loaded is not None
        identity = self._loaded[1] if self._loaded and has_only_loaded else self._own()
        return Captured({"run_id": self.run_id, "identity": json.dumps(identity)})

    def check(self, checkpoint: Checkpoint) -> None:
        then, has_begun = _identity_in(checkpoint.shared), self._at_start is not None
        if has_begun and checkpoint.shared["run_id"] == self.run_id:
            return
        # A trainer may load only to evaluate, so the rest waits until it trains.
        aspects = tuple(_SUBJECTS) if has_begun else ("model", "train_data")
        self._refuse_another_run(checkpoint.folder, then, aspects)

    def restore(self, checkpoint: Checkpoint) -> None:
        is_own = self._at_start is not None and checkpoint.shared["run_id"] == self.run_id
        self.run_id = checkpoint.shared["run_id"] or self.run_id
        then = _identity_in(checkpoint.shared)
        if not is_own:
            self._loaded = None if then is None else (checkpoint.folder, then)

    # Refusals

    def check_folder(self, checkpoint: Path) -> None:
        then = self._ranks.on_main(
            "a run's identity", lambda: _identity_in(read_shared(checkpoint))
        )
        self._refuse_another_run(checkpoint, then, tuple(_SUBJECTS))

    def _refuse_another_run(
        self, folder: Path, then: Identity | None, aspects: tuple[str, ...]
    ) -> None:
        allowed = set(self._config.allow_changes)
        if isinstance(self._config.resume, Path):  # branching off with another seed is its purpose
            allowed.add("seed")
        found = {a: text for a, text in self._differences(then).items() if a in aspects}
        if found.keys() <= allowed:
            return
        hint = " If it is the same data, give the dataset a `fingerprint` attribute."
        raise CheckpointError(
            f"{folder} is a checkpoint of another run. {' '.join(found.values())} {_NEW_RUN}; "
            "load_weights() can start it from these weights. To go on with this run all the same, "
            f"set `allow_changes: [{', '.join(found)}]`."
            + (hint if any("data" in aspect for aspect in found) else "")
        )

    def _differences(self, then: Identity | None) -> dict[str, str]:
        """By aspect, as the main process sees them. Formats 1 and 2 have no identity."""
        if then is None:
            return {}
        now = self._own()
        return self._ranks.on_main("a run's identity", lambda: _compare(then, now))

    def check_loaded(self, state: TrainerState, is_over: bool) -> None:
        """Before training from what was loaded. `is_over` says that no update is left to make."""
        if self._loaded is None:
            return
        folder, then = self._loaded
        self._refuse_another_run(folder, then, tuple(_SUBJECTS))
        if not is_over:
            self._loaded = None
            return
        changes = [*self._differences(then).values()]
        before, now = then["settings"], self._own()["settings"]
        keys = [k for k in now if k in before and before[k] != now[k] and self._matters(k, state)]
        if _global_batch(before) == _global_batch(now):
            keys = [key for key in keys if key not in ("batch_size", "gradient_accumulation_steps")]
        if keys:
            listed = [f"{key} was {before[key]}, and is {now[key]}" for key in keys]
            changes.append(f"Its {first_few(listed, '; its ')}.")
        if changes:
            raise CheckpointError(
                f"The run in {folder.parent.parent} has finished, at step {state.global_step}, so "
                f"train() would give its result for other settings. {' '.join(changes)} "
                f"{_NEW_RUN}; to go on with this one, raise epochs or max_steps."
            )

    def _matters(self, key: str, state: TrainerState) -> bool:
        """Another limit changes the result only if the run has gone past it."""
        config = self._config
        if key == "max_steps":
            return config.max_steps is not None and state.global_step > config.max_steps
        if key == "epochs":
            begun = state.epoch + (state.global_step > state.epoch_start_step)
            return config.epoch_limit is not None and begun > config.epoch_limit
        return key != "processes"

    def refuse_foreign_folder(self, run: Path, is_blank: bool = False) -> None:
        """Before writing to `run`. A trainer that has not trained yet may still resume from it."""
        folder, shared = self._ranks.on_main("the run folder", lambda: newest_shared_state(run))
        if folder is None or shared.get("run_id") in (None, self.run_id):
            return
        if not is_blank:
            raise CheckpointError(
                f"{run} holds the checkpoints of another run than the one that this trainer has "
                "trained or loaded, and they would be replaced. Choose another output_dir."
            )
        self._refuse_another_run(folder, _identity_in(shared), tuple(_SUBJECTS))

    def refuse_untrained_use(self, run: Path, warn: Callable[[str], None]) -> None:
        """A new trainer is about to evaluate, predict or save, and has not resumed from `run`."""
        if self._was_used_before_training:
            return
        folder, shared = self._ranks.on_main("the run folder", lambda: newest_shared_state(run))
        then = _identity_in(shared)
        # If the run's own program did the same, this is that program started again.
        if folder is not None and not (then and then["used_before_training"]):
            message = (
                f"{run} holds a trained run, but this trainer has the model as it was built. For "
                f"the trained one, first call train(), or load_weights({str(folder)!r}). For the "
                "untrained one, choose another output_dir."
            )
            if then is not None:
                raise CheckpointError(message)
            warn(message)  # formats 1 and 2 cannot tell, and their runs must go on
        self._was_used_before_training = True


def _identity_in(shared: dict[str, Any]) -> Identity | None:
    return json.loads(shared.get("identity") or "null")  # type: ignore[no-any-return]


def _compare(then: Identity, now: Identity) -> dict[str, str]:
    has_data = then["train_data"] and now["train_data"]
    seeds = then["seed"], now["seed"]
    found = {
        "model": model_difference(then["model"], now["model"]),
        "train_data": has_data and difference(then["train_data"], now["train_data"]),
        "eval_data": sets_difference(then["eval_data"], now["eval_data"]),
        "seed": seeds[0] != seeds[1] and "was {}, and is {}".format(*seeds),
    }
    return {aspect: f"{_SUBJECTS[aspect]} {words}." for aspect, words in found.items() if words}


def _global_batch(settings: dict[str, Any]) -> int:
    """A requeued job may have other processes, and its program may adapt the batch to them."""
    keys = "batch_size", "gradient_accumulation_steps", "processes"
    return math.prod(settings.get(key, 1) for key in keys)
