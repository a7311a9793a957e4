"""Getting at a model's tensors, which may be sharded or sparse."""

from typing import Any

import torch
from torch import Tensor

from ..checkpoint.sparse import is_sparse, sparse_parts
from ..distributed.comm import Ranks
from ..distributed.dtensor import whole_in_slices


def base_model(model: Any) -> Any:
    """The model inside peft's wrapper, or the model itself."""
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def dense_tensors(state: dict[str, Any]) -> dict[str, Tensor]:
    """The tensors of a state dict. safetensors has no sparse ones, so they go by their parts."""
    tensors: dict[str, Tensor] = {}
    for name, value in state.items():
        if is_sparse(value):
            coordinates = value.detach().cpu().to_sparse_coo().coalesce()
            parts = sparse_parts(coordinates) | {"size": torch.tensor(value.shape)}
            tensors |= {f"{name}.{part}": tensor for part, tensor in parts.items()}
        elif isinstance(value, Tensor):
            tensors[name] = value
    return tensors


def whole_on_main(value: Tensor, ranks: Ranks) -> Tensor:
    """On the CPU. The other ranks, which must call this too, get a tensor on the meta device."""
    kept = [piece.cpu() for piece in whole_in_slices(value) if ranks.is_main]
    if not ranks.is_main:
        return hollow(value)
    return kept[0] if len(kept) == 1 else torch.cat(kept)


def hollow(value: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A tensor of the same shape that has no values."""
    return torch.empty(value.shape, dtype=dtype or value.dtype, device="meta")
