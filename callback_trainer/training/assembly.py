"""The steps of `Trainer.__init__` that are not stages: checking and wiring the parts."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from pydantic import ValidationError
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from ..config.callback_specs import build_callback
from ..config.errors import ConfigError, explain
from ..config.recipes import config_class_of
from ..config.run_files import fresh_name
from ..config.schema import TrainerConfig
from ..core.errors import CallbackError
from ..core.wrapper import is_overridden
from ..data.batches import first_counted_label
from ..data.indexed import IndexedFeed
from ..data.stream import StreamFeed, has_own_iteration
from ..distributed import runtime
from ..randomness import derive_seed, seed_everything
from . import evaluation
from .engine import Engine
from .hooks import attach_hooks
from .optimizer_state import hyperparameters
from .optimizers import check_optimizer, is_changed, needs_closure
from .state import Control, TrainerState

if TYPE_CHECKING:
    from .trainer import Trainer


_FIXED = (
    *("batch_size", "gradient_accumulation_steps", "shuffle", "num_workers", "iterable_sharding"),
    *("optimizer", "fused_optimizer", "learning_rate", "weight_decay", "scheduler", "warmup_steps"),
    *("seed", "device", "mixed_precision", "compile", "strategy", "hooks", "callbacks"),
)
"""The keys from which parts are built."""


class Given(NamedTuple):
    model: nn.Module | None
    train_data: Any
    eval_data: Any
    optimizer: Any
    scheduler: Any
    collate_fn: Any


def own_config(trainer: Trainer, config: Any) -> TrainerConfig:
    """A config of the trainer's class that it may change without changing the caller's."""
    cls = config_class_of(type(trainer))
    if isinstance(config, cls):
        return config.model_copy()
    if isinstance(config, TrainerConfig):
        config = {key: getattr(config, key) for key in config.model_fields_set}
    if not isinstance(config, Mapping | None):
        raise ConfigError(
            f"A trainer's first argument is its {cls.__name__}, not a {type(config).__name__}. "
            "Pass the model as model=..., and a recipe to build_trainer()."
        )
    try:
        return cls.model_validate(dict(config or {}))
    except ValidationError as error:
        raise explain(error) from None


def start(trainer: Trainer, config: Any, given: Given, callbacks: Iterable[Any]) -> None:
    config = trainer.config = own_config(trainer, config)
    runtime.adopt_launcher_settings(config)
    trainer.device = runtime.choose_device(config.device)
    trainer.accelerator = runtime.connect(trainer.device)
    trainer.state, trainer.control = TrainerState(), Control()
    engine = trainer._engine = Engine(config, given, trainer.state, trainer.device)
    trainer.rank, trainer.world_size = engine.ranks.rank, engine.ranks.size
    fresh = Path("runs", fresh_name())
    config.output_dir = engine.ranks.on_main("init", (config.output_dir or fresh).absolute)
    seed_everything(config.seed)
    if not isinstance(callbacks, Iterable):
        raise CallbackError(
            f"`callbacks` takes a list, as in callbacks=[{type(callbacks).__name__}()]."
        )
    for entry in map(build_callback, config.callbacks):
        _add(trainer, entry)
        engine.from_recipe.append(entry)
    for entry in callbacks:
        _add(trainer, entry)


def _add(trainer: Trainer, entry: Any) -> None:
    trainer.add_callback(entry)
    for callback in trainer._callback_plan.registrations[-1].callbacks:
        if callback.event in ("pre-init", "around-init"):
            raise CallbackError(
                f"{callback} is on {callback.event}, which has passed by the time the constructor "
                f"sees it. Put it in {type(trainer).__name__}'s class-level `callbacks` list."
            )


def _checked_model(trainer: Trainer, model: Any) -> nn.Module:
    if not isinstance(model, nn.Module):
        found = "no model" if model is None else f"a {type(model).__name__} for a model"
        raise ConfigError(
            f"{type(trainer).__name__} has {found}. Pass an nn.Module as model=..., or return one "
            "from create_model()."
        )
    if isinstance(model, nn.parallel.DistributedDataParallel):
        raise ConfigError(
            "The trainer synchronises gradients itself. Pass the DDP model's .module."
        )
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise ConfigError("The model has lazy layers of no size yet. Call it on one batch first.")
    return model


def place_model(trainer: Trainer, created: Any) -> nn.Module:
    engine, model = trainer._engine, _checked_model(trainer, created)
    engine.precision.check_model(model)
    engine.strategy.place(model, engine.given.optimizer, engine.window.make_room)
    engine.window.parameters = model.parameters
    engine.first_label = first_counted_label(model)
    backend = trainer.config.compile
    if isinstance(backend, str) and backend not in torch.compiler.list_backends(exclude_tags=()):
        raise ConfigError(
            f"compile takes true, false or a backend such as inductor, not {backend!r}."
        )
    if not backend:
        return model
    compiled: Any = torch.compile(model, backend="inductor" if backend is True else backend)
    return compiled  # type: ignore[no-any-return]


def load_split(trainer: Trainer, split: str) -> DataLoader[Any] | None:
    data = trainer.create_data(split)
    if data is None:
        return None
    _refuse_empty(data, split)
    loader = trainer.create_dataloader(data, split)
    if not isinstance(loader, DataLoader):
        raise ConfigError(f"create_dataloader() must give a DataLoader, not {loader!r}.")
    return loader


class LoaderAttribute:
    """A trainer's loader. Setting it sets the feed that the loop reads from."""

    def __init__(self, split: str) -> None:
        self._split = split

    def __get__(self, trainer: Trainer | None, cls: type | None = None) -> DataLoader[Any] | None:
        feed = trainer._engine.feeds.get(self._split) if trainer is not None else None
        return None if feed is None else feed.loader

    def __set__(self, trainer: Trainer, loader: DataLoader[Any] | None) -> None:
        engine, split = trainer._engine, self._split
        if split == "train" and engine.running is not None and engine.running.flow.reads_data:
            raise ConfigError(
                "train_dataloader cannot change within an epoch. Set it in pre-epoch."
            )
        engine.feeds.pop(split, None)
        if loader is not None:
            streams = isinstance(loader.dataset, IterableDataset) or has_own_iteration(loader)
            feed = (StreamFeed if streams else IndexedFeed)(
                loader, split, trainer.config, engine.ranks
            )
            if feed.batches_per_epoch() == 0:
                raise ConfigError(f"The {split} loader gives no batch. Unset its drop_last.")
            engine.feeds[split] = feed


