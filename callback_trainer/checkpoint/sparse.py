"""Sparse tensors as the ordinary tensors that they consist of. A dense copy need not fit."""

from typing import Any

import torch

from .._compat.torch_modules import coordinates

_BY_ROW = ("crow_indices", "col_indices", "values")
_BY_COLUMN = ("ccol_indices", "row_indices", "values")
_COMPRESSED = {
    torch.sparse_csr: _BY_ROW,
    torch.sparse_bsr: _BY_ROW,
    torch.sparse_csc: _BY_COLUMN,
    torch.sparse_bsc: _BY_COLUMN,
}


def is_sparse(value: object) -> bool:
    return isinstance(value, torch.Tensor) and (value.is_sparse or value.layout in _COMPRESSED)


def sparse_parts(tensor: torch.Tensor) -> dict[str, torch.Tensor]:
    """Indices and values as they are: merging repeated indices would change later rounding."""
    tensor = tensor.detach()
    if tensor.is_sparse:
        indices, values = coordinates(tensor)
        return {"indices": indices, "values": values}
    return {name: getattr(tensor, name)() for name in _COMPRESSED[tensor.layout]}


def describe_sparse(tensor: torch.Tensor) -> dict[str, Any]:
    return {
        "layout": str(tensor.layout).removeprefix("torch."),
        "shape": list(tensor.shape),
        "coalesced": tensor.is_sparse and tensor.is_coalesced(),
        "parts": sparse_parts(tensor),
    }


def rebuild_sparse(described: dict[str, Any]) -> torch.Tensor:
    layout, parts = getattr(torch, described["layout"]), described["parts"]
    options = {"size": described["shape"], "device": parts["values"].device}
    if layout is torch.sparse_coo:
        return torch.sparse_coo_tensor(
            **parts, **options, is_coalesced=described["coalesced"], check_invariants=True
        )
    compressed, plain, values = (parts[name] for name in _COMPRESSED[layout])
    # Unchecked: torch computes with unsorted indices, but its check refuses them.
    return torch.sparse_compressed_tensor(
        compressed, plain, values, **options, layout=layout, check_invariants=False
    )
