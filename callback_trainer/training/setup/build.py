"""The steps of `Trainer.__init__` that are not stages: checking and wiring the parts."""

import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError
from torch import nn
from torch.utils.data import DataLoader

from ...checkpoint.model_description import describe_model
from ...config.callback_specs import build_callback
from ...config.credentials import remember
from ...config.errors import ConfigError, explain
from ...config.recipes import config_class_of
from ...config.run_files import fresh_name
from ...config.schema import TrainerConfig
from ...core.errors import CallbackError
from ...data.loaders import in_order
from ...data.source import DataSource
from ...distributed import launch
from ...distributed.kernels import settle_kernels
from ...distributed.placement import Placing
from ...randomness import derive_seed, seed_everything
from ..model import Model
from ..overrides import Overrides
from ..parts import Arguments, Parts
from ..stages import Stages
from . import validation
from .hooks import attach_hooks


def own_config(trainer: object, config: Any) -> TrainerConfig:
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


def start(trainer: Any, config: Any, arguments: Arguments, callbacks: Any) -> None:
    config = trainer.config = own_config(trainer, config)
    device, trainer.accelerator, ranks = launch.join_job(config)
    trainer.device = device
    trainer.rank, trainer.world_size = ranks.rank, ranks.size
    folder = config.output_dir or Path("runs", fresh_name())
    config.output_dir, seed = ranks.on_main("init", lambda: (folder.absolute(), _seed_of(config)))
    overrides = Overrides.of(type(trainer), trainer._callback_plan)
    parts = Parts(config, arguments, overrides, device, ranks, seed)
    trainer.state, trainer.control = parts.state, parts.inbox.control
    trainer._loop_parts = parts
    if config.seed is not None:
        seed_everything(config.seed)
    _add_callbacks(trainer, () if callbacks is None else callbacks)


def _seed_of(config: TrainerConfig) -> int:
    """Without one, the data's order follows torch's generator, from which nothing is drawn."""
    if config.seed is not None:
        return config.seed
    return zlib.crc32(torch.get_rng_state().numpy().tobytes())


def _add_callbacks(trainer: Stages, callbacks: Any) -> None:
    if not isinstance(callbacks, Iterable):
        raise CallbackError(
            f"`callbacks` takes a list, as in callbacks=[{type(callbacks).__name__}()]."
        )
    for entry in map(build_callback, trainer._loop_parts.config.callbacks):
        _add_callback(trainer, entry)
        trainer._loop_parts.blueprint.callbacks_of_recipe.append(entry)
    for entry in callbacks:
        _add_callback(trainer, entry)


def _add_callback(trainer: Stages, entry: Any) -> None:
    # So that a token which it holds is hidden in tracebacks too.
    remember({k: v for k, v in getattr(entry, "__dict__", {}).items() if isinstance(v, str | dict)})
    trainer.add_callback(entry)
    for callback in trainer._callback_plan.registrations[-1].callbacks:
        if callback.event in ("pre-init", "around-init"):
            raise CallbackError(
                f"{callback} is on {callback.event}, which has passed by the time the constructor "
                f"sees it. Put it in {type(trainer).__name__}'s class-level `callbacks` list."
            )


def checked_model(trainer: object, model: Any) -> nn.Module:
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


def place_model(trainer: Stages, created: Any) -> nn.Module:
    parts, model = trainer._loop_parts, checked_model(trainer, created)
    parts.precision.check_model(model)
    description = describe_model(model)
    hooks = Placing(
        parallelize=trainer.parallelize,
        init_weights=trainer.init_weights,
        make_room=parts.accumulator.make_room,
    )
    parts.strategy.place(model, parts.arguments.optimizer, hooks)
    settle_kernels(model, parts.notices.warn_once)
    placed = _compiled(model, parts.config.compile)
    parts.slot.current = Model(placed, description, parts.ranks, parts.arguments.model is None)
    return placed


def _compiled(model: nn.Module, backend: bool | str) -> nn.Module:
    if isinstance(backend, str) and backend not in torch.compiler.list_backends(exclude_tags=()):
        raise ConfigError(
            f"compile takes true, false or a backend such as inductor, not {backend!r}."
        )
    if not backend:
        return model
    backend = "inductor" if backend is True else backend
    compiled: Any = torch.compile(model, backend=backend, **launch.compile_options())
    return compiled  # type: ignore[no-any-return]


def loader_for(trainer: Stages, data: Any, split: str) -> Any:
    """A loader; for a dict of evaluation sets, a dict of loaders; for no data, `None`."""
    if data is None:
        return None
    if split == "eval" and isinstance(data, Mapping):
        return {name: one_loader(trainer, each, split) for name, each in data.items()}
    return one_loader(trainer, data, split)


def one_loader(trainer: Stages, data: Any, split: str) -> DataLoader[Any]:
    dataset = data.dataset if isinstance(data, DataLoader) else data
    if hasattr(dataset, "__len__") and len(dataset) == 0:
        other = "" if split == "train" else ", or leave it out"
        raise ConfigError(f"{split}_data is empty. Give it at least one example{other}.")
    loader = trainer.create_dataloader(data, split)
    if not isinstance(loader, DataLoader):
        raise ConfigError(f"create_dataloader() must give a DataLoader, not {loader!r}.")
    return loader


def prediction_source(trainer: Stages, data: Any) -> DataSource:
    return trainer._loop_parts.data.source_for(in_order(one_loader(trainer, data, "eval")), "eval")


def build_optimizers(trainer: Any) -> None:
    parts = trainer._loop_parts
    with validation.refusing_unread_keys(trainer):
        optimizer = trainer.create_optimizer()
        parts.optimizers.set_optimizers(optimizer)
        parts.optimizers.check(parts.model.unwrapped)
        trainer.optimizer = optimizer
        trainer.scheduler = trainer.create_scheduler()


def finish(trainer: Stages) -> None:
    parts = trainer._loop_parts
    parts.blueprint.fix(parts.config, parts.config.fixed_keys)
    parts.blueprint.is_built = True
    validation.after_building(trainer)
    attach_hooks(trainer)
    # The same model everywhere, but not the same dropout.
    if parts.ranks.data_rank and parts.config.seed is not None:
        seed_everything(derive_seed(parts.config.seed, "rank", parts.ranks.data_rank))
