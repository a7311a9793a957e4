"""The `distill` trainer: a student learns a teacher's distribution of each next token."""

import copy
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator
from torch import Tensor

from callback_trainer import Positive, map_tensors
from callback_trainer.lm import IGNORED_LABEL, DataError, Example, StudentConfig, StudentTrainer


class DistillConfig(StudentConfig):
    """The settings of `distill`: those of `StudentConfig`, and those of its loss."""

    divergence: Literal["forward_kl", "reverse_kl"] = "forward_kl"
    """`forward_kl` is KL(teacher, student), and `reverse_kl` is KL(student, teacher)."""
    temperature: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 1.0
    """What both models' logits are divided by, also when the student samples."""
    on_policy: bool = False
    """Learn on answers that the student samples, in place of the data's."""
    max_completion_length: Positive = 256
    """With `on_policy`, the most tokens in a sampled answer."""

    fixed_keys = StudentConfig.fixed_keys | {"on_policy"}

    @model_validator(mode="after")
    def _fits_the_source_of_answers(self) -> "DistillConfig":
        if self.on_policy and (self.packing or self.join_texts):
            raise ValueError("on_policy answers each row alone. Remove packing and join_texts.")
        unset = type(self).model_fields["max_completion_length"].default
        if not self.on_policy and self.max_completion_length != unset:
            raise ValueError("max_completion_length is for `on_policy: true`. Set that too.")
        return self


class DistillTrainer(StudentTrainer):
    """Distils a teacher into the model, on the data's answers or on the model's own."""

    name = "distill"
    config: DistillConfig

    def loss(self, batch: Any) -> Tensor:
        reverse, temperature = self.config.divergence == "reverse_kl", self.config.temperature
        divergences = self.kl_divergences(batch, reverse=reverse, temperature=temperature)
        return divergences.sum() / self.count_labels(batch)

    def batch_weight(self, batch: Any) -> float | Tensor:
        return self.count_labels(batch)

    # The student's own answers

    def pre_step_callback(self, batch: Any) -> Any:
        return self._with_own_answers(batch) if self.config.on_policy else None

    def pre_eval_step_callback(self, batch: Any) -> Any:
        return self._with_own_answers(batch) if self.config.on_policy else None

    def _with_own_answers(self, batch: Any) -> Any:
        config = self.config
        rows = (self.on_host(batch[key]).tolist() for key in ("input_ids", "labels"))
        prompts = [ids[: _last_answer_start(labels)] for ids, labels in zip(*rows, strict=True)]
        groups = self.generate(
            prompts, config.max_completion_length, temperature=config.temperature
        )
        examples = []
        for prompt, (answer,) in zip(prompts, groups, strict=True):
            ids = answer.ids[: self.max_length - len(prompt)]
            labels = [IGNORED_LABEL] * len(prompt) + ids
            examples.append({"input_ids": prompt + ids, "labels": labels})
        return map_tensors(lambda tensor: tensor.to(self.device), self.create_collator()(examples))

    @property
    def row_forms(self) -> Sequence[tuple[str, ...]]:  # type: ignore[override]
        """With `on_policy`, a `prompt` alone is a row too."""
        usual = StudentTrainer.row_forms
        return (*usual, ("prompt",)) if self.config.on_policy else usual

    def tokenize(self, rows: list[Mapping[str, Any]]) -> list[Example]:
        if not self.config.on_policy:
            return super().tokenize(rows)
        examples = super().tokenize(list(map(_answered, rows)))
        for row, example in zip(rows, examples, strict=True):
            if example.pack or (example.labels and not _last_answer_start(example.labels)):
                raise DataError(
                    f"{getattr(row, 'where', 'A row')}: on_policy needs a prompt for the student "
                    "to answer. Give the row a `prompt` or `messages`."
                )
        return examples


def _answered(row: Mapping[str, Any]) -> Mapping[str, Any]:
    """A prompt alone gets a placeholder, which marks where the sampled answer begins."""
    if getattr(row, "form", tuple(row)) != ("prompt",):
        return row
    answered: Any = copy.copy(row)
    answered["completion"] = "?"
    return answered  # type: ignore[no-any-return]


def _last_answer_start(labels: Sequence[int]) -> int:
    counts = [label != IGNORED_LABEL for label in labels]
    return max((n for n in range(1, len(counts)) if counts[n] and not counts[n - 1]), default=0)
