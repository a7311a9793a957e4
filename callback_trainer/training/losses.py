"""The default loss, and what a loss and a batch's weight must be."""

import math
from typing import Any

from torch import Tensor, nn

from ..data.batches import MAPPINGS
from ..errors import TrainingError


def model_loss(model: nn.Module, batch: Any) -> Tensor:
    remedy = "Subclass Trainer and define loss(self, batch)"
    if not isinstance(batch, MAPPINGS):
        raise TrainingError(
            f"The default loss calls model(**batch), but the batch is a {type(batch).__name__}. "
            f"{remedy}, or make each example a dict."
        )
    output = model(**batch)
    loss = output.get("loss") if isinstance(output, MAPPINGS) else getattr(output, "loss", None)
    if loss is None:
        if isinstance(output, Tensor) and not output.dim():
            return output
        raise TrainingError(
            f"The model's output has no `loss`. {remedy}, or give the batch labels."
        )
    return loss  # type: ignore[no-any-return]


def check_loss(loss: object, *, needs_gradient: bool = False) -> None:
    if not isinstance(loss, Tensor):
        hint = "Return it from loss(), or as Skip(result)" if loss is None else "Leave out .item()"
        raise TrainingError(f"The loss must be a scalar tensor, not {type(loss).__name__}. {hint}.")
    if loss.numel() != 1:
        raise TrainingError(
            f"The loss must be a scalar tensor, but has shape {tuple(loss.shape)}. Return its mean."
        )
    if needs_gradient and not loss.requires_grad:
        raise TrainingError(
            "The loss has no gradient. Compute it from self.model, outside torch.no_grad() and "
            "without .detach(), and check that some parameter is not frozen."
        )


def checked_weight(weight: float | Tensor) -> float:
    try:
        value = float(weight)
    except (TypeError, ValueError, RuntimeError):
        value = math.nan
    if not 0 <= value < math.inf:
        raise TrainingError(f"batch_weight() must give one finite number, 0 or more, not {weight}.")
    return value
