"""A trainer's parts, under one attribute so that a subclass's names cannot clash with them.

Each part owns its state, and none refers to the trainer, which reference counting can free.
"""

import math
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from ..config.errors import ConfigError
from ..config.schema import TrainerConfig
from ..data.splits import Fetcher, Splits
from ..distributed.comm import Ranks
from ..distributed.strategy import choose_strategy
from ..metrics.recorder import Recorder
from ..optimization.accumulator import Accumulator
from ..optimization.optimizers import Optimizers
from ..optimization.precision import Precision
from ..run.console import Console
from ..run.journal import Journal
from ..run.notices import Notices
from .blueprint import Blueprint
from .checkpointer.origin import Origin
from .checkpointer.writer import Saver
from .control import Control, Inbox
from .isolation import Aside
from .model import Model, unwrapped
from .state import TrainerState
from .triggers import Agenda


class Arguments(NamedTuple):
    """What was passed to the constructor."""

    model: nn.Module | None
    train_data: Any
    eval_data: Any
    optimizer: Any
    scheduler: Any
    collate_fn: Any


class Parts:
    model: Model
    """Absent until `create_model` has returned."""

    def __init__(
        self,
        config: TrainerConfig,
        arguments: Arguments,
        device: torch.device,
        ranks: Ranks,
        seed: int,
    ) -> None:
        self.config, self.arguments, self.device, self.ranks = config, arguments, device, ranks
        self.console = Console(ranks.is_main, config.progress)
        self.notices = Notices(self.console, ranks.is_main)
        self.state = TrainerState()
        self.journal = Journal(self.state.history, self.notices.warn)
        self.recorder = Recorder(ranks)
        self.agenda = Agenda(config, self.state)
        self.inbox = Inbox(Control(self.agenda), ranks)
        self.data = Splits(seed, config.iterable_sharding, ranks, self.notices.warn)
        self.fetcher = Fetcher(device)
        self.precision = Precision(config.mixed_precision, device)
        self.strategy = choose_strategy(config, ranks, device, self.precision.dtype)
        self.accumulator = Accumulator(
            config.gradient_accumulation_steps, self.strategy, self.precision, ranks
        )
        self.optimizers = Optimizers(self.notices.say)
        self.aside = Aside(device)
        self.saver = Saver(ranks)
        self.origin = Origin()
        self.blueprint = Blueprint()

    def set_config(self, config: TrainerConfig) -> None:
        self.config = config

    def set_model(self, module: nn.Module, is_rebuilt: bool) -> None:
        self.model = Model(module, self.ranks, is_rebuilt)
        self._other_model: Model | None = None

    def replace_model(self, module: nn.Module) -> None:
        """The one before is kept, since a callback may swap another in just to evaluate it."""
        known = [
            m for m in (self.model, self._other_model) if m and m.unwrapped is unwrapped(module)
        ]
        model = known[0] if known else self.model.successor(module.to(self.device), self.ranks)
        model.wrap(module)
        if model is not self.model:
            self.model, self._other_model = model, self.model
            self.optimizers.note_change()

    def check_for_training(self) -> None:
        if self.ranks.size > 1 and not self.model.is_placed:
            raise ConfigError(
                "trainer.model was replaced, and the processes would train different models. "
                "Return it from create_model(), or from a post-create-model callback."
            )
        self.optimizers.check(self.model.unwrapped)

    @property
    def run_folder(self) -> Path:
        assert self.config.output_dir is not None
        return self.config.output_dir

    def steps_per_epoch(self) -> int | None:
        batches = self.data.train.batches_per_epoch() if self.data.train else None
        return batches and math.ceil(batches / (self.accumulator.size * self.ranks.data_size))

    def total_steps(self) -> int | None:
        epochs, per_epoch = self.config.epoch_limit, self.steps_per_epoch()
        limits = (self.config.max_steps, epochs and per_epoch and epochs * per_epoch)
        return min(filter(None, limits), default=None)
