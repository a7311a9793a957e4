"""Finding the count by which a model's loss on two batches together is the mean of their losses."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...data.batches import IGNORED_LABEL
from ...errors import TrainingError
from ...tensors import map_tensors
from ..splitting import split_rows
from .count import EXAMPLES, Count
from .passes import CrossEntropies, Denominator

Batch = Mapping[str, Any]
_SEEDS = 8
"""So many draws of a random loss lie all above as many others once in 6,000 times."""


@dataclass(frozen=True)
class BestFit:
    """The count that fits a loss best, and what speaks against it."""

    count: Count
    doubt: str | None = None


class _Losses(NamedTuple):
    """The losses of two batches, each alone and both together."""

    first: float
    second: float
    together: float
    rounding: float

    def error(self, first_weight: float, second_weight: float) -> float:
        total = first_weight * self.first + second_weight * self.second
        return abs(total / ((first_weight + second_weight) or math.nan) - self.together)

    @property
    def tolerance(self) -> float:
        """Wide enough for a small extra term, such as a router's loss."""
        return 0.02 * abs(self.first - self.second) + 1e-3 * abs(self.together) + self.rounding


class Measurement:
    """Experiments with a model's loss on copies of a few examples of one batch.

    Labels are changed on purpose, so that the answer does not depend on which batch that is.
    `loss` takes a batch and a seed for the model's noise. `ignores_by_convention` says that -100 is
    a safe label, as it is for a Hugging Face model.
    """

    def __init__(
        self,
        loss: Callable[[Batch, int], Tensor],
        batch: Batch,
        examples: int,
        ignores_by_convention: bool,
    ) -> None:
        self._loss_of, self._batch = loss, batch
        self._ignores_by_convention = ignores_by_convention
        self._precision = 0.0
        self._repeats_all = True
        try:
            self._parts, self._examples = split_rows(batch, examples, 1), 1
        except TrainingError:
            self._parts, self._examples = [batch], examples

    def find(self) -> BestFit:
        with CrossEntropies() as denominators:
            self._loss(map_tensors(_copied, self._parts[0]))
        try:
            self._loss(self._joined(self._parts[0], self._parts[0]))
        except (RuntimeError, ValueError, IndexError):
            self._repeats_all = False  # a tensor without a row for each example is shared by all
        fit = BestFit(EXAMPLES)
        for count, has_classes in self._candidates(denominators.seen):
            if found := self._try(count, has_classes):
                fit = found
                break
        doubt = fit.doubt or self._doubt_about_size() or self._doubt_about_rows(fit.count)
        return BestFit(fit.count, doubt)

    # Which tensor counts

    def _candidates(self, denominators: list[Denominator]) -> Iterator[tuple[Count, bool]]:
        """Each with whether its entries are the classes of a cross entropy.

        Only values that the model is known to take are written, as a wrong index breaks a GPU.
        """
        tensors = {k: v for k, v in self._batch.items() if isinstance(v, Tensor) and v.dim()}
        integers = {k: v for k, v in tensors.items() if v.dtype in (torch.int64, torch.int32)}
        labels = [key for key in integers if "label" in key or "target" in key]
        for ignored, class_weights in dict.fromkeys(denominators):
            holding = [key for key, values in integers.items() if _is_padded(values, ignored)]
            for key in dict.fromkeys(labels + holding):
                yield Count(key, ignored, tensors[key].dim(), class_weights=class_weights), True
        if self._ignores_by_convention and "labels" in labels and not denominators:
            yield Count("labels", IGNORED_LABEL, tensors["labels"].dim()), False
        for key, values in tensors.items():
            if not values.numel() or values.is_complex() or values.layout is not torch.strided:
                continue
            if key in labels:  # the value for padding is usually the lowest or the highest
                yield from ((Count(key, int(end), values.dim()), False) for end in values.aminmax())
            elif ((values == 0) | (values == 1)).all():
                yield Count(key, 0, values.dim()), False
            elif values.is_signed() and (values == IGNORED_LABEL).any():
                yield Count(key, IGNORED_LABEL, values.dim()), False

    def _try(self, count: Count, has_classes: bool) -> BestFit | None:
        """`None` if ignoring some of these entries does not change what a batch weighs."""
        key = str(count.key)
        part = max(self._parts, key=lambda each: count.of(each, self._examples))
        examples = self._examples
        if part[key].dim() == 1:  # one label for each example, so it takes two to ignore one
            part, examples = self._joined(part, part), 2 * examples
        few, more = _with_few_and_more(part[key], count.ignored)
        penalised = None
        if has_classes:
            usual, penalised = _two_classes(self._batch[key], count.ignored)
            fills = usual, penalised
        else:
            fills = part[key], part[key]
        first, second = (
            {**part, key: torch.where(kept, fill, count.ignored).to(part[key].dtype)}
            for kept, fill in zip((few, more), fills, strict=True)
        )
        try:
            with CrossEntropies(penalised):
                losses = self._losses(first, second, examples)
        except (RuntimeError, ValueError, IndexError):
            return None  # the model does not take such a batch, so the data has none
        if not math.isfinite(sum(losses)):
            return None
        counts = [count, count._replace(is_shifted=True)] if part[key].dim() == 2 else [count]
        errors = {c: losses.error(c.of(first, examples), c.of(second, examples)) for c in counts}
        best, by_examples = min(errors, key=errors.__getitem__), losses.error(1, 1)
        is_better = by_examples > losses.rounding and errors[best] < 0.2 * by_examples
        if is_better and errors[best] <= losses.tolerance:
            return BestFit(best)
        if by_examples <= losses.tolerance:
            return None
        return BestFit(EXAMPLES, f"it is a mean neither over examples nor over {count}")

    # Whether the count holds for the batch as it is

    def _doubt_about_size(self) -> str | None:
        """A mean stays the same if each example comes twice. A random one does so within chance."""
        part, once, twice = self._parts[0], [], []
        for seed in range(_SEEDS):
            once.append(self._loss(map_tensors(_copied, part), seed))
            twice.append(self._loss(self._joined(part, part), seed))
            gap = max(min(once) - max(twice), min(twice) - max(once))
            if not gap > (0.02 + 4 * self._precision) * abs(once[0]) + 1e-6:
                return None
        return (
            f"it goes from {once[0]:.4g} to {twice[0]:.4g} when each example comes twice, as a sum "
            "or a contrastive loss does"
        )

    def _doubt_about_rows(self, count: Count) -> str | None:
        parts, examples = self._parts, self._examples
        for index in sorted({1, len(parts) // 2, len(parts) - 1} & {*range(1, len(parts))}):
            losses = self._losses(parts[0], parts[index], examples)
            weights = count.of(parts[0], examples), count.of(parts[index], examples)
            if all(weights) and losses.error(*weights) > losses.tolerance:
                return (
                    f"two examples with the losses {losses.first:.4g} and {losses.second:.4g} give "
                    f"{losses.together:.4g} together, which is not their mean over {count}"
                )
        return None

    # Passes

    def _losses(self, first: Batch, second: Batch, examples: int) -> _Losses:
        """All passes have one shape and one seed, so kernels and the model's noise cancel out."""
        pairs = (first, first), (second, second), (first, second), (second, first)
        one, other, *mixed = (self._loss(self._joined(*pair, examples)) for pair in pairs)
        rounding = 2 * self._precision * max(abs(one), abs(other)) + 1e-6
        return _Losses(one, other, sum(mixed) / 2, rounding)

    def _loss(self, batch: Batch, seed: int = 0) -> float:
        loss = self._loss_of(batch, seed)
        self._precision = torch.finfo(loss.dtype).eps
        return float(loss)

    def _joined(self, first: Any, second: Any, examples: int | None = None) -> Any:
        """Two batches of so many examples each, as one."""
        examples = examples or self._examples
        if isinstance(first, Mapping):
            return {key: self._joined(first[key], second[key], examples) for key in first}
        if isinstance(first, Tensor) and first.dim():
            has_rows = self._repeats_all or len(first) == examples
            return torch.cat([first, second]) if has_rows else first.clone()
        if isinstance(first, list | tuple):
            if len(first) == examples:
                return map_tensors(_copied, [*first, *second])
            return [self._joined(*pair, examples) for pair in zip(first, second, strict=True)]
        return first


def _copied(item: Any) -> Any:
    """A model may change its inputs in place."""
    return item.clone() if isinstance(item, Tensor) else item


def _is_padded(values: Tensor, ignored: int) -> bool:
    """Whether they could be classes with that padding, and not a mask."""
    present = values.unique().tolist()
    return ignored in present and len(present) > 2


def _with_few_and_more(labels: Tensor, ignored: int) -> tuple[Tensor, Tensor]:
    """Two masks of the entries to keep."""
    if labels.dim() != 2:
        places = torch.arange(labels.numel(), device=labels.device).view(labels.shape)
        return places < (labels.numel() + 1) // 2, places >= 0
    # With so few in a row, it shows clearly whether the first one counts.
    columns = range(1, labels.shape[1])
    in_use = (labels[0] != ignored).tolist()
    chosen = [0, *sorted(columns, key=lambda column: not in_use[column])]
    few, more = (torch.zeros_like(labels, dtype=torch.bool) for _ in range(2))
    few[:, chosen[: min(2, len(columns))]] = True
    more[:, chosen[:4]] = True
    return few, more


def _two_classes(labels: Tensor, ignored: int) -> tuple[int, int]:
    """Those of the data if it has two, since others may mean something special to the model."""
    present = labels.unique().tolist()[::-1]
    first, second, *_ = (each for each in dict.fromkeys([*present, 0, 1, 2]) if each != ignored)
    return first, second
