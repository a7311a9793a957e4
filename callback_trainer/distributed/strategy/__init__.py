"""The ways of sharing a model between processes, and the choice among them."""

import torch

from ...config.errors import ConfigError
from ...config.schema import TrainerConfig
from ..comm import Ranks
from .base import Strategy
from .ddp import DDPStrategy
from .mesh import Layout

__all__ = ["Strategy", "choose_strategy"]


def choose_strategy(
    config: TrainerConfig, ranks: Ranks, device: torch.device, half: torch.dtype | None
) -> Strategy:
    """`half` is the dtype of mixed precision."""
    shard_size = config.shard_size
    if config.strategy == "fsdp":
        layout = Layout.of(ranks.data_size, shard_size, config.tensor_parallel)
    elif shard_size is None:
        layout = Layout(ranks.data_size, 1, config.tensor_parallel)
    else:
        raise ConfigError("shard_size is for `strategy: fsdp`. Set that too, or neither.")
    if layout.shard == layout.tensor == 1:
        return DDPStrategy(ranks, device)
    from .fsdp import FSDPStrategy  # it loads slowly

    return FSDPStrategy(ranks, device, layout, half)
