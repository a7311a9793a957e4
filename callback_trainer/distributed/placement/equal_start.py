"""Making the model the same on every process before it trains."""

import torch
from torch import nn

from ...config.errors import ConfigError
from ..comm import Ranks, checksum
from .buckets import follow_main
from .buffers import SharedBuffers
from .lazy_parameters import StoredParameter


def refuse_different_models(model: nn.Module, ranks: Ranks) -> None:
    if ranks.size == 1:
        return
    shapes = [(p.shape, p.dtype, p.is_meta) for p in model.parameters()]
    (layout,) = ranks.tally("model", checksum((shapes, sum(1 for _ in model.modules()))))
    if not layout.is_unanimous:
        raise ConfigError("The processes built different models. Build the same one on each.")


def start_equal(model: nn.Module, ranks: Ranks, device: torch.device) -> None:
    """Give every rank the main process's values. What has none yet is left as it is."""
    if ranks.size == 1:
        return
    parameters = dict(model.named_parameters())
    # One rank may have edited a weight that the others have left in its file.
    in_memory = {name for name, p in parameters.items() if not isinstance(p, StoredParameter)}
    in_memory = ranks.merge("weights in memory", in_memory, lambda sets: set().union(*sets))
    sent = [p for name, p in parameters.items() if name in in_memory and not p.is_meta]
    follow_main([p for p in sent if not p.is_sparse], ranks)
    for parameter in (p for p in sent if p.is_sparse):
        values = ranks.on_main("a sparse parameter", parameter.detach().cpu)
        parameter.data = values.to(parameter.device)
    SharedBuffers(model, ranks, device, persistent_only=False).share(same_layout=False)
