"""A trainer's working parts, under one attribute so that a subclass's names cannot clash."""

from __future__ import annotations

import collections
import math
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..config.schema import TrainerConfig
from ..data.batches import IGNORED_LABEL, Mover, count_examples, leading_sizes
from ..data.feed import END, Feed
from ..distributed.ranks import Ranks
from ..distributed.replicated import Replicated
from ..errors import TrainingError
from ..metrics.meters import Meters, as_scalar
from ..metrics.records import plain_record
from ..optimization.precision import Precision
from ..run.console import Console
from .saving import Saver
from .state import TrainerState
from .window import Closed, Window

if TYPE_CHECKING:
    from .assembly import Given
    from .run.session import Session

_RESERVED = frozenset({"step", "epoch", "loss", "learning_rate"})


class Engine:
    """It never refers to its trainer outside `train()`, so reference counting frees both."""

    def __init__(
        self, config: TrainerConfig, given: Given, state: TrainerState, device: torch.device
    ) -> None:
        self.config, self.given, self.state, self.device = config, given, state, device
        self.ranks = Ranks()
        self.console = Console(self.ranks.is_main, config.progress)
        self.precision = Precision(config.mixed_precision, device)
        self.strategy = _strategy(config, self.ranks, device)
        size = config.gradient_accumulation_steps
        self.window = Window(size, self.strategy, self.precision, self.ranks)
        self.mover = Mover(device)
        self.saver = Saver(self.ranks)
        self.feeds: dict[str, Feed] = {}
        self.meters = Meters()
        self.running: Session | None = None

        self.recorded: list[tuple[str, Tensor | float]] | None = None
        """What `record` collects during a step, until the batch's weight is known."""
        self.fetched: int | None = None
        self.batch_is_list_of_examples = False
        self.first_label: int | None = None
        self.eval_weight: float | None = None
        self.update_in_progress = 0
        self.update_may_be_skipped = self.some_rank_may_ask = False
        self.backward_is_overridden = self.loop_is_overridden = False
        self.windows_closed = 0
        self.learning_rate: float | Tensor = 0.0
        """As the latest update used it."""
        self.in_epoch = False
        self.groups_before_epoch: int | None = None
        """How many parameter groups the optimizer had before this epoch's pre-epoch."""
        self.reached: collections.Counter[str] = collections.Counter()
        self.ran: collections.Counter[str] = collections.Counter()
        self.held: tuple[dict[str, Any], list[bool]] | None = None
        """The generators and module modes of training, while another stage borrows them."""
        self.built_with: dict[str, Any] = {}
        """Hyperparameters and frozen parts as this process set them, before any checkpoint."""
        self.verified: Path | None = None
        self.has_progress = False
        self.from_recipe: list[Any] = []

    @property
    def session(self) -> Session:
        if self.running is None:
            raise TrainingError(
                "epoch() and iter_batches() are parts of a run. Call train() instead."
            )
        return self.running

    @property
    def run_folder(self) -> Path:
        assert self.config.output_dir is not None
        return self.config.output_dir

    def steps_per_epoch(self) -> int | None:
        batches = self.feeds["train"].batches_per_epoch() if "train" in self.feeds else None
        return batches and math.ceil(batches / (self.window.size * self.ranks.size))

    def total_steps(self) -> int | None:
        epochs, per_epoch = self.config.epoch_limit, self.steps_per_epoch()
        limits = (self.config.max_steps, epochs and per_epoch and epochs * per_epoch)
        return min(filter(None, limits), default=None)

    def next_batch(self, feed: Feed) -> Any:
        batch = feed.next()
        if batch is END:
            return END
        count = self.fetched = feed.batch_samples
        self.batch_is_list_of_examples = (
            type(batch) in (list, tuple)
            and len(batch) == count
            and leading_sizes(batch)[:1] != [count]
        )
        return self.mover.move(batch)

    def default_weight(self, batch: Any) -> float:
        if self.first_label is not None and isinstance(batch, Mapping):
            labels = batch.get("labels")
            if isinstance(labels, Tensor) and labels.dim() == 2 and not labels.is_floating_point():
                return int(
                    (self.mover.on_host(labels)[:, self.first_label :] != IGNORED_LABEL).sum()
                )
        if self.batch_is_list_of_examples and isinstance(batch, list | tuple):
            return len(batch)
        return count_examples(batch, self.fetched)

    def note_loss(self, loss: Tensor) -> None:
        """Note a loss before its batch is counted. A step may call `backward` on several."""
        window, value = self.window, as_scalar("loss", loss)
        window.losses.append((value, window.batch_weight))
        self.meters.add("loss", value, window.batch_weight)
        if window.batch_counted:
            self.meters.add("loss", 0.0, -window.batch_weight)

    def note_window(self, closed: Closed) -> None:
        self.windows_closed += 1
        self.state.samples_seen += closed.samples
        self.update_may_be_skipped = closed.may_be_skipped and self.ranks.size > 1
        self.some_rank_may_ask = closed.may_ask
        if self.running is not None and self.running.flow.reads_data:
            self.has_progress = True
            self.feeds["train"].commit(closed.batches)

    def record(self, name: str, value: Any) -> None:
        if name in _RESERVED:
            raise TrainingError(f"The trainer logs {name!r} itself. Record under another name.")
        if self.recorded is None:
            self.meters.add_recorded(name, as_scalar(name, value), 0)
        else:
            self.recorded.append((name, as_scalar(name, value)))

    def write_record(self, metrics: Mapping[str, Any]) -> None:
        record = plain_record({"step": self.state.global_step, **metrics})
        self.state.remember(record)
        if self.running is not None:
            self.running.write_record(self.state.log_history[-1])
        self.console.show_record(record)


def _strategy(config: TrainerConfig, ranks: Ranks, device: torch.device) -> Replicated:
    if config.strategy == "fsdp" and ranks.size > 1:
        from ..distributed.sharded import Sharded

        return Sharded(ranks, device)
    return Replicated(ranks, device)
