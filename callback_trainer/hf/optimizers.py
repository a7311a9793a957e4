"""The optimizer and the schedule that `TrainingArguments` name, as transformers builds them."""

from collections.abc import Collection
from typing import Any

import transformers
from torch import nn
from torch.optim import Optimizer

from ..config.errors import ConfigError
from .arguments import changed, plain

_ADAM = {"adam_beta1": ("betas", 0), "adam_beta2": ("betas", 1), "adam_epsilon": ("eps", None)}


def make_optimizer(
    cls: Any, options: dict[str, Any], model: nn.Module, decayed: Collection[str], args: Any
) -> Any:
    picks_its_parameters = not options.keys().isdisjoint({"params", "model", "optimizer_dict"})
    # transformers keeps the embeddings of an 8-bit optimizer in 32 bits, behind its back.
    is_special = picks_its_parameters or options.get("optim_bits") == 8
    if is_special or not (isinstance(cls, type) and issubclass(cls, Optimizer)):
        raise ConfigError(
            f"optim={plain(args.optim)!r} needs transformers' own loop. Choose another, or build "
            "the optimizer yourself and pass it as optimizers=(optimizer, None)."
        )
    # Frozen parameters are included, so that the script can still unfreeze them.
    named = {name: p for name, p in model.named_parameters() if p.is_floating_point()}
    groups = [
        {"params": [named[n] for n in named if n in decayed], "weight_decay": args.weight_decay},
        {"params": [named[n] for n in named if n not in decayed], "weight_decay": 0.0},
    ]
    return cls([group for group in groups if group["params"]], **options)


def refuse_overruled(args: Any, optimizer: Optimizer) -> None:
    """The arguments that an optimizer of the script's own does not follow."""
    differing = changed(args)
    overruled: list[str] = [name for name in ("optim", "optim_args") if name in differing]
    for name, (key, index) in _ADAM.items():
        held = [group[key] for group in optimizer.param_groups if key in group]
        values = held if index is None else [pair[index] for pair in held]
        if name in differing and differing[name] not in values:
            overruled.append(name)
    if overruled:
        raise ConfigError(
            f"args.{overruled[0]} is set, but the optimizer that was passed in is made without "
            "it. Remove the argument, or the optimizer."
        )


def make_scheduler(name: str, optimizer: Optimizer, warmup: int, total: int, args: Any) -> Any:
    if name == "greedy":
        raise ConfigError("The greedy schedule cannot be honoured. Use 'reduce_lr_on_plateau'.")
    return transformers.get_scheduler(name, optimizer, warmup, total, args.lr_scheduler_kwargs)
