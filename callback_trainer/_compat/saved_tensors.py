"""Keeps no activation that is one cheap step away from others which autograd keeps anyway.

In a transformer those are the products in its norms and gated layers: two fifths of the memory
of the forward pass. The backward pass makes them again, to the same bits.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import find

# For a kind of autograd node: its function, and the names under which it keeps its inputs.
_CHEAP: dict[str, tuple[Callable[..., Tensor], tuple[str, ...]]] = {
    "MulBackward0": (torch.mul, ("self", "other")),
    "SiluBackward0": (F.silu, ("self",)),
}


def fewer_activations() -> contextlib.AbstractContextManager[Any]:
    """Steps aside for hooks that are there already, such as `save_on_cpu`."""
    present_hooks = _hooks_getter()
    if present_hooks is None or present_hooks(True) is not None:
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(_pack, _unpack)


@functools.cache
def _hooks_getter() -> Any:
    """torch's function for the hooks in force, or `None` if it lacks any name that is used here."""
    needed = ["torch:Tensor._base", "torch:Tensor._version"]
    needed += ["torch:_C._autograd.SavedTensor.unpack_hook"]
    for kind, (_, inputs) in _CHEAP.items():
        for slot in ("_saved", "_raw_saved"):
            needed += [f"torch:_C._functions.{kind}.{slot}_{name}" for name in inputs]
    if any(find(name) is None for name in needed):
        return None
    return find("torch:_C._autograd._top_saved_tensors_default_hooks")


def _pack(tensor: Tensor) -> Callable[[], Tensor]:
    whole = tensor if tensor._base is None else tensor._base
    node = whole.grad_fn
    function, inputs = _CHEAP.get(type(node).__name__, (None, ()))
    # An input that is not kept, or is kept by activation checkpointing, has no hook of ours.
    hooks = [getattr(node, f"_raw_saved_{name}").unpack_hook for name in inputs]
    if function is None or whole._version or any(hook is not _unpack for hook in hooks):
        return _kept(tensor)
    if tensor.dtype != whole.dtype or not whole.is_contiguous():
        return _kept(tensor)
    layout = tensor.shape, tensor.stride(), tensor.storage_offset()

    @functools.cache  # the next product may need it too, and it goes with its node's backward pass
    def again() -> Tensor:
        with torch.no_grad():
            made = function(*(getattr(node, f"_saved_{name}") for name in inputs))
            return made.contiguous().as_strided(*layout)

    return again


def _kept(tensor: Tensor) -> Callable[[], Tensor]:
    kept, version = tensor.detach(), tensor._version

    def checked() -> Tensor:
        if kept._version != version:  # autograd makes this check itself only without hooks
            raise RuntimeError(
                "A tensor that the backward pass needs was changed in place after the forward pass."
            )
        return kept

    return checked


def _unpack(packed: Callable[[], Tensor]) -> Tensor:
    return packed()
