"""Mixup: training on blends of two examples."""

from collections.abc import Mapping
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from pydantic import Field
from pydantic.dataclasses import dataclass
from torch import Tensor, nn

from ..config.errors import ConfigError
from ..config.schema import Positive
from ..training.trainer import Trainer
from .base import CHECKED


@dataclass(config=CHECKED, eq=False)
class Mixup:
    """Blends each training batch with a shuffled copy of itself.

    Class labels become probabilities, which `cross_entropy` accepts.
    """

    alpha: Annotated[float, Field(gt=0)] = 0.2
    """The ratio of each blend is drawn from Beta(alpha, alpha)."""
    num_classes: Positive | None = None
    """By default, the width of the model's last linear layer."""
    inputs: int | str = 0
    """The position or key of the inputs in the batch."""
    targets: int | str = 1
    """The position or key of the targets."""

    def pre_step_callback(self, trainer: Trainer, batch: Any) -> Any:
        mixed: Any = dict(batch) if isinstance(batch, Mapping) else list(batch)
        keys = list(mixed if isinstance(mixed, dict) else range(len(mixed)))
        try:
            places = [p if isinstance(p, str) else keys[p] for p in (self.inputs, self.targets)]
            inputs, targets = (mixed[place] for place in places)
        except (LookupError, TypeError):
            inputs = targets = None
        if not (
            isinstance(inputs, Tensor)
            and inputs.is_floating_point()
            and isinstance(targets, Tensor)
        ):
            raise ConfigError(
                f"Mixup needs floating-point inputs at batch[{self.inputs!r}] and targets at "
                f"batch[{self.targets!r}]. Set `inputs` and `targets` to two of {keys}."
            )
        if not targets.is_floating_point():
            targets = F.one_hot(targets, self._classes(trainer)).movedim(-1, 1).to(inputs.dtype)
        share = float(torch.distributions.Beta(self.alpha, self.alpha).sample())
        partners = torch.randperm(len(inputs), device=inputs.device)
        for place, values in zip(places, (inputs, targets), strict=True):
            mixed[place] = share * values + (1 - share) * values[partners]
        return batch._make(mixed) if hasattr(batch, "_make") else mixed

    def _classes(self, trainer: Trainer) -> int:
        if self.num_classes is not None:
            return self.num_classes
        widths = [m.out_features for m in trainer.model.modules() if isinstance(m, nn.Linear)]
        if not widths:
            raise ConfigError("Mixup cannot tell the number of classes. Set num_classes.")
        return widths[-1]
