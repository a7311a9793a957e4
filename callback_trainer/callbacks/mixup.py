"""Mixup: training on blends of two examples."""

import dataclasses
import inspect
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from pydantic import Field
from pydantic.dataclasses import dataclass
from torch import Tensor, nn

from callback_trainer import ConfigError, Positive, Trainer

from .base import CHECKED, PerTrainer

_KEEP_LABELS = "With soft_labels=False, the labels stay as they are, which suits any loss."


@dataclasses.dataclass
class LabelForm:
    """How one trainer's loss gets class labels."""

    is_soft: bool | None = None
    is_tried: bool = False
    """Whether the loss has taken probabilities once."""


@dataclass(config=CHECKED, eq=False)
class Mixup(PerTrainer[LabelForm]):
    """Blends each training batch with a shuffled copy of itself.

    Floating-point targets are blended like the inputs. For class labels, see `soft_labels`.
    """

    alpha: Annotated[float, Field(gt=0)] = 0.2
    """The ratio of each blend is drawn from Beta(alpha, alpha)."""
    num_classes: Positive | None = None
    """For soft labels. By default, the width of the model's last linear layer."""
    inputs: int | str = 0
    """The position or key of the inputs in the batch."""
    targets: int | str = 1
    """The position or key of the targets."""
    soft_labels: bool | None = None
    """True turns class labels into probabilities, which `cross_entropy` accepts. False keeps each
    example's label and draws its share from Beta(alpha + 1, alpha), which on average gives Mixup's
    loss for any loss function. By default it is false if the model takes the labels itself."""

    def new_state(self, trainer: Trainer) -> LabelForm:
        return LabelForm()

    def pre_step_callback(self, trainer: Trainer, batch: Any) -> Any:
        mixed: Any = dict(batch) if isinstance(batch, Mapping) else list(batch)
        inputs, targets = self._places(mixed)
        are_classes = not mixed[targets].is_floating_point()
        if are_classes and not self._is_soft(trainer, targets):
            # Drawing large shares more often does what weighing each label by its share would.
            blended, ratios = [inputs], torch.distributions.Beta(self.alpha + 1, self.alpha)
        else:
            blended, ratios = [inputs, targets], torch.distributions.Beta(self.alpha, self.alpha)
            if are_classes:
                mixed[targets] = self._one_hot(trainer, mixed[targets]).to(mixed[inputs].dtype)
        share = float(ratios.sample())
        partners = torch.randperm(len(mixed[inputs]), device=mixed[inputs].device)
        for place in blended:
            mixed[place] = share * mixed[place] + (1 - share) * mixed[place][partners]
        return batch._make(mixed) if hasattr(batch, "_make") else mixed

    def around_loss_callback(self, trainer: Trainer) -> Iterator[None]:
        form = self.state_for(trainer)
        is_first_try = form.is_soft and not form.is_tried and trainer.training
        try:
            yield
        except (RuntimeError, ValueError, IndexError) as error:
            if not is_first_try or isinstance(error, torch.OutOfMemoryError):
                raise
            raise ConfigError(
                f"The loss failed on its first batch, whose class labels Mixup had turned into "
                f"probabilities: {error}. {_KEEP_LABELS}"
            ) from error
        form.is_tried = form.is_tried or bool(is_first_try)

    def _places(self, batch: Any) -> tuple[Any, Any]:
        """The keys or positions of the inputs and the targets."""
        keys = list(batch if isinstance(batch, dict) else range(len(batch)))
        try:
            places = [p if isinstance(p, str) else keys[p] for p in (self.inputs, self.targets)]
            inputs, targets = (batch[place] for place in places)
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
        return places[0], places[1]

    def _is_soft(self, trainer: Trainer, key: int | str) -> bool:
        """A model that takes the labels may choose its loss by their dtype, as transformers' do."""
        form = self.state_for(trainer)
        if form.is_soft is None:
            form.is_soft = self.soft_labels
        if form.is_soft is None:
            forwards = {type(module).forward for module in trainer.unwrapped_model.modules()}
            names = {name for f in forwards for name in inspect.signature(f).parameters}
            form.is_soft = names.isdisjoint(("labels", key))
        return form.is_soft

    def _one_hot(self, trainer: Trainer, labels: Tensor) -> Tensor:
        classes = self.num_classes or _last_width(trainer.model)
        try:
            return F.one_hot(labels, classes).movedim(-1, 1)
        except RuntimeError as error:
            raise ConfigError(
                f"Mixup cannot turn the labels into probabilities of {classes} classes: {error} "
                f"Check num_classes. {_KEEP_LABELS}"
            ) from error


def _last_width(model: nn.Module) -> int:
    widths = [module.out_features for module in model.modules() if isinstance(module, nn.Linear)]
    if not widths:
        raise ConfigError(
            f"Mixup cannot tell the number of classes. Set num_classes. {_KEEP_LABELS}"
        )
    return widths[-1]
