"""Making optimizers from the config, or checking those that were passed in against it."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from ..config.choices import is_chosen
from ..config.errors import ConfigError
from ..config.schema import TrainerConfig
from ..core.errors import suggest
from ..distributed.dtensor import is_sharded
from .groups import HYPERPARAMETERS, PATTERNS, Grouping, biases_and_norms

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
_KERNEL_OPTIONS = {"fused", "foreach", "differentiable"}


def make_optimizer(given: Any, model: nn.Module, config: TrainerConfig) -> Any:
    """An optimizer, or a dict of them by name."""
    # Frozen parameters are included, so that a callback can unfreeze them later.
    parameters = [p for p in model.parameters() if p.is_floating_point() or p.is_complex()]
    if not any(parameter.requires_grad for parameter in parameters):
        raise ConfigError("The model has no parameter to train. Add one, or set requires_grad.")
    if given is None and config.optimizer == "muon":
        _refuse_unknown_options(config, [torch.optim.Muon, torch.optim.AdamW])
        return _muon_and_adamw(model, parameters, config)
    if given is None:
        _refuse_unknown_options(config, [_CLASSES[config.optimizer]])
        return _named(config.optimizer, model, parameters, config)
    if isinstance(given, type):
        _refuse_unknown_options(config, [given])
    elif config.no_decay or config.parameter_groups:
        key = "no_decay" if config.no_decay else "parameter_groups"
        raise ConfigError(
            f"The config sets {key}, but the optimizer that was passed in has its own groups. "
            "Remove the key, or pass the optimizer's class."
        )
    if isinstance(given, Mapping):
        made = {name: _build(each, model, parameters, config) for name, each in given.items()}
    else:
        made = _build(given, model, parameters, config)
    optimizers = made.values() if isinstance(made, Mapping) else [made]
    for key in contradicted_keys(optimizers, config):
        raise ConfigError(
            f"The config sets {key} to {getattr(config, key)}, but the optimizer that was passed "
            "in has its own. Remove the key, or the optimizer."
        )
    return made


def contradicted_keys(optimizers: Iterable[Any], config: TrainerConfig) -> list[str]:
    """The keys that the user set, and whose value none of the optimizers has."""
    optimizers = list(optimizers)
    groups = [group for each in optimizers for group in getattr(each, "param_groups", ())]
    found: dict[str, list[Any]] = {"optimizer": [type(o).__name__.lower() for o in optimizers]}
    for key, name in HYPERPARAMETERS.items():
        found[key] = [group.get(f"initial_{name}", group.get(name, 0)) for group in groups]
    found["learning_rate"] += [group["max_lr"] for group in groups if "max_lr" in group]
    keys = [k for k in found if is_chosen(config, k) and getattr(config, k) not in found[k]]
    # A scheduler may have changed a group's momentum, and an option need not be kept in groups.
    defaults = [getattr(each, "defaults", {}) for each in optimizers]
    for name, value in _options(config).items():
        kept = [each[name] for each in (*defaults, *groups) if name in each]
        is_taken = any(name in inspect.signature(type(each)).parameters for each in optimizers)
        if value not in kept and (kept or not is_taken):
            keys.append("optimizer_options")
    if config.parameter_groups and not any(PATTERNS in group for group in groups):
        keys.append("parameter_groups")
    return keys


def _options(config: TrainerConfig) -> dict[str, Any]:
    """YAML has no tuples, and torch's pairs, such as `betas`, are tuples."""
    return {k: tuple(v) if isinstance(v, list) else v for k, v in config.optimizer_options.items()}


def _refuse_unknown_options(config: TrainerConfig, classes: list[Any]) -> None:
    own_keys = {name: key for key, name in HYPERPARAMETERS.items()}
    known = {name for cls in classes for name in list(inspect.signature(cls).parameters)[1:]}
    for name in config.optimizer_options:
        if name in own_keys:
            raise ConfigError(f"optimizer_options has {name}. Set {own_keys[name]} in its place.")
        if name not in known:
            takers = " or ".join(cls.__name__ for cls in classes)
            raise ConfigError(
                f"optimizer_options has {name!r}, which is no argument of {takers}. "
                f"{suggest(name, sorted(known - own_keys.keys()))}"
            )


