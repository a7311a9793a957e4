"""The default loss and prediction, and what a loss and a weight must be."""

import math
from collections.abc import Mapping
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
    try:
        output = model(**batch)
    except (AttributeError, TypeError, ValueError) as error:
        _explain_unstacked_columns(batch, error)
        raise
    loss = output.get("loss") if isinstance(output, MAPPINGS) else getattr(output, "loss", None)
    if loss is None:
        if isinstance(output, Tensor) and not output.dim():
            return output
        raise TrainingError(
            f"The model's output has no `loss`. {remedy}, or give the batch labels."
        )
    return loss  # type: ignore[no-any-return]


def _explain_unstacked_columns(batch: Mapping[str, Any], error: Exception) -> None:
    for key, value in batch.items():
        if isinstance(value, list) and value and isinstance(value[0], Tensor):
            raise TrainingError(
                f"The model failed on a batch whose {key!r} is a list of tensors, which is what "
                "torch makes of examples that hold Python lists. Give each example tensors, as a "
                'datasets.Dataset does after with_format("torch"), or pass a collate_fn.'
            ) from error


def explain_sharded_parameters(error: RuntimeError) -> None:
    if "mixed torch.Tensor and DTensor" in str(error):
        raise TrainingError(
            "A sharded parameter was used outside the model's forward(), where each process has "
            "only a part of it. Call the model as a whole, and move a term on the weights into "
            "forward() or use weight_decay; or train with `strategy: ddp`."
        ) from error


def model_output(model: nn.Module, batch: Any) -> Any:
    """The default prediction. Of a model's many outputs, those with a value for each example."""
    if isinstance(batch, MAPPINGS):
        output = model(**batch)
    else:
        output = model(batch[0] if isinstance(batch, list | tuple) else batch)
    if isinstance(output, MAPPINGS):
        return {k: v for k, v in output.items() if isinstance(v, Tensor) and v.dim()}
    return output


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
