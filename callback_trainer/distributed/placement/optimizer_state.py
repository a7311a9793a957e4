"""Keeping an optimizer that the user has passed in with its parameters, as those are placed."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..dtensor import local, region


@contextlib.contextmanager
def optimizer_following(model: nn.Module, given: Any) -> Iterator[None]:
    """Optimizers that were passed in follow their parameters, with any state that they have."""
    before = dict(model.named_parameters())
    yield
    now = dict(model.named_parameters(remove_duplicate=False))
    after = {id(old): now[name] for name, old in before.items()}
    for optimizer in given.values() if isinstance(given, Mapping) else [given]:
        for group in () if callable(optimizer) else getattr(optimizer, "param_groups", ()):
            for index, old in enumerate(group["params"]):
                new = group["params"][index] = after.get(id(old), old)
                if old in optimizer.state:
                    state = optimizer.state.pop(old)
                    optimizer.state[new] = {k: _beside(new, k, v, group) for k, v in state.items()}


def _beside(parameter: Tensor, key: str, value: Any, group: dict[str, Any]) -> Any:
    """A piece of an optimizer's state, on the parameter's device and sharded as that is."""
    if not isinstance(value, Tensor):
        return value
    if key == "step" and not (group.get("fused") or group.get("capturable")):
        return value  # torch counts on the host, where reading it costs nothing
    if local(parameter) is parameter or value.shape != parameter.shape:
        return value.to(parameter.device)
    sharded = torch.empty_like(parameter, dtype=value.dtype)
    local(sharded).copy_(value[region(parameter)])
    return sharded
