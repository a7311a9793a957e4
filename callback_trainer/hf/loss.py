"""`compute_loss`, as the body of our stage `loss`."""

import copy
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from transformers.trainer_pt_utils import LabelSmoother
from transformers.trainer_utils import unwrap_peft_model
from transformers.utils import find_labels

from ..data.batches import IGNORED_LABEL
from ..errors import TrainingError
from ..training.access import measure_loss_once
from ..training.trainer import Trainer


class LossMethods(Trainer):
    """The part of the transformers-style trainer that computes and weighs a batch's loss."""

    args: Any
    compute_loss_func: Callable[..., Tensor] | None = None
    _outputs: Any = None
    """In an evaluation, what the model gave along with the latest loss."""

    def loss(self, batch: Any) -> Tensor:
        options: dict[str, Any] = {} if self.training else {"return_outputs": True}
        if self._has_own_loss and self._takes_a_count and "labels" in batch:
            # This batch's own, which makes the loss its mean. The loop weighs the batches.
            count = self._count_labels(batch["labels"])
            options["num_items_in_batch"] = None if count is None else count.clamp(min=1)
        # A copy, since an override usually takes the labels out.
        loss = self.compute_loss(self.model, copy.copy(batch), **options)
        if not self.training and isinstance(loss, tuple):
            loss, self._outputs = loss
        return loss  # type: ignore[no-any-return]

    def compute_loss(
        self,
        model: nn.Module,
        inputs: Any,
        return_outputs: bool = False,
        num_items_in_batch: Tensor | None = None,
    ) -> Any:
        """The batch's mean loss, and with `return_outputs` the model's outputs too."""
        smoothing = self.label_smoother
        labels = inputs.pop("labels", None) if self.compute_loss_func or smoothing else None
        outputs = model(**inputs)
        if self.compute_loss_func:
            loss = self.compute_loss_func(outputs, labels, num_items_in_batch=num_items_in_batch)
        elif labels is not None:
            loss = smoothing(outputs, labels, shift_labels=self._shifts_labels)
        else:
            loss = _loss_in(outputs, inputs)
        return (loss, outputs) if return_outputs else loss

    def batch_weight(self, batch: Any) -> float | Tensor:
        if not self._has_own_loss:
            # Since `loss` is overridden, the loop itself measures only rows of labels.
            if self._joins_batches and self._has_labels(batch):
                measure_loss_once(self, batch)
        elif isinstance(labels := batch.get("labels"), Tensor):
            return self._count_labels(self.on_host(labels))  # type: ignore[return-value]
        return super().batch_weight(batch)

    @functools.cached_property
    def label_names(self) -> list[str]:
        """The keys of a batch that are labels."""
        given = self.args.label_names
        return list(find_labels(type(self._base_model)) if given is None else given)

    @functools.cached_property
    def label_smoother(self) -> Any:
        factor = self.args.label_smoothing_factor
        return LabelSmoother(factor) if factor else None

    def _has_labels(self, batch: Any) -> bool:
        return bool(self.label_names) and all(batch.get(n) is not None for n in self.label_names)

    def _count_labels(self, labels: Any) -> Tensor | None:
        if not isinstance(labels, Tensor):
            return None
        return ((labels[..., 1:] if self._shifts_labels else labels) != IGNORED_LABEL).sum()

    @property
    def _joins_batches(self) -> bool:
        """Whether an update is made from several batches, so that it depends on their weights."""
        config = self.config
        in_window = config.gradient_accumulation_steps * self.data_size
        return in_window > 1 or config.micro_batch_size is not None

    @property
    def _base_model(self) -> Any:
        return unwrap_peft_model(self.unwrapped_model)

    @functools.cached_property
    def _shifts_labels(self) -> bool:
        model = self._base_model
        generates = hasattr(model, "can_generate") and model.can_generate()
        return bool(generates and not model.config.is_encoder_decoder)

    @property
    def _has_own_loss(self) -> bool:
        """Whether the script has put another loss in the place of the model's."""
        is_overridden = type(self).compute_loss is not LossMethods.compute_loss
        return bool(is_overridden or self.compute_loss_func or self.label_smoother)

    @functools.cached_property
    def _takes_a_count(self) -> bool:
        parameters = inspect.signature(self.compute_loss).parameters.values()
        return any(p.name == "num_items_in_batch" or p.kind is p.VAR_KEYWORD for p in parameters)


def _loss_in(outputs: Any, inputs: Mapping[str, Any]) -> Any:
    if not isinstance(outputs, Mapping):
        return outputs[0]
    if "loss" not in outputs:
        raise TrainingError(
            f"The model gave no loss for a batch of {', '.join(inputs)}. Give the dataset a column "
            "named `label` or `labels`, or override compute_loss()."
        )
    return outputs["loss"]
