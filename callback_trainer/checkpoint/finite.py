"""Finding NaN and infinity in a state, without a copy of its size."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..distributed.dtensor import local


def not_finite(state: Mapping[str, Any]) -> list[str]:
    """The names of the tensors that hold such a value, in this process's share of them."""
    verdicts = {name: _is_finite(t) for name, t in state.items() if isinstance(t, Tensor)}
    return [name for name, finite in verdicts.items() if not finite]


def _is_finite(tensor: Any) -> Tensor | bool:
    values = local(tensor).detach()
    if values.layout is not torch.strided:
        values = values.to_sparse_coo().coalesce().values()
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    if not (values.is_floating_point() and values.element_size() > 1 and values.numel()):
        return True
    return torch.stack(torch.aminmax(values)).isfinite().all()
