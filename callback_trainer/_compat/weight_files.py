"""Which tensors in a model's files make each of its weights, by transformers' own rules."""

import collections
import copy
import functools
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor, nn

from . import find

_RULES = (
    "conversion_mapping:get_model_conversion_mapping",
    "core_model_loading:WeightConverter",
    "core_model_loading:dot_natural_key",
    "core_model_loading:rename_source_key",
)


class _Source(NamedTuple):
    """One tensor in the files, and the converter's pattern that it matches, if any."""

    file: str
    key: str
    pattern: str | None

    def read(self) -> Tensor:
        with safe_open(self.file, framework="pt") as file:
            return file.get_tensor(self.key)  # type: ignore[no-any-return]


def match_files(model: Any, files: list[str]) -> dict[str, Any] | None:
    """A reader for each of the model's names, or `None` if transformers has renamed its rules."""
    found = [find(f"transformers.{name}") for name in _RULES]
    if None in found:
        return None
    get_model_conversion_mapping, converter_class, dot_natural_key, rename_source_key = found
    state, prefix = model.state_dict(), model.base_model_prefix
    rules = get_model_conversion_mapping(model)
    converters = [rule for rule in rules if isinstance(rule, converter_class)]
    renamings = [rule for rule in rules if not isinstance(rule, converter_class)]
    file_of: dict[str, str] = {}
    for path in files:
        with safe_open(path, framework="pt") as file:
            file_of |= dict.fromkeys(file.keys(), path)
    sources = collections.defaultdict(list)
    for key in sorted(file_of, key=dot_natural_key):  # experts are stacked in this order
        name, pattern = rename_source_key(key, renamings, converters, prefix, state)
        if name not in state and key in state:
            name, pattern = key, None
        if name in state:
            sources[name].append(_Source(file_of[key], key, pattern))
    converter_of = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    return {
        name: parts[0].read
        if parts[0].pattern is None
        else functools.partial(_convert, model, name, converter_of[parts[0].pattern], parts)
        for name, parts in sources.items()
    }


def _convert(model: Any, name: str, converter: Any, parts: list[_Source]) -> Tensor:
    converter = copy.deepcopy(converter)
    for part in parts:
        converter.add_tensor(name, part.key, part.pattern, part.read)
    converted = converter.convert(name, model=model, config=model.config)[name]
    return converted[0] if isinstance(converted, list) else converted  # type: ignore[no-any-return]


@torch.no_grad()
def initialise_layer(model: Any, layer: nn.Module) -> bool:
    """Give a layer on the meta device values, as `from_pretrained` would. False if it fails."""
    layer.to_empty(device="cpu", recurse=False)
    weights = list(layer.parameters(recurse=False))
    for weight in weights:
        weight.fill_(torch.nan)
    if hasattr(model, "_init_weights"):
        model._init_weights(layer)
    return not any(weight.isnan().any() for weight in weights)
