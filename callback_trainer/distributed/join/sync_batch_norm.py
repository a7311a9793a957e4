"""`SyncBatchNorm` has a collective in every pass, so no rank may leave a pass out."""

from typing import Any

import torch
from torch import nn

from ...config.errors import ConfigError
from ...errors import TrainingError
from ..comm import Ranks

EQUAL_BATCHES = (
    "SyncBatchNorm needs every process in every training pass. Set `drop_last: true` and skip no "
    "batches, or use BatchNorm or GroupNorm."
)


def has_sync_batch_norm(model: nn.Module, training: bool = False) -> bool:
    """With `training`, only layers in training mode count: the others have no collective."""
    layers = [module for module in model.modules() if isinstance(module, nn.SyncBatchNorm)]
    return any(layer.training or not training for layer in layers)


def refuse_unequal_batches(model: nn.Module, count: int | None, ranks: Ranks) -> None:
    if count and count % ranks.data_size and has_sync_batch_norm(model, training=True):
        raise ConfigError(
            f"{count} batches do not go evenly to {ranks.data_size} processes. {EQUAL_BATCHES}"
        )


class SyncBatchNormGuard:
    """A collective on the host before each such pass, so that a missing rank causes no hang."""

    def __init__(self, model: nn.Module, ranks: Ranks) -> None:
        self._ranks = ranks
        self._has_run = False
        for module in model.modules():
            if isinstance(module, nn.SyncBatchNorm):
                module.register_forward_pre_hook(torch.compiler.disable(self._before_forward))

    def _before_forward(self, layer: nn.Module, args: Any) -> None:
        if layer.training and not self._has_run:
            self._has_run = True
            self._ranks.tally("a forward pass through SyncBatchNorm", advice=EQUAL_BATCHES)

    def before_backward(self, weight: float) -> None:
        if self._has_run:
            place = "a backward pass through SyncBatchNorm"
            (counts,) = self._ranks.tally(place, weight > 0, advice=EQUAL_BATCHES)
            if not counts.is_unanimous:
                raise TrainingError(f"A batch has no weight on some processes. {EQUAL_BATCHES}")

    def after_window(self) -> None:
        self._has_run = False

    def __deepcopy__(self, memo: dict[int, Any]) -> "SyncBatchNormGuard":
        return self  # a copy of the model, such as a teacher, copies its hooks
