"""What torch keeps to itself about modules and sparse tensors."""

import torch
from torch import Tensor, nn


def saved_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's own buffers that `state_dict` holds, and also those that are `None` for now."""
    buffers = getattr(module, "_buffers", None) or dict(module.named_buffers(recurse=False))
    unsaved = getattr(module, "_non_persistent_buffers_set", ())
    return {name: buffer for name, buffer in buffers.items() if name not in unsaved}


def without_compilation(model: nn.Module) -> nn.Module:
    """The module that `torch.compile` has wrapped, or the model itself."""
    return dict(model.named_children()).get("_orig_mod", model)


def coordinates(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """A sparse tensor's indices and values. Without the private way, repeats are merged."""
    if hasattr(torch.Tensor, "_indices") and hasattr(torch.Tensor, "_values"):
        return tensor._indices(), tensor._values()
    merged = tensor.coalesce()
    return merged.indices(), merged.values()
