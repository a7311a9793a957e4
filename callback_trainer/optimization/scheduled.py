"""One optimizer with its scheduler. Its state is kept by parameter name, and new settings win."""

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._compat.torch_optim import inner_schedulers, mark_as_stepped, step_optimizer
from ..checkpoint.errors import CheckpointError
from .gradients import align_for_fused_kernels
from .groups import PATTERNS, regrouped
from .master_weights import MasterWeights
from .schedules import Schedule, follows_metric

Report = Callable[[str, str], None]
Named = Mapping[str, nn.Parameter]
_KERNELS = ("fused", "foreach", "capturable")
_OF_THIS_PROCESS = ("params", "param_names", *_KERNELS)
_MASTER_WEIGHT = "float32_copy"
_STATE_OF_OPTIONS = {
    "amsgrad": "max_exp_avg_sq",
    "centered": "grad_avg",
    "momentum": "momentum_buffer",
}
"""What torch's optimizers keep only with an option, and make only in their first step."""


class StepCount:
    """A hook that counts optimizers' steps, whoever asked for them."""

    count = 0

    def __call__(self, *_: Any) -> None:
        self.count += 1


class ScheduledOptimizer:
    """An optimizer and its scheduler, with the settings that this process built them with."""

    def __init__(self, optimizer: Optimizer, steps: StepCount, report: Report) -> None:
        self.scheduler: Any = None
        self.rate: float | Tensor | None = None
        """The learning rate that its latest update used."""
        self._steps, self._report = steps, report
        self.master_weights = MasterWeights()
        self._by_epoch = False
        self._updates = self._epochs = 0
        self._was_replaced = self._scheduler_was_replaced = False
        self._groups_before_epoch: int | None = None
        self._adopt(optimizer)
        self.note_as_built()

    def _adopt(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        self.needs_closure = closure is not None and closure.default is closure.empty
        with contextlib.suppress(AttributeError):  # a wrapper that is no real Optimizer
            optimizer.register_step_post_hook(self._steps)

    def note_as_built(self) -> None:
        """These settings are this process's own, and win over those of a checkpoint."""
        self._built_with = _hyperparameters(self.optimizer)
        self._class_as_built = type(self.optimizer).__name__
        self._scheduler_as_built = self.scheduler
        self._scheduler_built_with = _settings_of(self.scheduler)

    def replace(self, optimizer: Optimizer) -> None:
        if isinstance(self.scheduler, Schedule):
            self.scheduler.move_to(optimizer)
        self._adopt(optimizer)
        if self._updates:
            self._was_replaced = True
        else:
            self.note_as_built()

    def set_scheduler(self, scheduler: Any, by_epoch: bool) -> None:
        if self._updates and scheduler is not self.scheduler:
            self._scheduler_was_replaced = True
        self.scheduler, self._by_epoch = scheduler, by_epoch
        if isinstance(scheduler, Schedule):
            scheduler.by_epoch = by_epoch
        if not self._updates:
            self.note_as_built()

    @property
    def steps_by_epoch(self) -> bool:
        """The config's schedule never does: it counts updates, for its warm-up."""
        return self._by_epoch and not isinstance(self.scheduler, Schedule)

    def note_start_of_epoch(self) -> None:
        self._groups_before_epoch = len(self.optimizer.param_groups)

    def remove_groups_of_epoch(self) -> None:
        if self._groups_before_epoch is not None:
            del self.optimizer.param_groups[self._groups_before_epoch :]

    def note_rate(self) -> None:
        rate = self.optimizer.param_groups[0].get("lr", 0.0)
        self.rate = rate.clone() if isinstance(rate, Tensor) else rate

    def note_update(self) -> None:
        self._updates += 1

    def step(self, closure: Callable[[], Tensor]) -> None:
        align_for_fused_kernels(self.optimizer)
        if self.needs_closure:
            self.optimizer.step(closure)  # type: ignore[arg-type]
        else:
            step_optimizer(self.optimizer, self._steps)

    def advance_schedule(self) -> None:
        if not self.steps_by_epoch:
            self._step_scheduler()

    def end_epoch(self) -> None:
        self._epochs += 1
        if isinstance(self.scheduler, Schedule):
            self.scheduler.end_epoch()
        elif self._by_epoch:
            mark_as_stepped(self.optimizer)  # it may not have been active yet
            self._step_scheduler()

    def _step_scheduler(self) -> None:
        if self.scheduler is not None and not follows_metric(self.scheduler):
            self.scheduler.step()

    def ends_at(self, step: int) -> bool:
        """Whether a scheduler of the user's was evidently made for a run of that length."""
        settings = self._scheduler_built_with
        lengths = [settings.get(key) for key in ("T_max", "total_steps", "total_iters")]
        return step in lengths

    def settings(self) -> dict[str, Any]:
        """As it was built."""
        found = {
            "class": self._class_as_built,
            "scheduler": type(self._scheduler_as_built).__name__,
        }
        for key in self._built_with[0]:
            found[key] = ", ".join(str(group.get(key)) for group in self._built_with)
        return found | {f"scheduler's {k}": v for k, v in self._scheduler_built_with.items()}

    def state_dict(self, parameters: Named) -> dict[str, Any]:
        state, names = dict(self.optimizer.state_dict()), self._names(parameters)
        groups = state.pop("param_groups")
        name_of = {
            index: name
            for group, group_names in zip(groups, names, strict=True)
            for index, name in zip(group["params"], group_names, strict=True)
        }
        scheduler, has_state = self.scheduler, hasattr(self.scheduler, "state_dict")
        by_name = {name_of[index]: value for index, value in state.pop("state").items()}
        for name in name_of.values():
            if (wide := self.master_weights.copies.get(parameters[name])) is not None:
                by_name[name] = {**by_name.get(name, {}), _MASTER_WEIGHT: wide.detach()}
        return {
            "class": type(self.optimizer).__name__,
            "names": names,
            "state": by_name,
            "groups": [{k: v for k, v in g.items() if k not in _OF_THIS_PROCESS} for g in groups],
            "other": state,
            "updates": self._updates,
            "epochs": self._epochs,
            "steps_by_epoch": self.steps_by_epoch,
            "rate": None if self.rate is None else float(self.rate),
            "groups_before_epoch": self._groups_before_epoch,
            "replaced": self._was_replaced,
            "kernels": {key: groups[0][key] for key in _KERNELS if groups[0].get(key)},
            "built_with": self._built_with,
            "scheduler_replaced": self._scheduler_was_replaced,
            "scheduler_class": type(scheduler).__name__,
            "scheduler": copy.deepcopy(scheduler.state_dict()) if has_state else None,
            "scheduler_built_with": self._scheduler_built_with,
        }

    def _names(self, parameters: Named) -> list[list[str]]:
        names = {id(parameter): name for name, parameter in parameters.items()}
        return [[names[id(p)] for p in group["params"]] for group in self.optimizer.param_groups]

    def _for_present_patterns(
        self, state: Mapping[str, Any], parameters: Named
    ) -> Mapping[str, Any]:
        """The config's `parameter_groups` may have changed since the state was saved."""
        has_patterns = PATTERNS in self._built_with[0] or PATTERNS in state["built_with"][0]
        if not has_patterns or state["replaced"] or state["scheduler_class"] != Schedule.__name__:
            return state
        names = self._names(parameters)[: len(self._built_with)]
        return state if names == state["names"] else regrouped(state, names)

    def check_fits(self, state: Mapping[str, Any], parameters: Named) -> None:
        """Groups that were added during training may be on one side only."""
        state = self._for_present_patterns(state, parameters)
        if state["scheduler_replaced"]:
            self._scheduler_maker(state)
        if state["replaced"] or self._was_replaced:
            self._class_named(state["class"])
            return
        saved, ours = state["names"], self._names(parameters)
        taken = {name for group in ours for name in group}
        added = {name for group in saved[len(ours) :] for name in group}
        has_too_many = len(self._built_with) > len(saved)
        if len(ours) < len(state["built_with"]) or has_too_many or added & taken:
            raise CheckpointError(
                f"The saved optimizer has {len(saved)} parameter groups, and this one has "
                f"{len(ours)}. Build it with the same groups; they may start out frozen."
            )

    def _class_named(self, name: str) -> Any:
        present = type(self.optimizer)
        if present.__name__ != name and not hasattr(torch.optim, name):
            raise CheckpointError(
                f"The run's optimizer was replaced, and a {name} cannot be built again here. Give "
                "the trainer both as a dict, and choose between them in active_optimizers()."
            )
        return present if present.__name__ == name else getattr(torch.optim, name)

    def _scheduler_maker(self, state: Mapping[str, Any]) -> Callable[[], Any]:
        """For the scheduler in use then, which a callback had put in place or has replaced."""
        name, saved = state["scheduler_class"], state["scheduler"]
        for known in (self.scheduler, self._scheduler_as_built, None):
            if type(known).__name__ == name:
                return functools.partial(self._attached, known)
        if cls := getattr(torch.optim.lr_scheduler, name, None):
            _, *parameters = inspect.signature(cls).parameters.values()
            required = [p.name for p in parameters if p.default is p.empty]
            if all(key in saved for key in required):
                return lambda: cls(self.optimizer, **{key: saved[key] for key in required})
        raise CheckpointError(
            f"The run's scheduler was replaced, and a {name} cannot be built again here. Assign "
            "such a one to trainer.scheduler before train()."
        )

    def _attached(self, scheduler: Any) -> Any:
        if hasattr(scheduler, "optimizer"):
            scheduler.optimizer = self.optimizer
        return scheduler

    def load_state_dict(self, state: Mapping[str, Any], parameters: Named) -> None:
        state = self._for_present_patterns(state, parameters)
        if state["replaced"] or self._was_replaced:
            self._rebuild(state, parameters)
        if state["scheduler_replaced"] or self._scheduler_was_replaced:
            self.scheduler = self._scheduler_maker(state)()
            self._scheduler_was_replaced = state["scheduler_replaced"]
        self._match_groups(state["names"], parameters)
        self._updates, self.rate = state["updates"], state["rate"]
        self._epochs = state.get("epochs", 0)
        self._groups_before_epoch = state["groups_before_epoch"]
        self._load_optimizer(state, parameters)
        if change := self._change_of_scheduler(state):
            self._apply_changes(state["built_with"])
            self._report(f"The scheduler {change}; it goes on from this step.", "WARNING")
            self._start_new_schedule()
            return
        if state["scheduler"] is not None:
            self.scheduler.load_state_dict(state["scheduler"])
        self._apply_changes(state["built_with"])

    def _rebuild(self, state: Mapping[str, Any], parameters: Named) -> None:
        """The optimizer that was in use then, which a callback had put in place or has since."""
        self._was_replaced = state["replaced"]
        found = type(self.optimizer).__name__, self._names(parameters)
        if found != (state["class"], state["names"]):
            groups = [{"params": [parameters[name] for name in names]} for names in state["names"]]
            self._adopt(self._class_named(state["class"])(groups, **state["kernels"]))
            self._attached(self.scheduler)

    def _match_groups(self, saved: list[list[str]], parameters: Named) -> None:
        groups = self.optimizer.param_groups
        del groups[len(saved) :]
        for names in saved[len(groups) :]:
            keeps_names = "param_names" in groups[0]
            added = [(n, parameters[n]) if keeps_names else parameters[n] for n in names]
            self.optimizer.add_param_group({"params": added})

    def _load_optimizer(self, saved: Mapping[str, Any], parameters: Named) -> None:
        optimizer = self.optimizer
        if saved["class"] != type(optimizer).__name__:
            self._report(f"The optimizer was {saved['class']}; its state starts afresh.", "WARNING")
            for group, theirs in zip(optimizer.param_groups, saved["groups"], strict=True):
                group["lr"] = theirs["lr"]
            return
        # Not from state_dict(), which fails on the state of a group that has just been removed.
        groups, count = [], 0
        for ours, theirs in zip(optimizer.param_groups, saved["groups"], strict=True):
            indices = list(range(count, count + len(ours["params"])))
            groups.append(ours | theirs | {"params": indices})
            count += len(indices)
        names = [name for group in self._names(parameters) for name in group]
        held = {name: saved["state"][name] for name in names if name in saved["state"]}
        copies = {parameters[name]: own.get(_MASTER_WEIGHT) for name, own in held.items()}
        state = {
            index: {key: value for key, value in held[name].items() if key != _MASTER_WEIGHT}
            for index, name in enumerate(names)
            if name in held
        }
        with self.master_weights.loading(optimizer, copies):
            optimizer.load_state_dict({"state": state, "param_groups": groups, **saved["other"]})
        _count_steps_on_host(optimizer)

    def _change_of_scheduler(self, state: Mapping[str, Any]) -> str | None:
        if state["scheduler_class"] != type(self.scheduler).__name__:
            return "is of another class"
        if state.get("steps_by_epoch", False) != self.steps_by_epoch:
            return f"now steps once per {'epoch' if self.steps_by_epoch else 'update'}"
        if state["scheduler_replaced"]:  # the settings at the start were another scheduler's
            return None
        for key, before in state["scheduler_built_with"].items():
            if (now := self._scheduler_built_with.get(key, before)) != before:
                return f"has another {key} ({before} -> {now})"
        return None

    def _apply_changes(self, before: list[dict[str, Any]]) -> None:
        """A hyperparameter that differs from the saved run's start replaces the restored one."""
        schedulers = [self.scheduler, *inner_schedulers(self.scheduler)]
        changes = zip(self.optimizer.param_groups, before, self._built_with, strict=False)
        for index, (group, old, new) in enumerate(changes):
            group.update({k: v for k, v in new.items() if k != "lr" and old.get(k) != v})
            for option, key in _STATE_OF_OPTIONS.items():
                if new.get(option) and not old.get(option):
                    self._add_state(group, key)
            if old["lr"] != new["lr"]:
                self._report(
                    f"The base learning rate changed: {old['lr']:g} -> {new['lr']:g}", "INFO"
                )
                group["lr"] = new["lr"] * (group["lr"] / old["lr"] if old["lr"] else 1)
                if "initial_lr" in group:
                    group["initial_lr"] = new["lr"]
                for scheduler in (s for s in schedulers if hasattr(s, "base_lrs")):
                    scheduler.base_lrs[index] = new["lr"]
                if isinstance(self.scheduler, Schedule) and self.scheduler.floor:
                    self.scheduler.set_rates()  # they are not in proportion to the base

    def _add_state(self, group: dict[str, Any], key: str) -> None:
        for parameter in group["params"]:
            if state := self.optimizer.state.get(parameter):
                state.setdefault(key, torch.zeros_like(parameter))

    def _start_new_schedule(self) -> None:
        for group, built in zip(self.optimizer.param_groups, self._built_with, strict=False):
            group["lr"] = built["lr"]
        mark_as_stepped(self.optimizer)
        steps = self._epochs if self.steps_by_epoch else self._updates
        for _ in range(steps - max(0, getattr(self.scheduler, "last_epoch", 0))):
            self._step_scheduler()
        if isinstance(self.scheduler, Schedule):
            self.scheduler.end_epoch()


def _count_steps_on_host(optimizer: Optimizer) -> None:
    """Fused kernels count on the device. The others would read each counter back in every step."""
    for group in optimizer.param_groups:
        on_device = [group[key] for key in ("fused", "capturable") if key in group]
        if on_device and not any(on_device):
            for state in filter(None, map(optimizer.state.get, group["params"])):
                if isinstance(state.get("step"), Tensor):
                    state["step"] = state["step"].cpu()


def _hyperparameters(optimizer: Optimizer) -> list[dict[str, Any]]:
    def of_group(group: dict[str, Any]) -> dict[str, Any]:
        plain = (bool, int, float, str, tuple)
        kept = {
            k: v for k, v in group.items() if isinstance(v, plain) and k not in _OF_THIS_PROCESS
        }
        kept.pop("initial_lr", None)
        return kept | {"lr": float(group.get("initial_lr", group.get("lr")) or 0)}

    return [of_group(group) for group in optimizer.param_groups]


def _settings_of(scheduler: Any) -> dict[str, Any]:
    """What a scheduler was built with, which its `load_state_dict` would overwrite."""
    if isinstance(scheduler, Schedule) or follows_metric(scheduler):
        return {}
    settings = {
        key: value
        for key, value in getattr(scheduler, "__dict__", {}).items()
        if type(value) in (int, float) and not key.startswith("_") and key != "last_epoch"
    }
    for index, inner in enumerate(inner_schedulers(scheduler)):
        settings |= {f"{key} in part {index + 1}": v for key, v in _settings_of(inner).items()}
    return settings
