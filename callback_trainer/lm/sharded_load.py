"""Opening a Hugging Face model without reading its weights."""

import contextlib
import copy
import functools
import json
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor

from .._compat.weight_files import initialise_layer, match_files
from ..config.imports import import_extra
from ..distributed.placement.lazy_parameters import StoredParameter, replace_parameters
from ..randomness import preserved_randomness

_LOCATING = {"revision", "subfolder", "cache_dir", "local_files_only", "token"}
_CHANGING_THE_WEIGHTS = {
    *("quantization_config", "device_map", "gguf_file", "variant", "key_mapping"),
    *("ignore_mismatched_sizes", "kernel_config", "fusion_config"),
}


class MustLoadWhole(Exception):
    """This model's weights cannot be left in their files. The message says why."""


def open_pretrained(auto: Any, name: str, **options: Any) -> Any:
    """Like `auto.from_pretrained(name, **options)`, but each weight is a `StoredParameter`."""
    if changing := sorted(_CHANGING_THE_WEIGHTS.intersection(options)):
        raise MustLoadWhole(f"{changing[0]} is set")
    files = _find_files(name, {key: options[key] for key in _LOCATING.intersection(options)})
    # There are no Hub kernels for the meta device.
    model = auto.from_pretrained(name, **options | {"device_map": "meta", "use_kernels": False})
    if getattr(model, "is_quantized", False):
        raise MustLoadWhole("it is quantised")
    readers = match_files(model, files)
    if readers is None:
        raise MustLoadWhole("this version of transformers matches files to weights in a new way")
    saved = model.state_dict(keep_vars=True)
    by_tensor = {id(saved[key]): read for key, read in readers.items()}
    for first, second in _tied_in_files(saved, readers):
        if not torch.equal(readers[first](), readers[second]()):
            raise MustLoadWhole(f"{first} and {second} are tied, but differ in its files")
    _initialise_head(model, [key for key, tensor in saved.items() if id(tensor) not in by_tensor])
    # Rotary tables and the like are in no file: the constructor computes them.
    with preserved_randomness(), init_empty_weights(include_buffers=False):
        computed = type(model)(copy.deepcopy(model.config))
    for key, buffer in list(model.named_buffers(remove_duplicate=False)):
        values = by_tensor[id(buffer)]() if id(buffer) in by_tensor else computed.get_buffer(key)
        owner, _, attribute = key.rpartition(".")
        setattr(model.get_submodule(owner), attribute, values.to(buffer.dtype, copy=True))
    replace_parameters(
        model, lambda p: StoredParameter.like(p, by_tensor[id(p)]) if p.is_meta else p
    )
    if options.get("use_kernels"):
        model.set_use_kernels(True)
    return model


def _find_files(name: str, where: dict[str, Any]) -> list[str]:
    find = functools.partial(import_extra("transformers.utils", "hf").cached_file, name, **where)
    with contextlib.suppress(OSError):
        return [find("model.safetensors")]
    try:
        index = find("model.safetensors.index.json")
    except OSError:
        raise MustLoadWhole("it has no model.safetensors") from None
    parts = json.loads(Path(index).read_bytes())["weight_map"].values()
    return [find(part) for part in sorted(set(parts))]


def _initialise_head(model: Any, missing: list[str]) -> None:
    """A new head is small, so every process makes the whole of it."""
    for key in missing:
        if model.can_generate() or key.startswith(f"{model.base_model_prefix}."):
            raise MustLoadWhole(f"its files lack {key}")
    for owner in dict.fromkeys(key.rpartition(".")[0] for key in missing):
        if not initialise_layer(model, model.get_submodule(owner)):
            raise MustLoadWhole(f"its files lack {owner}")


def _tied_in_files(saved: dict[str, Tensor], readers: dict[str, Any]) -> list[tuple[str, str]]:
    first_names: dict[int, str] = {}
    pairs = [(first_names.setdefault(id(saved[name]), name), name) for name in readers]
    return [(first, second) for first, second in pairs if first != second]
