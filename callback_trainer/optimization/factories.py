"""Making optimizers from the config, or checking those that were passed in against it."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from ..config.choices import is_chosen
from ..config.errors import ConfigError
from ..config.schema import TrainerConfig
from ..distributed.dtensor import is_sharded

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


def make_optimizer(given: Any, model: nn.Module, config: TrainerConfig) -> Any:
    """An optimizer, or a dict of them by name."""
    # Frozen parameters are included, so that a callback can unfreeze them later.
    parameters = [p for p in model.parameters() if p.is_floating_point() or p.is_complex()]
    if not any(parameter.requires_grad for parameter in parameters):
        raise ConfigError("The model has no parameter to train. Add one, or set requires_grad.")
    if given is None and config.optimizer == "muon":
        return _muon_and_adamw(model, parameters, config)
    if given is None:
        return _named(config.optimizer, model, parameters, config)
    if config.no_decay and not isinstance(given, type):
        raise ConfigError(
            "The config sets no_decay, but the optimizer that was passed in has its own groups. "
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
    for key, name in _HYPERPARAMETERS.items():
        found[key] = [group.get(f"initial_{name}", group.get(name, 0)) for group in groups]
    found["learning_rate"] += [group["max_lr"] for group in groups if "max_lr" in group]
    return [k for k in found if is_chosen(config, k) and getattr(config, k) not in found[k]]


def _settings(config: TrainerConfig) -> dict[str, Any]:
    return {name: getattr(config, key) for key, name in _HYPERPARAMETERS.items()}


def _build(
    given: Any, model: nn.Module, parameters: list[nn.Parameter], config: TrainerConfig
) -> Any:
    if isinstance(given, type):
        accepted = inspect.signature(given).parameters
        settings = {name: value for name, value in _settings(config).items() if name in accepted}
        return given(_groups(model, parameters, config), **settings)
    if callable(given):
        wants_model = next(iter(inspect.signature(given).parameters), None) == "model"
        return given(model if wants_model else parameters)
    return given


def _named(
    name: str, model: nn.Module, parameters: list[nn.Parameter], config: TrainerConfig
) -> Any:
    settings = _settings(config)
    devices = _FUSED_ON.get(name, ()) if config.fused_optimizer else ()
    if name == "adafactor" and any(is_sharded(p) and p.dim() > 1 for p in parameters):
        raise ConfigError("torch's Adafactor cannot step sharded weights. Choose adamw or muon.")
    if name == "sgd" and any(map(is_sharded, parameters)):
        devices = ()  # torch cannot run that kernel on shards
    has_sparse_gradients = any(getattr(m, "sparse", False) is True for m in model.modules())
    if not has_sparse_gradients and all(p.device.type in devices and _fuses(p) for p in parameters):
        settings["fused"] = True
    return _CLASSES[name](_groups(model, parameters, config), **settings)


def _fuses(parameter: nn.Parameter) -> bool:
    """A fused kernel walks memory in order, so it would scramble a slice of a larger tensor."""
    if not parameter.is_floating_point() or parameter.layout is not torch.strided:
        return False
    return parameter.is_contiguous() or parameter.stride() == torch.empty_like(parameter).stride()


def _groups(model: nn.Module, parameters: list[nn.Parameter], config: TrainerConfig) -> list[Any]:
    if not config.no_decay:
        return parameters
    exempt = _biases_and_norms(model)
    groups: list[dict[str, Any]] = [
        {"params": [p for p in parameters if id(p) not in exempt]},
        {"params": [p for p in parameters if id(p) in exempt], "weight_decay": 0.0},
    ]
    return [group for group in groups if group["params"]]


def _biases_and_norms(model: nn.Module) -> set[int]:
    return {
        id(parameter)
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if parameter.dim() < 2 or name == "bias" or type(module).__name__.endswith("Norm")
    }


def _muon_and_adamw(
    model: nn.Module, parameters: list[nn.Parameter], config: TrainerConfig
) -> dict[str, Any]:
    at_the_ends = {id(p) for module in _embeddings_and_head(model) for p in module.parameters()}
    hidden = {id(p) for p in parameters if p.dim() == 2} - at_the_ends - _biases_and_norms(model)
    if not hidden:
        raise ConfigError(
            "Muon is for hidden matrices, and this model has none besides its embeddings and its "
            "last layer. Set `optimizer: adamw`."
        )
    # Scaled so that one learning rate and one decay suit both optimizers.
    muon = torch.optim.Muon(
        [p for p in parameters if id(p) in hidden],
        adjust_lr_fn="match_rms_adamw",
        **_settings(config),
    )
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
