"""What tells one model from another, apart from the weights that training changes."""

import dataclasses
import inspect
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from .._compat.loaded_weights import was_loaded
from ..config.credentials import hide
from ..core.errors import first_few
from .names import plain_modules, plain_name

Description = dict[str, Any]
_OF_THE_JOB = frozenset(
    {"training", "inplace", "gradient_checkpointing", "use_cache", "name_or_path", "seed"}
    | {"device", "dtype", "compute_dtype", "rank", "local_rank", "world_size"}
)
"""Attributes that say how and where a module runs, and not what it computes."""
_SAMPLED_TENSORS = 8
_SAMPLED_VALUES = 8
_as_loaded: weakref.WeakKeyDictionary[nn.Module, dict[str, list[float]]] = (
    weakref.WeakKeyDictionary()
)
"""A model that one trainer has trained may be handed to the next, and is still the same."""


def describe_model(model: nn.Module) -> Description:
    """Of a model that is not placed yet: its modules' settings, and where it was loaded from."""
    modules = plain_modules(model)
    name = next(filter(None, (vars(m).get("name_or_path") for m in modules.values())), None)
    if name and model not in _as_loaded:
        _as_loaded[model] = _sample_loaded_weights(model)
    return {
        "modules": {path: _describe_module(module) for path, module in modules.items()},
        "name": name and hide(str(name)),
        "loaded": _as_loaded[model] if name else {},
    }


def _describe_module(module: nn.Module) -> dict[str, str]:
    settings = dict(vars(module))
    if (config := settings.get("config")) is not None and not isinstance(config, Mapping):
        # transformers gives one config to many modules, of which the named ones are few.
        is_owner = "name_or_path" in settings or not hasattr(config, "name_or_path")
        settings["config"] = getattr(config, "__dict__", None) if is_owner else None
    # Placing the model changes its classes in place, into subclasses that torch makes.
    own_class = next(c for c in type(module).__mro__ if "torch.distributed" not in c.__module__)
    return {"class": own_class.__name__, **hide(dict(_plain_settings(settings, "")))}


def _plain_settings(values: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, str]]:
    """Numbers, words and functions. Paths and objects may differ from one start to the next."""
    for key, value in values.items():
        if not isinstance(key, str) or key.startswith("_") or key in _OF_THE_JOB:
            continue
        if dataclasses.is_dataclass(value) and not prefix:
            value = getattr(value, "__dict__", None)
        if isinstance(value, dict) and prefix.count(".") < 2 and len(value) < 200:
            yield from _plain_settings(value, f"{prefix}{key}.")
        elif inspect.isroutine(value) and key != "forward":
            yield prefix + key, getattr(value, "__name__", "")
        elif _is_plain(value):
            yield prefix + key, repr(value)


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return 0 < len(value) <= 8 and all(map(_is_plain, value))
    return isinstance(value, bool | int | float) or (type(value) is str and value.isidentifier())


def _sample_loaded_weights(model: nn.Module) -> dict[str, list[float]]:
    """A few values of the matrices that came from files. A new head starts at random."""
    loaded = [
        (plain_name(name), weight)
        for name, weight in model.named_parameters()
        if weight.dim() == 2 and not weight.is_meta and was_loaded(weight)
    ]
    samples = {}
    for name, weight in loaded[:: max(1, len(loaded) // _SAMPLED_TENSORS)]:
        values = weight.read() if hasattr(weight, "read") else weight.data  # it may be in its file
        row = values[len(values) // 2, :_SAMPLED_VALUES].to(weight.dtype)
        samples[f"{name} {weight.dtype}"] = row.float().nan_to_num().tolist()
    return samples


def model_difference(then: Description, now: Description) -> str | None:
    """How two descriptions differ, in words that follow "The model"."""
    if _has_other_source(then, now):
        if then["name"] == now["name"]:
            return f"was loaded from {now['name']}, which has other weights by now"
        return f"was loaded from {then['name']}, and is now loaded from {now['name']}"
    before, after = then["modules"], now["modules"]
    changes = []
    if gone := [f"{path} ({before[path]['class']})" for path in before if path not in after]:
        changes.append(f"no longer has {first_few(gone)}")
    if added := [f"{path} ({after[path]['class']})" for path in after if path not in before]:
        changes.append(f"had no {first_few(added)}")
    for path in filter(after.__contains__, before):
        for key, old in before[path].items():
            # A setting that only one side has may come from another version of a library.
            if (new := after[path].get(key, old)) != old:
                changes.append(f"had {key} {old}{path and f' in {path}'}, and has {new}")
    return first_few(changes, "; ") if changes else None


def _has_other_source(then: Description, now: Description) -> bool:
    """A moved folder has the same weights, and a program may start some loaded layers afresh."""
    common = then["loaded"].keys() & now["loaded"].keys()
    same = [then["loaded"][key] == now["loaded"][key] for key in common]
    if then["name"] == now["name"]:
        return bool(same) and not any(same)
    return not (same and all(same)) and bool(then["name"] and now["name"])
