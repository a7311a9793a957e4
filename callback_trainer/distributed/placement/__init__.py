"""The steps of placing a model that all strategies share."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from ...config.errors import ConfigError
from ..comm import Ranks, checksum
from ..dtensor import local, region
from .buckets import follow_main
from .buffers import SharedBuffers
from .lazy_parameters import StoredParameter


class MakeRoom(Protocol):
    def __call__(self, weight: float, may_rescale: bool) -> None:
        """Set the window's reference weight, or with `may_rescale` raise it, for such a batch."""


class Placing(NamedTuple):
    """What a strategy calls. It may keep `make_room`."""

    parallelize: Callable[[nn.Module, Any], object]
    init_weights: Callable[[nn.Module], object]
    make_room: MakeRoom


def start_equal(model: nn.Module, ranks: Ranks, device: torch.device) -> None:
    """Give every rank the main process's values. What has none yet is left as it is."""
    if ranks.size == 1:
        return
    parameters = dict(model.named_parameters())
    shapes = [(p.shape, p.dtype, p.is_meta) for p in parameters.values()]
    buffers = SharedBuffers(model, ranks, device, persistent_only=False)
    (layout,) = ranks.tally("model", checksum((shapes, sum(1 for _ in model.modules()))))
    if not layout.is_unanimous:
        raise ConfigError("The processes built different models. Build the same one on each.")
    # One rank may have edited a weight that the others have left in its file.
    in_memory = {name for name, p in parameters.items() if not isinstance(p, StoredParameter)}
    in_memory = ranks.merge("weights in memory", in_memory, lambda sets: set().union(*sets))
    sent = [p for name, p in parameters.items() if name in in_memory and not p.is_meta]
    follow_main([p for p in sent if not p.is_sparse], ranks)
    for parameter in (p for p in sent if p.is_sparse):
        values = ranks.on_main("a sparse parameter", parameter.detach().cpu)
        parameter.data = values.to(parameter.device)
    buffers.share(same_layout=False)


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
