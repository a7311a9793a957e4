"""Nested state as JSON plus named tensors, so that loading never runs code."""

import base64
import collections
import pathlib
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from ..distributed.dtensor import is_sharded
from .errors import CheckpointError
from .sparse import describe_sparse, is_sparse, rebuild_sparse

_TAG = "__type__"
_COLLECTIONS: dict[str, Any] = {
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "Size": torch.Size,
}
_MAPPINGS: dict[str, Any] = {
    cls.__name__: cls for cls in (dict, collections.OrderedDict, collections.Counter)
}
_FACTORIES: dict[str, Any] = {cls.__name__: cls for cls in (int, float, str, list, dict, set)}


class Encoder:
    """Collects the tensors of the values that it encodes. One that appears twice is kept once."""

    def __init__(self, prefix: str = "") -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self._prefix = prefix
        self._keys: dict[int, str] = {}

    def encode(self, value: Any, path: str) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, float, str):
            return value
        if isinstance(value, torch.Tensor):
            if is_sparse(value):
                return _tagged("sparse_parts", self.encode(describe_sparse(value), path))
            _refuse_exotic(value, path)
            return _tagged("tensor", [self._keep(value, path), value.device.type != "cpu"])
        if kind is dict and _TAG not in value and all(type(key) is str for key in value):
            return {key: self.encode(item, f"{path}/{key}") for key, item in value.items()}
        if kind is list:
            return [self.encode(item, f"{path}/{index}") for index, item in enumerate(value)]
        if kind in _COLLECTIONS.values():
            return _tagged(kind.__name__, self.encode(list(value), path))
        if kind in _MAPPINGS.values():
            return _tagged(kind.__name__, self._pairs(value, path))
        if kind is collections.defaultdict and value.default_factory in _FACTORIES.values():
            return _tagged(
                "defaultdict", [value.default_factory.__name__, self._pairs(value, path)]
            )
        if kind is collections.deque:
            return _tagged("deque", [self.encode(list(value), path), value.maxlen])
        return self._encode_simple(value, path)

    def _encode_simple(self, value: Any, path: str) -> Any:
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcSUMm":
            data = self.encode(torch.from_numpy(np.array(value).reshape(-1).view(np.uint8)), path)
            shape = list(value.shape) if isinstance(value, np.ndarray) else None
            return _tagged("numpy", [data, value.dtype.str, shape])
        if type(value) is bytes:
            return _tagged("bytes", base64.b64encode(value).decode())
        if isinstance(value, pathlib.Path):
            return _tagged("path", str(value))
        if isinstance(value, torch.dtype | torch.device):
            return _tagged(type(value).__name__, str(value))
        raise CheckpointError(
            f"{path} cannot be stored: it is a {type(value).__qualname__}. A state_dict() may hold "
            "tensors, arrays, numbers, text, bytes, paths, and lists, tuples, sets and dicts "
            "of them."
        )

    def _pairs(self, mapping: Mapping[Any, Any], path: str) -> list[Any]:
        return [[self.encode(k, path), self.encode(v, f"{path}/{k}")] for k, v in mapping.items()]

    def _keep(self, tensor: torch.Tensor, path: str) -> str:
        if id(tensor) not in self._keys:
            # The shards of one tensor must have the same key on every rank.
            key = path if is_sharded(tensor) else self._prefix + path
            while key in self.tensors:
                key += "'"
            self._keys[id(tensor)] = key
            self.tensors[key] = tensor
        return self._keys[id(tensor)]


def _refuse_exotic(tensor: torch.Tensor, path: str) -> None:
    if re.match(r"torch\.(q|bits|u?int[1-7]$)", str(tensor.dtype)):
        problem = f"has the dtype {tensor.dtype}"
    elif tensor.layout is not torch.strided:
        problem = f"has the layout {tensor.layout}"
    elif tensor.is_nested:
        problem = "is nested"
    elif tensor.is_meta:
        problem = "is on the meta device"
    else:
        return
    raise CheckpointError(
        f"{path} cannot be stored: it {problem}. Convert it to an ordinary tensor, or keep it out "
        "of the state_dict."
    )


def _tagged(kind: str, value: Any) -> dict[str, Any]:
    return {_TAG: kind, "value": value}


def tensor_key(encoded: Any) -> str | None:
    """The key under which an encoded tensor is stored; `None` for any other value."""
    return (
        encoded["value"][0] if isinstance(encoded, dict) and encoded.get(_TAG) == "tensor" else None
    )


def stored_shape(
    encoded: Any, shape_of: Callable[[str], tuple[int, ...]]
) -> tuple[int, ...] | None:
    """The shape of an encoded tensor, sparse or not; `None` for any other value."""
    kind = encoded.get(_TAG) if isinstance(encoded, dict) else None
    if kind == "sparse_parts":
        return tuple(encoded["value"]["shape"])
    return shape_of(tensor_keys(encoded)[0]) if kind in ("tensor", "sparse") else None


def tensor_keys(encoded: Any) -> list[str]:
    if key := tensor_key(encoded):
        return [key]
    children = encoded.values() if isinstance(encoded, dict) else encoded
    return [k for c in children for k in tensor_keys(c)] if isinstance(encoded, dict | list) else []


def decode(encoded: Any, tensor: Callable[[str, bool], torch.Tensor]) -> Any:
    """`tensor(key, was_on_device)` supplies each tensor."""
    if isinstance(encoded, list):
        return [decode(item, tensor) for item in encoded]
    if not isinstance(encoded, dict):
        return encoded
    if _TAG not in encoded:
        return {key: decode(item, tensor) for key, item in encoded.items()}
    kind, value = encoded[_TAG], decode(encoded["value"], tensor)
    if kind in _MAPPINGS:
        return _MAPPINGS[kind](dict(value))
    return tensor(*value) if kind == "tensor" else (_COLLECTIONS | _DECODERS)[kind](value)


def _array(data: torch.Tensor, dtype: str, shape: list[int] | None) -> Any:
    flat = np.frombuffer(data.numpy().tobytes(), dtype=np.dtype(dtype)).copy()
    return flat[0] if shape is None else flat.reshape(shape)


def dtype_named(name: str) -> torch.dtype:
    dtype = getattr(torch, name.removeprefix("torch."), None)
    if not isinstance(dtype, torch.dtype):
        raise CheckpointError(f"The checkpoint uses the dtype {name}, which this torch lacks.")
    return dtype


_DECODERS: dict[str, Callable[[Any], Any]] = {
    "sparse": lambda value: value[0].to_sparse(value[1]),  # version 1
    "sparse_parts": rebuild_sparse,
    "defaultdict": lambda value: collections.defaultdict(_FACTORIES[value[0]], value[1]),
    "deque": lambda value: collections.deque(*value),
    "numpy": lambda value: _array(*value),
    "bytes": base64.b64decode,
    "path": pathlib.Path,
    "dtype": dtype_named,
    "device": torch.device,
}
