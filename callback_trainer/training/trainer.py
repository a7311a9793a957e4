"""`Trainer`: every stage is a method, and every method fires callbacks.

The bookkeeping that must hold whatever a subclass or a callback does (weights of batches,
agreement between processes, random numbers) is in frames.py, around these methods.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from ..config.registry import adapt_callback, register_trainer
from ..config.schema import TrainerConfig
from ..core.mixin import CallbackMixin
from ..core.stage import Guard
from ..core.wrapper import callback_wrapper
from ..data.loaders import make_loader
from . import assembly, evaluation, resuming
from .engine import Engine
from .frames import frames_for
from .losses import check_loss, model_loss
from .optimizers import make_optimizer, make_scheduler
from .run.recipe import dump_recipe
from .state import Control, TrainerState

T = TypeVar("T")


class Trainer(CallbackMixin):
    """Trains `model` on `train_data`. Override any stage, or add callbacks to it.

    Data is a map-style or iterable dataset, or a `DataLoader`. `optimizer` may be a function
    of the parameters, and `scheduler` a function of the optimizer.
    """

    name: ClassVar[str | tuple[str, ...] | None] = None
    """What recipes call this class. It is not inherited."""
    config: TrainerConfig
    """A subclass annotates this with its own config class."""
    model: nn.Module
    optimizer: Optimizer
    scheduler: Any
    train_dataloader = assembly.LoaderAttribute("train")
    eval_dataloader = assembly.LoaderAttribute("eval")
    accelerator: Accelerator
    device: torch.device
    state: TrainerState
    control: Control
    tokenizer: Any = None
    """Exported with the model, if a subclass sets it."""
    training = True
    """False during evaluation."""
    rank: int
    world_size: int
    _engine: Engine

    def __init__(
        self,
        config: TrainerConfig | Mapping[str, Any] | None = None,
        *,
        model: nn.Module | None = None,
        train_data: Any = None,
        eval_data: Any = None,
        optimizer: Any = None,
        scheduler: Any = None,
        collate_fn: Any = None,
        callbacks: Iterable[Any] | None = None,
    ) -> None:
        given = assembly.Given(model, train_data, eval_data, optimizer, scheduler, collate_fn)
        assembly.start(self, config, given, () if callbacks is None else callbacks)
        self.model = assembly.place_model(self, self.create_model())
        self.train_dataloader = assembly.load_split(self, "train")
        self.eval_dataloader = assembly.load_split(self, "eval")
        self.optimizer = assembly.checked_optimizer(self, self.create_optimizer())
        self.scheduler = self.create_scheduler()
        assembly.finish(self)

    # The loop

    @callback_wrapper
    def train(self) -> TrainerState:
        """The whole run. It goes on from the newest checkpoint, if there is one."""
        flow = self._engine.session.begin()
        while flow.has_another_epoch():
            self.epoch()
        return self.state

    @callback_wrapper
    def epoch(self) -> None:
        """One pass over the data."""
        for batch in self.iter_batches():
            self.step(batch)

    @callback_wrapper
    def step(self, batch: Any) -> Tensor:
        """One micro-batch, already on the device."""
        loss = self.loss(batch)
        self.backward(loss)
        if self.closes_window:
            self.optimizer_step()
        return loss.detach()

    @callback_wrapper
    def loss(self, batch: Any) -> Tensor:
        """The batch's mean loss. By default, the `loss` of `model(**batch)`."""
        return model_loss(self.model, batch)

    @callback_wrapper
    def backward(self, loss: Tensor) -> None:
        """Add the gradients of an unscaled loss to the window, at its batch's weight."""
        check_loss(loss, needs_gradient=True)
        self._engine.window.scaled(loss).backward()

    @callback_wrapper
    def optimizer_step(self) -> None:
        """Apply the gradients, which are final by now: averaged over the window, and clipped."""
        self.optimizer.step()
        if self.scheduler is not None and not evaluation.follows_metric(self.scheduler):
            self.scheduler.step()

    def batch_weight(self, batch: Any) -> float | Tensor:
        """What the batch's mean loss is a mean over: examples, or a language model's labels."""
        return self._engine.default_weight(batch)

    def iter_batches(self) -> Iterator[Any]:
        """The rest of the epoch. Between updates it logs, evaluates and saves what is due."""
        return self._engine.session.flow.batches()

    # Evaluating and logging

    @callback_wrapper
    def evaluate(self) -> dict[str, float]:
        """The means of `eval_step` over all of `eval_data`, each named `eval_<name>`."""
        return evaluation.run(self)

    @callback_wrapper
    def eval_step(self, batch: Any) -> dict[str, Any]:
        """The batch's means, by name."""
        return {"loss": self.loss(batch)}

    @callback_wrapper
    def log(self, metrics: dict[str, Any]) -> dict[str, Any]:
        """Write one record to the history, metrics.jsonl and the console."""
        self._engine.write_record(metrics)
        return metrics

    def record(self, name: str, value: Any) -> None:
        """Add a number to the next log record or evaluation, which shows its weighted mean."""
        self._engine.record(name, value)

    def report(self, message: str, level: str = "INFO", *, any_rank: bool = False) -> None:
        """Print a line above the progress bar and in train.log; by default, from rank 0 alone."""
        if any_rank or self.rank == 0:
            self._engine.console.say(message, level)

    def gather(self, value: T) -> list[T]:
        """Every process's `value`, by rank. All processes must call it at the same point."""
        return self._engine.ranks.gather("gather", value)

    # Saving and loading

    @callback_wrapper
    def save(self, destination: Path | None = None) -> Path:
        """Write a checkpoint: all that resuming needs."""
        return self._engine.saver.save(self, "checkpoint", destination)

    @callback_wrapper
    def snapshot(self, destination: Path | None = None) -> Path:
        """Write a checkpoint of which only the newest is kept."""
        return self._engine.saver.save(self, "snapshot", destination)

    @callback_wrapper
    def export(self, destination: Path | None = None) -> Path:
        """Write the weights for use elsewhere."""
        return self._engine.saver.save(self, "export", destination)

    @callback_wrapper
    def commit(self, path: Path, step: int, kind: str) -> Path:
        """`path` is now durable: record it, and remove the folders that it outdates."""
        self._engine.saver.record_and_retain(self, Path(path), step, kind)
        return path

    @callback_wrapper
    def load(self, path: Path) -> None:
        """Restore a checkpoint or a snapshot."""
        resuming.restore(self, Path(path))

    def state_dict(self) -> dict[str, Any]:
        """A subclass's own state, saved in checkpoints for each process."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""

    # The parts

    @callback_wrapper
    def create_model(self) -> nn.Module | None:
        return self._engine.given.model

    @callback_wrapper
    def create_data(self, split: str) -> Any:
        """The data for "train" or "eval", or `None`."""
        given = self._engine.given
        return given.train_data if split == "train" else given.eval_data

    @callback_wrapper
    def create_dataloader(self, dataset: Any, split: str) -> DataLoader[Any]:
        return make_loader(dataset, split, self.config, self._engine.given.collate_fn)

    @callback_wrapper
    def create_optimizer(self) -> Optimizer:
        return make_optimizer(self._engine.given.optimizer, self.unwrapped_model, self.config)

    @callback_wrapper
    def create_scheduler(self) -> Any:
        given = self._engine.given.scheduler
        return make_scheduler(given, self.optimizer, self.config, self.total_steps)

    # Where the run is

    @property
    def global_step(self) -> int:
        """Updates applied."""
        return self.state.global_step

    @property
    def run_folder(self) -> Path:
        """`config.output_dir`, which is never `None` once the trainer is built."""
        return self._engine.run_folder

    @property
    def is_running(self) -> bool:
        """Whether `train()` is under way, as opposed to a stage being called by hand."""
        return self._engine.running is not None

    @property
    def current_update(self) -> int:
        """The update being made, counted from 1; between updates, the latest."""
        return self._engine.update_in_progress or self.state.global_step

    @property
    def total_steps(self) -> int | None:
        """The updates that the limits allow, if the data's length tells."""
        return self._engine.total_steps()

    @property
    def steps_per_epoch(self) -> int | None:
        return self._engine.steps_per_epoch()

    @property
    def closes_window(self) -> bool:
        """Whether the current micro-batch is the last of its update."""
        window = self._engine.window
        return window.closing and window.depth == 1

    @property
    def unwrapped_model(self) -> nn.Module:
        """The model without the wrapper that `compile` adds."""
        model = self.model
        return model.get_submodule("_orig_mod") if "_orig_mod" in model._modules else model

    def on_host(self, tensor: Tensor) -> Tensor:
        """A tensor of the batch on the CPU. Unless a callback changed it, nothing is read back."""
        return self._engine.mover.on_host(tensor)

    def dump_config(self, path: str | os.PathLike[str] | None = None) -> str:
        """The recipe of this trainer as YAML, also written to `path` if that is given."""
        return dump_recipe(self, None if path is None else Path(path))

    def __call__(self) -> TrainerState:
        return self.train()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.name = vars(cls).get("name")
        if cls.name is not None:
            register_trainer(cls, cls.name)

    @classmethod
    def _guard(cls, stage: str) -> Guard:
        return frames_for(stage, super()._guard(stage))

    @classmethod
    def _adapt_callback(cls, given: Any) -> Any:
        return adapt_callback(given)
