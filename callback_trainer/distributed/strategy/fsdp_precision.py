"""bf16 under FSDP: weights are gathered in half precision, and reduced in float32.

Autocast alone would gather float32 weights, and keep a half copy of the whole model for the
backward pass. Inputs are left to autocast, which rounds only what it must.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy

from ...tensors import map_tensors


def policy(dtype: torch.dtype | None) -> MixedPrecisionPolicy:
    if dtype is None:
        return MixedPrecisionPolicy()
    return MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)


def full_precision_layers(model: nn.Module) -> list[nn.Module]:
    """Batch norms, whose weights must have the dtype of their running statistics."""
    norms = (m for m in model.modules() if hasattr(m, "running_mean"))
    return [norm for norm in norms if getattr(norm, "affine", False) and norm is not model]


def cast_where_autocast_does_not(
    model: nn.Module, dtype: torch.dtype, device: torch.device
) -> None:
    def cast(module: nn.Module, args: Any, kwargs: Any) -> Any:
        return map_tensors(functools.partial(_as_half, dtype), (args, kwargs))

    def outside_autocast(module: nn.Module, args: Any, kwargs: Any) -> Any:
        return None if torch.is_autocast_enabled(device.type) else cast(module, args, kwargs)

    model.register_forward_pre_hook(torch.compiler.disable(outside_autocast), with_kwargs=True)
    if device.type == "cpu":  # where these take no float32 input with half weights
        for module in model.modules():
            if isinstance(module, nn.LayerNorm | nn.GroupNorm) and module.weight is not None:
                module.register_forward_pre_hook(torch.compiler.disable(cast), with_kwargs=True)


def _as_half(dtype: torch.dtype, item: Any) -> Any:
    return item.to(dtype) if isinstance(item, Tensor) and item.is_floating_point() else item
