"""The `kto` trainer: learning from answers that are each marked as good or bad."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor

from callback_trainer import Rate, Weighted
from callback_trainer.lm import DataError, Example, LMConfig, ReferenceTrainer

from .mismatched import OTHER_ANSWER, pad_with_mismatched, with_other_answers


class KTOConfig(LMConfig):
    """The settings of `kto`: those of `LMConfig`, and those of its loss."""

    learning_rate: Rate = 1e-6
    """The optimizer's learning rate. LoRA needs about ten times this."""
    beta: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 0.1
    """The higher it is, the closer the model stays to its reference."""
    desirable_weight: Rate = 1.0
    """The weight of an answer whose `label` is true."""
    undesirable_weight: Rate = 1.0
    """The weight of an answer whose `label` is false."""


class KTOTrainer(ReferenceTrainer):
    """Kahneman-Tversky optimisation, from rows with a `prompt`, a `completion` and a `label`.

    A batch's tokens have the shape (rows, 2, length): the row, and its prompt with another answer.
    """

    name = "kto"
    config: KTOConfig
    row_forms = (("prompt", "completion", "label"),)
    carried_columns = ("label", OTHER_ANSWER)

    kl = 0.0
    """The estimate of the KL divergence from the reference, from all rows of the last update."""
    _drift: Tensor | float = 0.0  # summed over this process's `_rows` since that update
    _rows = 0

    def loss(self, batch: Any) -> Tensor:
        config, is_good = self.config, batch["label"]
        gains = self._gains(_side(batch, 0))
        good = config.desirable_weight * (1 - torch.sigmoid(config.beta * (gains - self.kl)))
        bad = config.undesirable_weight * (1 - torch.sigmoid(config.beta * (self.kl - gains)))
        if self.training:
            with torch.no_grad():
                self._drift = self._drift + self._gains(_side(batch, 1)).sum()
            torch.clear_autocast_cache()  # what it has just cast would give no gradients
            self._rows += len(is_good)
        self.record("kl", self.kl)
        for name, rows in {"desirable_reward": is_good, "undesirable_reward": ~is_good}.items():
            mean = (config.beta * gains * rows).sum() / rows.sum().clamp(min=1)
            self.record(name, Weighted(mean, rows.sum()))
        return torch.where(is_good, good, bad).mean()

    def _gains(self, batch: Any) -> Tensor:
        reference = self.reference_log_probabilities(batch)
        return self.log_probabilities(batch) - reference

    def post_optimizer_step_callback(self) -> None:
        """Only now are all the update's rows known, however they were split."""
        drift, rows = self.sum_over_processes(float(self._drift), self._rows)
        self._drift, self._rows = 0.0, 0
        if rows and math.isfinite(drift):
            self.kl = max(0.0, drift / rows)

    def batch_weight(self, batch: Any) -> float | Tensor:
        return len(batch["label"])

    def predict_step(self, batch: Any) -> Tensor:
        """For each row, the log-probability of its answer."""
        return self.log_probabilities(_side(batch, 0))

    def tokenize(self, rows: list[Mapping[str, Any]]) -> list[Example]:
        labelled: list[Example] = []
        for row, example in zip(rows, super().tokenize(rows), strict=True):
            if row["label"] not in (True, False):
                raise DataError(
                    f"{getattr(row, 'where', 'A row')}: `label` is {row['label']!r}. Write true or "
                    "1 for a good answer, and false or 0 for a bad one."
                )
            labelled.append(example.with_fields({"label": bool(row["label"])}))
        return with_other_answers(labelled)

    def create_collator(self) -> Callable[[Sequence[Any]], dict[str, Any]]:
        pad = super().create_collator()
        return functools.partial(pad_with_mismatched, pad=pad, max_length=self.max_length)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"kl": [self.kl, float(self._drift), self._rows]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.kl, self._drift, self._rows = state["kl"]


def _side(batch: Any, side: int) -> dict[str, Tensor]:
    return {key: batch[key][:, side] for key in ("input_ids", "attention_mask", "labels")}
