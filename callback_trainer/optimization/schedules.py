"""Learning-rate schedules: the config's own, and those that a user passes in."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ..config.choices import is_changed, is_chosen
from ..config.errors import ConfigError
from ..config.schema import TrainerConfig

SCHEDULE_KEYS = ("scheduler", "warmup_steps", "warmup_ratio")
_WSD_DECAY_SHARE = 0.1
_DECAYS: dict[str, Callable[[float], float]] = {
    "constant": lambda progress: 1.0,
    "linear": lambda progress: 1.0 - progress,
    "cosine": lambda progress: 0.5 * (1.0 + math.cos(math.pi * progress)),
}


def follows_metric(scheduler: Any) -> bool:
    return isinstance(scheduler, ReduceLROnPlateau)


def make_scheduler(
    given: Any, optimizer: Any, config: TrainerConfig, total_steps: int | None
) -> Any:
    """For a dict of optimizers, a dict of schedulers."""
    if isinstance(optimizer, Mapping):
        by_name = given if isinstance(given, Mapping) else dict.fromkeys(optimizer, given)
        made = {
            name: make_scheduler(by_name.get(name), each, config, total_steps)
            for name, each in optimizer.items()
        }
        return {**by_name, **made}  # a name that no optimizer has is reported later
    if given is None:
        return _from_config(optimizer, config, total_steps)
    asked = {
        "scheduler": is_chosen(config, "scheduler"),
        "warmup_steps": is_changed(config, "warmup_steps"),
        "warmup_ratio": config.warmup_ratio > 0,
    }
    for key, is_set in asked.items():
        if is_set:
            raise ConfigError(f"The config sets {key}, and a scheduler was passed in. Remove one.")
    return given(optimizer) if callable(given) else given


def _from_config(optimizer: Optimizer, config: TrainerConfig, total: int | None) -> "Schedule":
    ratio = config.warmup_ratio
    if ratio and config.warmup_steps:
        raise ConfigError("Set warmup_steps or warmup_ratio, not both.")
    if total is None and (ratio or config.scheduler != "constant"):
        what = "warmup_ratio" if ratio else f"A {config.scheduler} schedule"
        raise ConfigError(f"{what} needs the run's length, and the data has none. Set max_steps.")
    return Schedule(optimizer, config.scheduler, config.warmup_steps, total or 0, ratio)


class Schedule(LRScheduler):
    """A linear rise from zero, then a decay to zero.

    A constant schedule leaves the rate alone after its warm-up, so that callbacks can set it.
    """

    def __init__(
        self, optimizer: Optimizer, decay: str, warmup: int, total: int, warmup_ratio: float = 0
    ) -> None:
        # Not LRScheduler's __init__ and step: they cost a tenth of a small model's update.
        self._warmup_ratio = warmup_ratio
        self.shape = self._shape_for(decay, warmup, total)
        self.last_epoch = 0
        self.move_to(optimizer)

    def _shape_for(self, decay: str, warmup: int, total: int) -> tuple[str, int, int]:
        if self._warmup_ratio:
            warmup = math.ceil(round(self._warmup_ratio * total, 9))
        return decay, warmup, 0 if decay == "constant" else total

    def move_to(self, optimizer: Optimizer) -> None:
        """Go on from the same step with another optimizer, whose rates become the base."""
        self.optimizer = optimizer
        self.base_lrs = [float(g.setdefault("initial_lr", g["lr"])) for g in optimizer.param_groups]
        self._apply()

    def step(self, epoch: int | None = None) -> None:
        self.last_epoch += 1
        decay, warmup, _ = self.shape
        if decay != "constant" or self.last_epoch <= warmup:
            self._apply()

    def stretch_to(self, total: int | None) -> None:
        decay, warmup, _ = self.shape
        if total and (shape := self._shape_for(decay, warmup, total)) != self.shape:
            self.shape = shape
            self._apply()

    def _apply(self) -> None:
        self.base_lrs += [g["lr"] for g in self.optimizer.param_groups[len(self.base_lrs) :]]
        factor = _factor(*self.shape, self.last_epoch)
        for group, base in zip(self.optimizer.param_groups, self.base_lrs, strict=True):
            group["lr"] = base * factor

    def get_last_lr(self) -> list[Any]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        return {"shape": self.shape, "base_lrs": list(self.base_lrs), "last_epoch": self.last_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.last_epoch, self.base_lrs = state_dict["last_epoch"], list(state_dict["base_lrs"])
        if state_dict["shape"] != self.shape:  # the new config wins
            self._apply()


def _factor(decay: str, warmup: int, total: int, step: int) -> float:
    if step < warmup:
        return step / warmup
    start = warmup
    if decay == "wsd":
        decay, start = "linear", max(warmup, total - math.ceil(round(_WSD_DECAY_SHARE * total, 9)))
    return _DECAYS[decay](min(1.0, max(0, step - start) / max(1, total - start)))
