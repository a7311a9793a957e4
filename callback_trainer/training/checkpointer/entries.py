"""The entries of a checkpoint, each of which saves and restores one part of the trainer.

docs/checkpoints.md describes the format.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch

from ...checkpoint.format import Checkpoint
from ...checkpoint.serialization import tensor_key, tensor_keys
from ...config.run_files import METRICS
from ...data.splits import Splits
from ...distributed.comm import Ranks
from ...optimization.optimizers import Optimizers
from ...randomness import CPU, derive_seed, seed_everything
from ...run.journal import Journal, read_records
from ..best_score import BestScore
from ..isolation import Isolation
from ..model import ModelSlot


class Captured(NamedTuple):
    """What one entry puts into a checkpoint, by key."""

    shared: Mapping[str, Any] = {}
    """The same on all processes, or sharded over them."""
    own: Mapping[str, Any] = {}
    """This process's alone."""


class Entry:
    """One part's share of a checkpoint. All processes call each method together."""

    def capture(self, is_best: bool) -> Captured:
        raise NotImplementedError

    def check(self, checkpoint: Checkpoint) -> None:
        """Refuse a checkpoint that does not fit. All entries check before any restores."""

    def restore(self, checkpoint: Checkpoint) -> None:
        raise NotImplementedError


class Stateful(Protocol):
    """A part with torch's pair of methods."""

    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> None: ...


class Plain(Entry):
    """A part whose `state_dict` is the same on all processes, and lives on the host."""

    def __init__(self, key: str, part: Stateful) -> None:
        self._key, self._part = key, part

    def capture(self, is_best: bool) -> Captured:
        return Captured({self._key: self._part.state_dict()})

    def restore(self, checkpoint: Checkpoint) -> None:
        self._part.load_state_dict(checkpoint.load(checkpoint.shared[self._key], CPU))


class PerRank(Plain):
    """The same for a state that differs between processes. It is `None` in earlier formats."""

    def capture(self, is_best: bool) -> Captured:
        return Captured(own={self._key: self._part.state_dict()})

    def restore(self, checkpoint: Checkpoint) -> None:
        self._part.load_state_dict(checkpoint.load(checkpoint.own.get(self._key), CPU))


def run_that_saved(checkpoint: Checkpoint) -> Path | None:
    """It may have been moved since, and a callback may have sent the checkpoint elsewhere."""
    if checkpoint.folder.parent.name in ("checkpoints", "snapshots", "set-aside"):
        return checkpoint.folder.parent.parent
    then = checkpoint.shared["run"]
    return Path(then) if then and Path(then).is_dir() else None


class HistoryEntry(Entry):
    """The last log record. The earlier ones are read from the run's metrics.jsonl."""

    def __init__(self, journal: Journal) -> None:
        self._journal, self._lines = journal, b""

    def capture(self, is_best: bool) -> Captured:
        return Captured({"history": self._journal.state_dict()})

    def check(self, checkpoint: Checkpoint) -> None:
        self._lines = read_records(Path(checkpoint.shared["run"]) / METRICS)

    def restore(self, checkpoint: Checkpoint) -> None:
        file, lines, self._lines = Path(checkpoint.shared["run"]) / METRICS, self._lines, b""
        self._journal.load_state_dict(checkpoint.shared["history"], file, lines)


class ModelEntry(Entry):
    """The weights, and the modes and frozen parts that training has switched."""

    def __init__(self, slot: ModelSlot, device: torch.device) -> None:
        self._slot, self._device = slot, device

    def capture(self, is_best: bool) -> Captured:
        model = self._slot.current
        return Captured(model.weights.capture() | {"switched": model.state_dict()})

    def check(self, checkpoint: Checkpoint) -> None:
        self._slot.current.weights.check_fits(checkpoint)

    def restore(self, checkpoint: Checkpoint) -> None:
        model = self._slot.current
        model.load_state_dict(checkpoint.shared["switched"])  # first: a mode can change weights
        model.weights.load(checkpoint, self._device)


class OptimizerEntry(Entry):
    """The optimizers and schedulers, with their state by parameter name."""

    def __init__(self, optimizers: Optimizers, slot: ModelSlot, device: torch.device) -> None:
        self._optimizers, self._slot, self._device = optimizers, slot, device

    def capture(self, is_best: bool) -> Captured:
        parameters = self._slot.current.named_parameters()
        return Captured({"optimizers": self._optimizers.state_dict(parameters)})

    def check(self, checkpoint: Checkpoint) -> None:
        parameters = self._slot.current.named_parameters()
        self._optimizers.check_fits(checkpoint.shared["optimizers"], parameters)

    def restore(self, checkpoint: Checkpoint) -> None:
        encoded, parameters = checkpoint.shared["optimizers"], self._slot.current.named_parameters()
        # A parameter's moments are sharded and laid out as it is.
        like = {
            key: parameters[name]
            for optimizer in encoded.values()
            for name, state in optimizer["state"].items()
            if name in parameters
            for key in tensor_keys(state)
        }
        state = checkpoint.load(encoded, self._device, like=like)
        self._optimizers.load_state_dict(state, parameters)


class ScoresEntry(Entry):
    """What the scores so far were measured by, and for a best checkpoint the scored weights."""

    def __init__(self, best: BestScore, slot: ModelSlot, device: torch.device) -> None:
        self._best, self._slot, self._device = best, slot, device

    def capture(self, is_best: bool) -> Captured:
        scored = self._best.scored_weights if is_best else {}
        return Captured({"yardstick": self._best.yardstick, "scored": scored})

    def restore(self, checkpoint: Checkpoint) -> None:
        scored, parameters = checkpoint.shared["scored"], self._slot.current.named_parameters()
        like = {tensor_key(v) or "": parameters[n] for n, v in scored.items() if n in parameters}
        self._best.scored_weights = checkpoint.load(scored, self._device, like=like)
        self._best.yardstick = checkpoint.load(checkpoint.shared["yardstick"], CPU)


class RandomEntry(Entry):
    """Training's generators, for each process."""

    def __init__(self, isolation: Isolation, slot: ModelSlot, data: Splits, ranks: Ranks) -> None:
        self._isolation, self._slot, self._data, self._ranks = isolation, slot, data, ranks

    def capture(self, is_best: bool) -> Captured:
        self._isolation.use_training_modes()
        generators, at_epoch_start = self._isolation.state_dict(), self._isolation.at_epoch_start
        return Captured(own={"random": generators, "random_at_epoch_start": at_epoch_start})

    def restore(self, checkpoint: Checkpoint) -> None:
        shared, own, data_rank = checkpoint.shared, checkpoint.own, self._ranks.data_rank
        if data_rank < checkpoint.world_size // shared.get("tensor_size", 1):
            self._isolation.load_state_dict(checkpoint.load(own["random"], CPU))
        else:  # the run had fewer processes
            step = shared["progress"]["global_step"]
            seed_everything(derive_seed(self._data.seed, "rank", data_rank, step))
        self._isolation.at_epoch_start = checkpoint.load(own.get("random_at_epoch_start"), CPU)
        self._isolation.keep_present(self._slot.current.module)