def _from_class(
    cls: Any, model: nn.Module, parameters: list[nn.Parameter], config: TrainerConfig, **more: Any
) -> Any:
    """With those of the config's settings that the class takes."""
    accepted = inspect.signature(cls).parameters
    settings = {name: getattr(config, key) for key, name in HYPERPARAMETERS.items()}
    settings = {k: v for k, v in (settings | more | _options(config)).items() if k in accepted}
    for key, name in HYPERPARAMETERS.items():
        if name not in accepted and any(getattr(each, key) for each in config.parameter_groups):
            raise ConfigError(f"parameter_groups sets {key}, and {cls.__name__} has none.")
    has_groups = config.no_decay or config.parameter_groups
    groups = Grouping(model, config).groups_of(parameters) if has_groups else parameters
    try:
        return cls(groups, **settings)
    except (ValueError, TypeError, IndexError, RuntimeError) as error:
        if not config.optimizer_options:
            raise
        raise ConfigError(
            f"{cls.__name__} refuses the optimizer_options {config.optimizer_options}: {error}"
        ) from error


def _build(
    given: Any, model: nn.Module, parameters: list[nn.Parameter], config: TrainerConfig
) -> Any:
    if isinstance(given, type):
        return _from_class(given, model, parameters, config)
    if callable(given):
        wants_model = next(iter(inspect.signature(given).parameters), None) == "model"
        return given(model if wants_model else parameters)
    return given


def _named(
    name: str, model: nn.Module, parameters: list[nn.Parameter], config: TrainerConfig
) -> Any:
    may_fuse = config.fused_optimizer and _KERNEL_OPTIONS.isdisjoint(config.optimizer_options)
    devices = _FUSED_ON.get(name, ()) if may_fuse else ()
    if name == "adafactor" and any(is_sharded(p) and p.dim() > 1 for p in parameters):
        raise ConfigError("torch's Adafactor cannot step sharded weights. Choose adamw or muon.")
    if name == "sgd" and any(map(is_sharded, parameters)):
        devices = ()  # torch cannot run that kernel on shards
    has_sparse_gradients = any(getattr(m, "sparse", False) is True for m in model.modules())
    if not has_sparse_gradients and all(p.device.type in devices and _fuses(p) for p in parameters):
        return _from_class(_CLASSES[name], model, parameters, config, fused=True)
    if may_fuse and all(parameter.is_cpu for parameter in parameters):
        # What torch chooses there anyway, but by looking at every parameter in every step.
        return _from_class(_CLASSES[name], model, parameters, config, foreach=False)
    return _from_class(_CLASSES[name], model, parameters, config)


def _fuses(parameter: nn.Parameter) -> bool:
    """A fused kernel walks memory in order, so it would scramble a slice of a larger tensor."""
    if not parameter.is_floating_point() or parameter.layout is not torch.strided:
        return False
    return parameter.is_contiguous() or parameter.stride() == torch.empty_like(parameter).stride()


def _muon_and_adamw(
    model: nn.Module, parameters: list[nn.Parameter], config: TrainerConfig
) -> dict[str, Any]:
    at_the_ends = {id(p) for module in _embeddings_and_head(model) for p in module.parameters()}
    hidden = {id(p) for p in parameters if p.dim() == 2} - at_the_ends - biases_and_norms(model)
    if not hidden:
        raise ConfigError(
            "Muon is for hidden matrices, and this model has none besides its embeddings and its "
            "last layer. Set `optimizer: adamw`."
        )
    # Scaled so that one learning rate and one decay suit both optimizers.
    matrices = [p for p in parameters if id(p) in hidden]
    muon = _from_class(torch.optim.Muon, model, matrices, config, adjust_lr_fn="match_rms_adamw")
    rest = [p for p in parameters if id(p) not in hidden]
    return {"muon": muon, "adamw": _named("adamw", model, rest, config)}


def _embeddings_and_head(model: Any) -> list[nn.Module]:
    modules = list(model.modules())
    embeddings: list[nn.Module] = [
        m for m in modules if isinstance(m, nn.Embedding | nn.EmbeddingBag)
    ]
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    if head is not None:
        return [*embeddings, head]
    return [*embeddings, *[m for m in modules if isinstance(m, nn.Linear)][-1:]]
