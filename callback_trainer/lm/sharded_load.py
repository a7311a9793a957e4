"""Opening a Hugging Face model without reading its weights. Import this module late."""

import collections
import copy
import functools
import json
from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate import init_empty_weights
from safetensors import safe_open
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key
from transformers.utils import cached_file

from ..distributed.placement.lazy_parameters import StoredParameter, replace_parameters
from ..randomness import preserved_randomness

_LOCATING = {"revision", "subfolder", "cache_dir", "local_files_only", "token"}
_CHANGING_THE_WEIGHTS = {
    *("quantization_config", "device_map", "gguf_file", "variant", "key_mapping"),
    *("ignore_mismatched_sizes", "kernel_config", "fusion_config"),
}


class MustLoadWhole(Exception):
    """This model's weights cannot be left in their files. The message says why."""


class _Source(NamedTuple):
    """One tensor in the files, and the converter's pattern that it matches, if any."""

    file: str
    key: str
    pattern: str | None

    def read(self) -> Tensor:
        with safe_open(self.file, framework="pt") as file:
            return file.get_tensor(self.key)  # type: ignore[no-any-return]


def open_pretrained(auto: Any, name: str, **options: Any) -> Any:
    """Like `auto.from_pretrained(name, **options)`, but each weight is a `StoredParameter`."""
    if changing := sorted(_CHANGING_THE_WEIGHTS.intersection(options)):
        raise MustLoadWhole(f"{changing[0]} is set")
    files = _find_files(name, {key: options[key] for key in _LOCATING.intersection(options)})
    # There are no Hub kernels for the meta device.
    model = auto.from_pretrained(name, **options | {"device_map": "meta", "use_kernels": False})
    if getattr(model, "is_quantized", False):
        raise MustLoadWhole("it is quantised")
    readers = _match_files(model, files)
    saved = model.state_dict(keep_vars=True)
    by_tensor = {id(saved[key]): read for key, read in readers.items()}
    if missing := [key for key, tensor in saved.items() if id(tensor) not in by_tensor]:
        raise MustLoadWhole(f"its files lack {missing[0]}")
    for first, second in _tied_in_files(saved, readers):
        if not torch.equal(readers[first](), readers[second]()):
            raise MustLoadWhole(f"{first} and {second} are tied, but differ in its files")
    # Rotary tables and the like are in no file: the constructor computes them.
    with preserved_randomness(), init_empty_weights(include_buffers=False):
        computed = type(model)(copy.deepcopy(model.config))
    for key, buffer in list(model.named_buffers(remove_duplicate=False)):
        values = by_tensor[id(buffer)]() if key in saved else computed.get_buffer(key)
        owner, _, attribute = key.rpartition(".")
        setattr(model.get_submodule(owner), attribute, values.to(buffer.dtype, copy=True))
    replace_parameters(model, lambda p: StoredParameter.like(p, by_tensor[id(p)]))
    if options.get("use_kernels"):
        model.set_use_kernels(True)
    return model


def _find_files(name: str, where: dict[str, Any]) -> list[str]:
    find = functools.partial(cached_file, name, **where)
    if single := find("model.safetensors", _raise_exceptions_for_missing_entries=False):
        return [single]
    index = find("model.safetensors.index.json", _raise_exceptions_for_missing_entries=False)
    if not index:
        raise MustLoadWhole("it has no model.safetensors")
    parts = json.loads(Path(index).read_bytes())["weight_map"].values()
    return [find(part) for part in sorted(set(parts))]


def _match_files(model: Any, files: list[str]) -> dict[str, Any]:
    """A reader for each of the model's names, by transformers' own rules for older layouts."""
    state, prefix = model.state_dict(), model.base_model_prefix
    rules = get_model_conversion_mapping(model)
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    renamings = [rule for rule in rules if not isinstance(rule, WeightConverter)]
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


def _tied_in_files(saved: dict[str, Tensor], readers: dict[str, Any]) -> list[tuple[str, str]]:
    first_names: dict[int, str] = {}
    pairs = [(first_names.setdefault(id(saved[name]), name), name) for name in readers]
    return [(first, second) for first, second in pairs if first != second]
