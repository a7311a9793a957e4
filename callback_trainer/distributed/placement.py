"""The steps of placing a model that all strategies share."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from ..config.errors import ConfigError
from .buckets import follow_main
from .buffers import SharedBuffers
from .ranks import Ranks, checksum
from .stored import StoredParameter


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
    """Placing may make new parameters, which optimizers that were passed in must follow."""
    before = dict(model.named_parameters())
    yield
    now = dict(model.named_parameters(remove_duplicate=False))
    after = {id(old): now[name] for name, old in before.items()}
    for optimizer in given.values() if isinstance(given, Mapping) else [given]:
        for group in () if callable(optimizer) else getattr(optimizer, "param_groups", ()):
            group["params"][:] = [after.get(id(p), p) for p in group["params"]]
