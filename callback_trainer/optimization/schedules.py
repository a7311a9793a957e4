"""Learning-rate schedules: the config's own, and those that a user passes in."""

import copy
import math
from collections.abc import Callable, Mapping
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from .._compat.torch_optim import mark_as_stepped
from ..config.choices import is_changed, is_chosen
from ..config.errors import ConfigError
from ..config.schema import TrainerConfig

SCHEDULE_KEYS = ("scheduler", "warmup_steps", "warmup_ratio", "min_learning_rate")
_WSD_DECAY_SHARE = 0.1
_COLLAPSED = 0.0101  # a hundredth, with room for rounding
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
        "min_learning_rate": config.min_learning_rate > 0,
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
    floor = config.min_learning_rate
    if floor and config.scheduler == "constant":
        raise ConfigError("min_learning_rate needs a rate that falls. Set scheduler, as to cosine.")
    if floor and all(floor > g.get("initial_lr", g["lr"]) for g in optimizer.param_groups):
        raise ConfigError(f"min_learning_rate is {floor}, which is above the learning rate.")
    return Schedule(optimizer, config.scheduler, config.warmup_steps, total or 0, ratio, floor)


def step_of_collapse(scheduler: LRScheduler, steps: int) -> int | None:
    """The first of so many steps after which the rate is down to a hundredth of its peak.

    The scheduler and its optimizer are left as they were.
    """
    groups = scheduler.optimizer.param_groups
    state = copy.deepcopy(scheduler.state_dict())
    settings = [{k: copy.deepcopy(v) for k, v in g.items() if k != "params"} for g in groups]
    mark_as_stepped(scheduler.optimizer)
    try:
        peak = 0.0
        for step in range(steps):
            if step:
                scheduler.step()
            rate = max(float(group["lr"]) for group in groups)
            peak = max(peak, rate)
            if rate < _COLLAPSED * peak:
                return step
        return None
    finally:
        scheduler.load_state_dict(state)
        for group, before in zip(groups, settings, strict=True):
            group.update(before)


class Schedule(LRScheduler):
    """The config's schedule: a linear rise from zero, then a decay to `floor`.

    A constant schedule leaves the rate alone after its warm-up, so that callbacks can set it.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        decay: str,
        warmup: int,
        total: int,
        warmup_ratio: float = 0,
        floor: float = 0,
    ) -> None:
        # Not LRScheduler's __init__ and step: they cost a tenth of a small model's update.
        self._warmup_ratio, self.floor = warmup_ratio, floor
        self.shape = self._shape_for(decay, warmup, total)
        self.last_epoch = 0
        """The updates so far. The name is torch's."""
        self.by_epoch = False
        """The decay holds the value that it had when the epoch began."""
        self._epoch_start = 0
        self.move_to(optimizer)

    def _shape_for(self, decay: str, warmup: int, total: int) -> tuple[str, int, int]:
        if self._warmup_ratio:
            warmup = math.ceil(round(self._warmup_ratio * total, 9))
        return decay, warmup, 0 if decay == "constant" else total

    def move_to(self, optimizer: Optimizer) -> None:
        """Go on from the same step with another optimizer, whose rates become the base."""
        self.optimizer = optimizer
        self.base_lrs = [float(g.setdefault("initial_lr", g["lr"])) for g in optimizer.param_groups]
        self.set_rates()

    def step(self, epoch: int | None = None) -> None:
        self.last_epoch += 1
        decay, warmup, _ = self.shape
        if decay != "constant" or self.last_epoch <= warmup:
            self.set_rates()

    def end_epoch(self) -> None:
        self._epoch_start = self.last_epoch
        if self.by_epoch and self.shape[0] != "constant":
            self.set_rates()

    def stretch_to(self, total: int | None) -> None:
        decay, warmup, _ = self.shape
        if total and (shape := self._shape_for(decay, warmup, total)) != self.shape:
            self.shape = shape
            self.set_rates()

    def set_rates(self) -> None:
        self.base_lrs += [g["lr"] for g in self.optimizer.param_groups[len(self.base_lrs) :]]
        step, warmup = self.last_epoch, self.shape[1]
        if self.by_epoch and step >= warmup:
            step = max(warmup, self._epoch_start)
        factor = _factor(*self.shape, step)
        for group, base in zip(self.optimizer.param_groups, self.base_lrs, strict=True):
            floor = min(self.floor, base) if step >= warmup else 0.0
            group["lr"] = floor + (base - floor) * factor

    def get_last_lr(self) -> list[Any]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        return {
            "shape": self.shape,
            "base_lrs": list(self.base_lrs),
            "last_epoch": self.last_epoch,
            "floor": self.floor,
            "by_epoch": self.by_epoch,
            "epoch_start": self._epoch_start,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        saved = {
            "floor": 0,
            "by_epoch": False,
            "epoch_start": state_dict["last_epoch"],
        } | state_dict
        self.last_epoch, self.base_lrs = saved["last_epoch"], list(saved["base_lrs"])
        self._epoch_start = saved["epoch_start"]
        if any(saved[key] != getattr(self, key) for key in ("shape", "floor", "by_epoch")):
            self.set_rates()  # the new config wins


def _factor(decay: str, warmup: int, total: int, step: int) -> float:
    if step < warmup:
        return step / warmup
    start = warmup
    if decay == "wsd":
        decay, start = "linear", max(warmup, total - math.ceil(round(_WSD_DECAY_SHARE * total, 9)))
    return _DECAYS[decay](min(1.0, max(0, step - start) / max(1, total - start)))
