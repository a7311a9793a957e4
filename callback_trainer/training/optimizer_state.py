"""An optimizer's and a scheduler's state, by parameter name, where new settings win."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim import Optimizer

from ..checkpoint.errors import CheckpointError
from ..checkpoint.store import Checkpoint
from ..checkpoint.tree import tensor_keys
from ..checkpoint.weights import plain_name
from .evaluation import follows_metric
from .optimizers import parameters_of

if TYPE_CHECKING:
    from .trainer import Trainer

_OF_THIS_PROCESS = ("params", "param_names", "fused", "foreach", "capturable")


def hyperparameters(optimizer: Optimizer) -> list[dict[str, Any]]:
    def of_group(group: dict[str, Any]) -> dict[str, Any]:
        plain = (bool, int, float, str, tuple)
        kept = {
            k: v for k, v in group.items() if isinstance(v, plain) and k not in _OF_THIS_PROCESS
        }
        kept.pop("initial_lr", None)
        return kept | {"lr": float(group.get("initial_lr", group.get("lr")) or 0)}

    return [of_group(group) for group in optimizer.param_groups]


def _names(trainer: Trainer) -> list[list[str]]:
    names = {id(p): plain_name(name) for name, p in trainer.unwrapped_model.named_parameters()}
    return [[names[id(p)] for p in group["params"]] for group in trainer.optimizer.param_groups]


def capture_optimizer(trainer: Trainer) -> dict[str, Any]:
    state, names = dict(trainer.optimizer.state_dict()), _names(trainer)
    groups = state.pop("param_groups")
    name_of = {
        index: name
        for group, group_names in zip(groups, names, strict=True)
        for index, name in zip(group["params"], group_names, strict=True)
    }
    scheduler = trainer.scheduler
    return {
        "class": type(trainer.optimizer).__name__,
        "names": names,
        "state": {name_of[index]: value for index, value in state.pop("state").items()},
        "groups": [{k: v for k, v in g.items() if k not in _OF_THIS_PROCESS} for g in groups],
        "other": state,
        "built_with": trainer._engine.built_with["optimizer"],
        "scheduler_class": type(scheduler).__name__,
        "scheduler": scheduler.state_dict() if hasattr(scheduler, "state_dict") else None,
    }


def check_optimizer_fits(trainer: Trainer, checkpoint: Checkpoint) -> None:
    """It may lack groups that were added during training, which `restore_optimizer` adds."""
    encoded, ours = checkpoint.shared["optimizer"], _names(trainer)
    saved, taken = encoded["names"], {name for group in ours for name in group}
    added = {name for group in saved[len(ours) :] for name in group}
    if not len(encoded["built_with"]) <= len(ours) <= len(saved) or added & taken:
        raise CheckpointError(
            f"The optimizer in {checkpoint.folder} has {len(saved)} parameter groups, and this one "
            f"has {len(ours)}. Build it with the same groups; they may start out frozen."
        )


def restore_optimizer(trainer: Trainer, checkpoint: Checkpoint) -> None:
    optimizer, encoded = trainer.optimizer, checkpoint.shared["optimizer"]
    by_name = {plain_name(name): p for name, p in trainer.unwrapped_model.named_parameters()}
    for added in encoded["names"][len(optimizer.param_groups) :]:
        named = "param_names" in optimizer.param_groups[0]
        optimizer.add_param_group(
            {"params": [(n, by_name[n]) if named else by_name[n] for n in added]}
        )
    names = [name for group in _names(trainer) for name in group]
    parameters = dict(zip(names, parameters_of(optimizer), strict=True))
    same_class = encoded["class"] == type(optimizer).__name__
    kept = {n: state for n, state in encoded["state"].items() if same_class and n in parameters}
    like: dict[str, Tensor] = {key: parameters[n] for n in kept for key in tensor_keys(kept[n])}
    saved = checkpoint.load(encoded | {"state": kept}, trainer.device, like=like)
    groups = optimizer.state_dict()["param_groups"]
    if same_class:
        groups = [ours | theirs for ours, theirs in zip(groups, saved["groups"], strict=True)]
        state = {i: saved["state"][name] for i, name in enumerate(names) if name in saved["state"]}
        optimizer.load_state_dict({"state": state, "param_groups": groups, **saved["other"]})
    else:
        trainer.report(f"The optimizer was {saved['class']}; its state starts afresh.", "WARNING")
        for group, theirs in zip(optimizer.param_groups, saved["groups"], strict=True):
            group["lr"] = theirs["lr"]
    if saved["scheduler_class"] != type(trainer.scheduler).__name__:
        _apply_changes(trainer, saved["built_with"])
        _start_new_schedule(trainer)
        return
    if saved["scheduler"] is not None:
        trainer.scheduler.load_state_dict(saved["scheduler"])
    _apply_changes(trainer, saved["built_with"])


def _apply_changes(trainer: Trainer, before: list[dict[str, Any]]) -> None:
    """A hyperparameter that differs from the saved run's start replaces the restored one."""
    now = trainer._engine.built_with["optimizer"]
    schedulers = [trainer.scheduler, *getattr(trainer.scheduler, "_schedulers", ())]
    for index, (group, old, new) in enumerate(
        zip(trainer.optimizer.param_groups, before, now, strict=False)
    ):
        group.update(
            {key: value for key, value in new.items() if key != "lr" and old.get(key) != value}
        )
        if old["lr"] != new["lr"]:
            trainer.report(f"The base learning rate changed: {old['lr']:g} -> {new['lr']:g}")
            group["lr"] = new["lr"] * (group["lr"] / old["lr"] if old["lr"] else 1)
            if "initial_lr" in group:
                group["initial_lr"] = new["lr"]
            for scheduler in (s for s in schedulers if hasattr(s, "base_lrs")):
                scheduler.base_lrs[index] = new["lr"]


def _start_new_schedule(trainer: Trainer) -> None:
    trainer.report("The scheduler is of another class; it goes on from this step.", "WARNING")
    for group, built in zip(
        trainer.optimizer.param_groups, trainer._engine.built_with["optimizer"], strict=False
    ):
        group["lr"] = built["lr"]
    if trainer.scheduler is not None and not follows_metric(trainer.scheduler):
        vars(trainer.optimizer)["_opt_called"] = True  # or torch warns of a step out of order
        for _ in range(trainer.global_step):
            trainer.scheduler.step()
