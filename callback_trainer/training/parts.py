"""A trainer's parts, under one attribute so that a subclass's names cannot clash with them.

Nothing outside `training/` sees them. Each part is handed what it needs here, and none refers to
the trainer, which reference counting can therefore free.
"""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from ..config.schema import TrainerConfig
from ..data.splits import Fetcher, Splits
from ..distributed.comm import Ranks
from ..distributed.strategy import choose_strategy
from ..optimization.accumulator import Accumulator
from ..optimization.nonfinite import NonFiniteUpdates
from ..optimization.optimizers import Optimizers
from ..optimization.precision import Precision
from ..optimization.unused import UnusedGradients
from ..run.console import Console
from ..run.notices import Notices
from .batch_weight.weigher import Weigher
from .best_score import BestScore
from .blueprint import Blueprint
from .checkpointer import entries
from .checkpointer.checkpointer import Checkpointer
from .checkpointer.data_place import DataPlace
from .checkpointer.identity import RunIdentity
from .control import Control
from .evaluator import Evaluator
from .inbox import Inbox
from .isolation import Isolation
from .logger import Logger
from .model import Model, ModelSlot
from .overrides import Overrides
from .run_length import RunLength
from .splitting import PartSize
from .state import TrainerState
from .triggers import Triggers


class Arguments(NamedTuple):
    """What was passed to the constructor."""

    model: nn.Module | None
    train_data: Any
    eval_data: Any
    optimizer: Any
    scheduler: Any
    collate_fn: Any


class Parts:
    """The parts, wired to each other."""

    def __init__(
        self,
        config: TrainerConfig,
        arguments: Arguments,
        overrides: Overrides,
        device: torch.device,
        ranks: Ranks,
        seed: int,
    ) -> None:
        self.config, self.arguments, self.overrides = config, arguments, overrides
        self.device, self.ranks = device, ranks
        self.blueprint = Blueprint()
        self.console = Console(ranks.is_main, config.progress)
        self.notices = Notices(self.console, ranks.is_main)

        say = self.console.say  # from any rank

        self.state = state = TrainerState()
        self.logger = Logger(state, self.console, self.notices, ranks, device, config)
        self.recorder = self.logger.recorder
        self.triggers = Triggers(config, state)
        self.inbox = Inbox(Control(self.triggers), ranks)

        limits = {"train": config.limit_train_batches, "eval": config.limit_eval_batches}
        self.data = data = Splits(seed, config.iterable_sharding, ranks, self.notices.warn, limits)
        self.fetcher = Fetcher(device)
        self.length = RunLength(config, state, data, ranks)

        self.slot = slot = ModelSlot(ranks)
        self.isolation = Isolation(device)
        self.precision = Precision(config.mixed_precision, device)
        self.strategy = choose_strategy(config, ranks, device, self.precision.dtype)
        self.accumulator = Accumulator(
            config.gradient_accumulation_steps, self.strategy, self.precision, ranks
        )
        self.optimizers = optimizers = Optimizers(self.notices.say, config.scheduler_every)
        self.nonfinite = NonFiniteUpdates(self.notices.warn)
        self.unused_gradients = UnusedGradients()
        self.weigher = Weigher(self.fetcher, self.precision, ranks, device)
        self.training_size = PartSize(config.micro_batch_size, "training", say)

        self.evaluator = Evaluator(
            state=state,
            best=BestScore(config, state, data, optimizers, ranks, self.notices),
            part_size=PartSize(config.micro_batch_size, "evaluation", say),
            slot=slot,
            optimizers=optimizers,
            fetcher=self.fetcher,
            recorder=self.recorder,
            isolation=self.isolation,
            precision=self.precision,
            strategy=self.strategy,
            ranks=ranks,
        )
        self.place = DataPlace(config, data, ranks, device)
        self.identity = RunIdentity(config, slot, data, ranks)
        self.checkpointer = self._make_checkpointer()

    def _make_checkpointer(self) -> Checkpointer:
        """A checkpoint is these parts' states, which are restored in this order."""
        stateful = [
            self.identity,
            self.place,
            entries.Plain("progress", self.state),
            entries.Plain("length", self.length),
            entries.Plain("unlogged", self.recorder),
            entries.Plain("agenda", self.triggers),
            entries.Plain("batch_weight", self.weigher),
            entries.PerRank("part_size", self.training_size),
            entries.PerRank("eval_part_size", self.evaluator.part_size),
            entries.HistoryEntry(self.logger.journal),
            entries.ModelEntry(self.slot, self.device),
            entries.OptimizerEntry(self.optimizers, self.slot, self.device),
            entries.Plain("loss_scale", self.precision),
            entries.ScoresEntry(self.evaluator.best, self.slot, self.device),
        ]
        return Checkpointer(
            stateful,
            entries.RandomEntry(self.isolation, self.slot, self.data, self.ranks),
            config=self.config,
            state=self.state,
            triggers=self.triggers,
            slot=self.slot,
            ranks=self.ranks,
            device=self.device,
            notices=self.notices,
        )

    @property
    def model(self) -> Model:
        return self.slot.current

    @property
    def run_folder(self) -> Path:
        return self.checkpointer.run_folder
