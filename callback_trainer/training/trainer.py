"""`Trainer`: every stage is a method, and every method fires callbacks.

The bookkeeping that must hold whatever a subclass or a callback does (weights of batches,
agreement between processes, random numbers) is in loop/guards.py, around these methods.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from .._compat.backward import backward
from .._compat.torch_modules import without_compilation
from ..checkpoint.manifest import Manifest
from ..config.registry import adapt_callback, register_trainer
from ..config.schema import TrainerConfig
from ..core.mixin import CallbackMixin
from ..core.stage import Guard
from ..core.wrapper import callback_wrapper
from ..data.loaders import make_loader
from ..distributed.kernels import settle_kernels
from ..metrics.best import Criterion
from ..optimization.factories import make_optimizer
from ..optimization.schedules import make_scheduler
from .control import Control
from .defaults import check_loss, model_loss, model_output
from .loop import guards, recompute, scoring, update
from .loop.run import Run
from .loop.step import all_gather, record, splittable
from .loop.weighing import default_weight
from .parts import Arguments, Parts
from .setup import assignments, build
from .setup.recipe import dump_recipe
from .splitting import split_rows
from .stages import overrides_of
from .state import TrainerState
from .tools.check import check_trainer
from .tools.learning_rate import LearningRateCurve, find_learning_rate
from .tools.summary import summary

T = TypeVar("T")


class Trainer(CallbackMixin):
    """Trains `model` on `train_data`. Override any stage, or add callbacks to it.

    Data is a map-style or iterable dataset, or a `DataLoader`. `optimizer` may be a function
    of the parameters, and `scheduler` a function of the optimizer.
    """

    name: ClassVar[str | tuple[str, ...] | None] = None
    """What recipes call this class. It is not inherited."""
    if TYPE_CHECKING:  # pyright lets a subclass narrow only what it has inferred
        config = TrainerConfig()
        """A subclass annotates this with its own config class."""
    else:
        config: TrainerConfig
    model: nn.Module
    """The model on its device, compiled if the config says so."""
    optimizer: Optimizer
    """The optimizer. If there are several, this stands for all of their parameter groups."""
    scheduler: Any
    """The learning-rate scheduler, or `None`. If there are several, a mapping by name."""
    train_dataloader: Any
    """The `DataLoader` that describes the training data. It can be replaced between epochs."""
    eval_dataloader: Any
    """The same for evaluation: a `DataLoader`, a dict of them by set, or `None`."""
    accelerator: Accelerator
    """What has connected the processes. The trainer applies precision itself."""
    device: torch.device
    """This process's device."""
    state: TrainerState
    """The run's counters and records."""
    control: Control
    """The flags by which a callback asks for a log, an evaluation, a save or the end."""
    tokenizer: Any = None
    """Exported with the model, if a subclass sets it."""
    training = True
    """False while evaluating and predicting."""
    rank: int
    """This process's number, from 0."""
    world_size: int
    """The number of processes."""
    _loop_parts: Parts
    _loop_session: Run | None = None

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
        arguments = Arguments(model, train_data, eval_data, optimizer, scheduler, collate_fn)
        build.start(self, config, arguments, callbacks)
        self.model = build.place_model(self, self.create_model())
        self.train_dataloader = build.loader_for(self, self.create_data("train"), "train")
        self.eval_dataloader = build.loader_for(self, self.create_data("eval"), "eval")
        build.build_optimizers(self)
        build.finish(self)

    # The loop

    @callback_wrapper
    def train(self) -> TrainerState:
        """The whole run. It goes on from the newest checkpoint, if there is one."""
        with guards.running(self) as loop:
            while loop.has_another_epoch():
                self.epoch()
        return self.state

    def resume(self) -> None:
        """In an override of `train`: resume now, so that the counters and weights are the run's.

        Otherwise the first of `super().train()`, `epoch()`, `iter_batches()` and `step()` does.
        """
        guards.running_loop(self)

    @callback_wrapper
    def epoch(self) -> None:
        """One pass over the data."""
        for batch in self.iter_batches():
            self.step(batch)

    @callback_wrapper
    @splittable
    def step(self, batch: Any) -> Tensor:
        """One micro-batch, already on the device."""
        loss = self.loss(batch)
        self._loop_parts.accumulator.note_last_loss(loss)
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
        backward(self._loop_parts.accumulator.scaled(loss), self._loop_parts.device)

    @callback_wrapper
    def optimizer_step(self) -> None:
        """Apply the gradients, which are final by now: averaged over the window, and clipped."""
        self._loop_parts.optimizers.step(closure=lambda: recompute.recompute_gradients(self))
        self._loop_parts.optimizers.advance_schedules()

    @callback_wrapper
    def active_optimizers(self) -> Collection[str]:
        """The names of the optimizers that the coming update steps, if they are in a dict."""
        return tuple(self._loop_parts.optimizers.by_name)

    def recompute_gradients(self) -> Tensor:
        """In `optimizer_step`: run the window's batches again, on the weights as they are now.

        It leaves final gradients, logs nothing, and returns the mean loss over all processes.
        """
        return recompute.recompute_gradients(self)

    def batch_weight(self, batch: Any) -> float | Tensor:
        """What the batch's loss is a mean over: examples, or the labels that the model counts."""
        return default_weight(self, batch)

    def split_batch(self, batch: Any, size: int) -> list[Any]:
        """For `micro_batch_size`: parts of at most `size` examples. By default, slices of rows."""
        return split_rows(batch, self._loop_parts.fetcher.examples_in(batch), size)

    def model_calls_per_batch(self) -> int | None:
        """How often `loss` calls the model, if that is the same for every batch on every process.

        A sharded model then needs fewer collectives. It counts only on the class that defines
        `loss`, or on a subclass of that.
        """
        return 1

    def iter_batches(self) -> Iterator[Any]:
        """The rest of the epoch. Between updates it logs, evaluates and saves what is due."""
        return guards.running_loop(self).batches()

    # Evaluating, predicting and logging

    @callback_wrapper
    def evaluate(self, data: Any = None) -> dict[str, float]:
        """The means of `eval_step` over `data`, else `eval_data`, each named `eval_<name>`.

        For a dict of sets, the names are `eval_<set>_<name>`.
        """
        return scoring.score(self, None if data is None else build.loader_for(self, data, "eval"))

    @callback_wrapper
    def eval_step(self, batch: Any) -> dict[str, Any]:
        """The batch's means by name, or torchmetrics objects that it has updated."""
        return {"loss": self.loss(batch)}

    def collect(self, /, **values: Any) -> None:
        """In `eval_step`: keep tensors or lists with an item per example, for `compute_metrics`."""
        self._loop_parts.evaluator.collect(values)

    @callback_wrapper
    def compute_metrics(self, collected: dict[str, Any]) -> dict[str, Any]:
        """Metrics of a whole set, from what all processes have collected, in the data's order."""
        return {}

    def metric_criterion(
        self, metric: str | None = None, greater_is_better: bool | None = None
    ) -> Criterion:
        """A metric with its direction, by the trainer's rule. By default, `metric_for_best`."""
        return self._loop_parts.evaluator.best.criterion(metric, greater_is_better)

    @callback_wrapper
    def predict(self, data: Any) -> Any:
        """The outputs of `predict_step` for all of `data`, joined in order, on every process."""
        guards.honour_resume(self)
        parts, source = self._loop_parts, build.prediction_source(self, data)
        return parts.evaluator.predict(self, source, parts.console.counting)

    @callback_wrapper
    def predict_step(self, batch: Any) -> Any:
        """The batch's outputs. By default the model's, for a dict or a batch's first item."""
        return model_output(self.model, batch)

    @callback_wrapper
    def log(self, metrics: dict[str, Any]) -> dict[str, Any]:
        """Write one record to the history, metrics.jsonl and the console."""
        self._loop_parts.logger.write(metrics)
        return metrics

    def record(self, name: str, value: Any) -> None:
        """Add a number to this step's log record or evaluation, which shows its weighted mean.

        It weighs as much as its batch, unless it is given as `Weighted(value, weight)`.
        """
        record(self._loop_parts, name, value)

    def report(self, message: str, level: str = "INFO", *, any_rank: bool = False) -> None:
        """Print a line above the progress bar and in train.log; by default, from rank 0 alone."""
        if any_rank or self.rank == 0:
            self._loop_parts.console.say(message, level)

    def gather(self, value: T) -> list[T]:
        """Every process's `value`, by rank. All processes must call it at the same point."""
        return self._loop_parts.ranks.gather("gather", value)

    def sum_over_processes(self, *numbers: float) -> list[float]:
        """The sum of each of a few numbers. In a large job this is far lighter than `gather`."""
        return [tally.sum for tally in self._loop_parts.ranks.tally("sum_over_processes", *numbers)]

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Every process's rows of `tensor`, joined by rank. Gradients flow back to each."""
        return all_gather(self._loop_parts, tensor, self.training)

    # Saving and loading

    @callback_wrapper
    def save(self, destination: Path | None = None) -> Path:
        """Write a checkpoint: all that resuming needs."""
        return self._loop_parts.checkpointer.save(self, "checkpoint", destination)

    @callback_wrapper
    def snapshot(self, destination: Path | None = None) -> Path:
        """Write a checkpoint of which only the newest is kept."""
        return self._loop_parts.checkpointer.save(self, "snapshot", destination)

    @callback_wrapper
    def export(self, destination: Path | None = None) -> Path:
        """Write the weights for use elsewhere."""
        parts = self._loop_parts

        def write(path: Path, label: Manifest) -> None:
            loader, dtype = self.train_dataloader, parts.config.export_dtype
            parts.model.exporter.write(path, label, self.tokenizer, loader, dtype)

        return parts.checkpointer.export(self, destination, write)

    @callback_wrapper
    def commit(self, path: Path, step: int, kind: str) -> Path:
        """`path` is now durable: record it, and remove the folders that it outdates."""
        self._loop_parts.checkpointer.remove_outdated(Path(path), step, kind)
        return path

    @callback_wrapper
    def load(self, path: Path) -> None:
        """Restore a checkpoint or a snapshot. Between updates, this takes the whole run back."""
        self._loop_parts.checkpointer.load(self, Path(path).absolute())

    @callback_wrapper
    def load_weights(self, path: Path) -> None:
        """Take the weights of a checkpoint or an export, and nothing else."""
        guards.refuse_wrong_moment(self, "load_weights")
        self._loop_parts.checkpointer.load_weights(self, Path(path).expanduser().absolute())
        self._loop_parts.optimizers.forget_training_weights()

    def check_same_run(self, checkpoint: str | os.PathLike[str]) -> None:
        """Refuse a checkpoint of another model, data or seed. All processes must call this."""
        self._loop_parts.identity.check_folder(Path(checkpoint))

    def finish_saving(self) -> None:
        """Wait for a save in the background, and commit it. All processes must call this."""
        self._loop_parts.checkpointer.finish(self)

    def state_dict(self) -> dict[str, Any]:
        """A subclass's own state, saved in checkpoints for each process."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""

    # Before a run

    def check(self) -> None:
        """Rehearse a few updates, a resume and an export, and raise if one of them goes wrong.

        It runs in a scratch folder, on one process, and leaves the trainer as it was.
        """
        check_trainer(self)

    def find_learning_rate(
        self, lowest: float = 1e-7, highest: float = 10.0, steps: int = 100
    ) -> LearningRateCurve:
        """Train briefly at a rising rate, and suggest one. It leaves the trainer as it was."""
        return find_learning_rate(self, lowest, highest, steps)

    def summary(self, depth: int = 2) -> str:
        """A table of the model's layers, down to that depth, with their parameters."""
        return summary(self.unwrapped_model, depth)

    # The parts

    @callback_wrapper
    def create_model(self) -> nn.Module | None:
        """The model, on any device. By default, the one that was passed in."""
        return self._loop_parts.arguments.model

    @callback_wrapper
    def parallelize(self, model: nn.Module, mesh: Any) -> None:
        """With `tensor_parallel`: split the layers in place. By default, by `model.tp_plan`."""
        from ..distributed.strategy.tensor_parallel import split_by_own_plan

        split_by_own_plan(model, mesh)

    @callback_wrapper
    def init_weights(self, model: nn.Module) -> None:
        """For a model from the meta device: give it values, now that it is placed and sharded."""

    def place_frozen(self, model: nn.Module) -> nn.Module:
        """Freeze a second model, such as a teacher, and place or shard it like `model`.

        It is never trained or saved. All processes must call this, once `model` is placed.
        """
        model.requires_grad_(False).eval()
        self._loop_parts.strategy.place_frozen(model)
        settle_kernels(model, self._loop_parts.notices.warn_once)
        return model

    @callback_wrapper
    def create_data(self, split: str) -> Any:
        """The data for "train" or "eval", or `None`. That for "eval" may be a dict of sets."""
        arguments = self._loop_parts.arguments
        return arguments.train_data if split == "train" else arguments.eval_data

    @callback_wrapper
    def create_dataloader(self, dataset: Any, split: str) -> DataLoader[Any]:
        """A loader that describes the batches. Data to predict on comes as "eval"."""
        parts = self._loop_parts
        collate_fn, pins = parts.arguments.collate_fn, parts.device.type == "cuda"
        return make_loader(dataset, split, self.config, parts.data.seed, collate_fn, pins)

    @callback_wrapper
    def create_optimizer(self) -> Any:
        """An optimizer, or a dict of them by name."""
        parts = self._loop_parts
        return make_optimizer(parts.arguments.optimizer, self.unwrapped_model, parts.config)

    @callback_wrapper
    def create_scheduler(self) -> Any:
        """A scheduler, a dict of them with the optimizers' names, or `None`."""
        parts = self._loop_parts
        given, optimizers = parts.arguments.scheduler, parts.optimizers.as_given()
        return make_scheduler(given, optimizers, parts.config, self.total_steps)

    # Where the run is

    @property
    def global_step(self) -> int:
        """Updates applied."""
        return self.state.global_step

    @property
    def run_folder(self) -> Path:
        """`config.output_dir`, which is never `None` once the trainer is built."""
        return self._loop_parts.run_folder

    @property
    def run_seed(self) -> int:
        """`config.seed`, or without one the seed that the run has taken. A resume keeps it."""
        return self._loop_parts.data.seed

    @property
    def is_running(self) -> bool:
        """Whether `train()` is under way, as opposed to a stage being called by hand."""
        return self._loop_session is not None

    @property
    def current_update(self) -> int:
        """The update being made, counted from 1; between updates, the latest."""
        return update.current_update(self._loop_parts)

    @property
    def total_steps(self) -> int | None:
        """The updates that the limits allow, if the data's length tells."""
        return self._loop_parts.length.total_steps()

    @property
    def steps_per_epoch(self) -> int | None:
        """The updates in one epoch, if the data's length tells."""
        return self._loop_parts.length.steps_per_epoch()

    @property
    def closes_window(self) -> bool:
        """Whether the current micro-batch is the last of its update."""
        return self._loop_parts.accumulator.closes_window

    @property
    def unwrapped_model(self) -> nn.Module:
        """The model without the wrapper that `compile` adds."""
        return without_compilation(self.model)

    @property
    def optimizers(self) -> dict[str, Optimizer]:
        """The optimizers by name. One that was not given in a dict is named "default"."""
        return assignments.FixedDict(self._loop_parts.optimizers.as_dict())

    @property
    def active(self) -> Collection[str]:
        """The names of the optimizers that this update steps. In an evaluation, all of them."""
        optimizers = self._loop_parts.optimizers
        return optimizers.active if self.training else tuple(optimizers.by_name)

    @property
    def data_rank(self) -> int:
        """Which share of the data this process reads. A tensor group reads one together."""
        return self._loop_parts.ranks.data_rank

    @property
    def data_size(self) -> int:
        """The number of shares: `world_size` over `tensor_parallel`."""
        return self._loop_parts.ranks.data_size

    @property
    def model_is_sharded(self) -> bool:
        """Whether each process holds only a part of the weights, and all take part in a pass."""
        return self._loop_parts.strategy.is_sharded

    @property
    def data_position(self) -> tuple[int, int]:
        """The epoch, and how many of its examples all processes together are done with."""
        source = self._loop_parts.data.train
        return self.state.epoch, source.samples_done if source else 0

    def on_host(self, tensor: Tensor) -> Tensor:
        """A tensor of the batch on the CPU. Unless a callback changed it, nothing is read back."""
        return self._loop_parts.fetcher.mover.on_host(tensor)

    def dump_config(self, path: str | os.PathLike[str] | None = None) -> str:
        """The recipe of this trainer as YAML, also written to `path` if that is given."""
        return dump_recipe(self, None if path is None else Path(path))

    def describe_callbacks(self) -> str:
        """A table of every event's callbacks, and the fast paths that they and overrides cost."""
        table = super().describe_callbacks()
        if not hasattr(self, "_loop_parts"):
            return table
        costs = overrides_of(self).costs(self.world_size > 1, self.model_is_sharded)
        return f"{table}\nTo serve callbacks and overrides, {'; '.join(costs)}." if costs else table

    def __call__(self) -> TrainerState:
        return self.train()

    if not TYPE_CHECKING:  # or type checkers would accept any attribute

        def __setattr__(self, name: str, value: Any) -> None:
            super().__setattr__(name, assignments.assign(self, name, value))

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.name = vars(cls).get("name")
        if cls.name is not None:
            register_trainer(cls, cls.name)

    @classmethod
    def _guard(cls, stage: str) -> Guard:
        return guards.guard_for(stage, super()._guard(stage))

    @classmethod
    def _adapt_callback(cls, given: Any) -> Any:
        return adapt_callback(given)
