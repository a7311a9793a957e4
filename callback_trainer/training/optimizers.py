"""Optimizers and schedules: from the config, or checked against it."""

import inspect
import math
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ..config.errors import ConfigError
from ..config.schema import TrainerConfig

_CLASSES: dict[str, Any] = {
    "adamw": torch.optim.AdamW,
    "adam": torch.optim.Adam,
    "sgd": torch.optim.SGD,
    "adagrad": torch.optim.Adagrad,
    "rmsprop": torch.optim.RMSprop,
    "adafactor": torch.optim.Adafactor,
}
# SGD's fused kernel gains nothing on the CPU.
_FUSED_ON = {"adamw": ("cpu", "cuda", "mps"), "adam": ("cpu", "cuda", "mps"), "sgd": ("cuda",)}
_HYPERPARAMETERS = {"learning_rate": "lr", "weight_decay": "weight_decay"}


def parameters_of(optimizer: Optimizer) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def is_changed(config: TrainerConfig, key: str) -> bool:
    return bool(getattr(config, key) != type(config).model_fields[key].default)


def make_optimizer(given: Any, model: nn.Module, config: TrainerConfig) -> Optimizer:
    # Frozen parameters are included, so that a callback can unfreeze them later.
    parameters = [p for p in model.parameters() if p.is_floating_point() or p.is_complex()]
    if not any(parameter.requires_grad for parameter in parameters):
        raise ConfigError("The model has no parameter to train. Add one, or set requires_grad.")
    settings = {name: getattr(config, key) for key, name in _HYPERPARAMETERS.items()}
    if given is None:
        devices = _FUSED_ON.get(config.optimizer, ()) if config.fused_optimizer else ()
        if all(p.device.type in devices and p.is_floating_point() for p in parameters):
            settings["fused"] = True
        return cast(Optimizer, _CLASSES[config.optimizer](parameters, **settings))
    if isinstance(given, type):
        accepted = inspect.signature(given).parameters
        given = given(parameters, **{k: v for k, v in settings.items() if k in accepted})
    elif callable(given):
        wants_model = next(iter(inspect.signature(given).parameters), None) == "model"
        given = given(model if wants_model else parameters)
    _refuse_contradiction(given, config)
    return cast(Optimizer, given)


def _refuse_contradiction(optimizer: Any, config: TrainerConfig) -> None:
    groups = getattr(optimizer, "param_groups", None) or [{}]
    agrees = {"optimizer": type(optimizer).__name__.lower() == config.optimizer}
    for key, name in _HYPERPARAMETERS.items():
        values = [group.get(f"initial_{name}", group.get(name)) for group in groups]
        agrees[key] = getattr(config, key) in values
    for key in (key for key in agrees if is_changed(config, key) and not agrees[key]):
        raise ConfigError(
            f"The config sets {key} to {getattr(config, key)}, but the optimizer that was passed "
            "in has its own. Remove the key, or the optimizer."
        )


def check_optimizer(optimizer: Any, scheduler: Any, model: nn.Module) -> None:
    if not hasattr(optimizer, "param_groups"):
        raise ConfigError(f"create_optimizer() must give an optimizer, not {optimizer!r}.")
    known = {id(parameter) for parameter in model.parameters()}
    if strangers := sum(id(parameter) not in known for parameter in parameters_of(optimizer)):
        raise ConfigError(
            f"{strangers} of the optimizer's parameters are not the final model's. If a callback "
            "replaces the model, pass a factory: optimizer=lambda parameters: ... Anything else "
            "that is trained must be part of the model."
        )
    if getattr(scheduler, "optimizer", optimizer) is not optimizer:
        raise ConfigError(
            "The scheduler belongs to another optimizer than the trainer's. Pass a factory: "
            "scheduler=lambda optimizer: ..."
        )


def needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def make_scheduler(
    given: Any, optimizer: Optimizer, config: TrainerConfig, total_steps: int | None
) -> Any:
    if given is not None:
        for key in (key for key in ("scheduler", "warmup_steps") if is_changed(config, key)):
            raise ConfigError(f"The config sets {key}, and a scheduler was passed in. Remove one.")
        return given(optimizer) if callable(given) else given
    if config.scheduler != "constant" and total_steps is None:
        raise ConfigError(
            f"A {config.scheduler} schedule needs the run's length, and the data has none. "
            "Set max_steps."
        )
    return Schedule(optimizer, config.scheduler, config.warmup_steps, total_steps or 0)


_DECAYS: dict[str, Callable[[float], float]] = {
    "constant": lambda progress: 1.0,
    "linear": lambda progress: 1.0 - progress,
    "cosine": lambda progress: 0.5 * (1.0 + math.cos(math.pi * progress)),
}


class Schedule(LRScheduler):
    """A linear rise from zero, then a decay to zero.

    A constant schedule leaves the rate alone after its warm-up, so that callbacks can set it.
    """

    def __init__(self, optimizer: Optimizer, decay: str, warmup: int, total: int) -> None:
        # Not LRScheduler's __init__ and step: they cost a tenth of a small model's update.
        self.optimizer = optimizer
        self.shape = (decay, warmup, 0 if decay == "constant" else total)
        self.base_lrs = [g.setdefault("initial_lr", g["lr"]) for g in optimizer.param_groups]
        self.last_epoch = 0
        self._apply()

    def step(self, epoch: int | None = None) -> None:
        self.last_epoch += 1
        decay, warmup, _ = self.shape
        if decay != "constant" or self.last_epoch <= warmup:
            self._apply()

    def stretch_to(self, total: int | None) -> None:
        decay, warmup, before = self.shape
        if decay != "constant" and total and total != before:
            self.shape = (decay, warmup, total)
            self._apply()

    def _apply(self) -> None:
        self.base_lrs += [g["lr"] for g in self.optimizer.param_groups[len(self.base_lrs) :]]
        factor = _factor(*self.shape, self.last_epoch)
        for group, base in zip(self.optimizer.param_groups, self.base_lrs, strict=True):
            group["lr"] = base * factor

    def get_last_lr(self) -> list[Any]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.last_epoch, self.base_lrs = state_dict["last_epoch"], state_dict["base_lrs"]
        if state_dict["shape"] != self.shape:  # the new config wins
            self._apply()


def _factor(decay: str, warmup: int, total: int, step: int) -> float:
    if step < warmup:
        return step / warmup
    return _DECAYS[decay](min(1.0, (step - warmup) / max(1, total - warmup)))