def _refuse_empty(data: Any, split: str) -> None:
    dataset = data.dataset if isinstance(data, DataLoader) else data
    if hasattr(dataset, "__len__") and len(dataset) == 0:
        other = "" if split == "train" else ", or leave it out"
        raise ConfigError(f"{split}_data is empty. Give it at least one example{other}.")


def checked_optimizer(trainer: Trainer, optimizer: Any) -> Any:
    check_optimizer(optimizer, None, trainer.model)
    if needs_closure(optimizer) and not is_overridden(type(trainer), "optimizer_step"):
        raise ConfigError(
            f"{type(optimizer).__name__}.step() needs a closure. Override optimizer_step() to give "
            "it one, or choose another optimizer."
        )
    return optimizer


def finish(trainer: Trainer) -> None:
    check_optimizer(trainer.optimizer, trainer.scheduler, trainer.model)
    engine, cls = trainer._engine, type(trainer)
    engine.backward_is_overridden = is_overridden(cls, "backward")
    engine.loop_is_overridden = any(
        is_overridden(cls, s) for s in ("epoch", "step", "optimizer_step")
    )
    engine.built_with["optimizer"] = hyperparameters(trainer.optimizer)
    engine.built_with["config"] = {key: getattr(trainer.config, key) for key in _FIXED}
    check_settings_have_effect(trainer)
    attach_hooks(trainer)
    if trainer.rank:  # the same model everywhere, but not the same dropout
        seed_everything(derive_seed(trainer.config.seed, "rank", trainer.rank))


def check_settings_have_effect(trainer: Trainer) -> None:
    config = trainer.config
    if is_changed(config, "greater_is_better") and not config.metric_for_best:
        raise ConfigError("greater_is_better is about metric_for_best. Set that too, or neither.")
    needs = [key for key in ("metric_for_best", "eval_delay") if is_changed(config, key)]
    needs += ["A ReduceLROnPlateau scheduler"] * evaluation.follows_metric(trainer.scheduler)
    if needs and config.eval_every is None:
        trainer.report(f"{needs[0]} needs evaluations, and eval_every is off.", "WARNING")
    needs += ["eval_every"] * isinstance(config.eval_every, int)
    if needs and not evaluation.is_possible(trainer):
        raise ConfigError(f"{needs[0]} needs evaluations, but there is no eval_data. Pass some.")


def refuse_late_changes(trainer: Trainer) -> None:
    for key, value in trainer._engine.built_with["config"].items():
        if getattr(trainer.config, key) != value:
            raise ConfigError(
                f"config.{key} was changed after the trainer was built, which has no effect. "
                "Change it in a pre-init callback, or build a new trainer."
            )
    check_optimizer(trainer.optimizer, trainer.scheduler, trainer.model)
