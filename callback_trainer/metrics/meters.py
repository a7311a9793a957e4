"""Weighted means that stay on the device until someone asks for them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..distributed.comm import Ranks
from ..errors import TrainingError
from .media import Media

Totals = dict[str, list[float]]
"""For each name, the weighted sum and the sum of weights."""
_CHUNK = 256
_UNWEIGHTED = "unweighted:"


@dataclass(frozen=True)
class Weighted:
    """A mean with a weight of its own, for `eval_step`'s result and for `record`.

    It counts by that weight in place of its batch's.
    """

    value: Any
    """The mean: one number."""
    weight: Any
    """How many things it is a mean over. With 0, the value is left out, even if it is NaN."""


Value = Tensor | float | Weighted


def as_value(name: str, value: Any) -> Value:
    """A metric as it is now, with its own weight if it has one."""
    if not isinstance(value, Weighted):
        return as_scalar(name, value)
    weight = as_scalar(f"{name}'s weight", value.weight)
    if isinstance(weight, float) or weight.device.type == "cpu":  # reading it costs nothing
        weight = float(weight)
        if not 0 <= weight < math.inf:
            raise TrainingError(f"The weight of {name!r} must be a count from 0, not {weight}.")
    return Weighted(as_scalar(name, value.value), weight)


def as_scalar(name: str, value: Any) -> Tensor | float:
    """The value as it is now: a tensor is copied, since it may be changed in place later."""
    if type(value) is Tensor and not value.ndim:  # every loss comes this way
        return value.data.clone()  # `detach()` would be one more trip through the dispatcher
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.detach()
        value = value.full_tensor() if hasattr(value, "full_tensor") else value
        return value.reshape(()).clone()  # type: ignore[no-any-return]
    if hasattr(value, "__float__") and not getattr(value, "ndim", 0):
        return float(value)
    if isinstance(value, Media):
        raise TrainingError(
            f"{name!r} is not a number, so it has no mean. Pass it to log(), as in "
            f"trainer.log({{{name!r}: {type(value).__name__}(...)}})."
        )
    found = f"shape {tuple(value.shape)}" if hasattr(value, "shape") else type(value).__name__
    raise TrainingError(f"The metric {name!r} must be one number, not {found}. Take its mean.")


class _Mean:
    """One weighted mean."""

    def __init__(self) -> None:
        self.total = self.weight = 0.0
        self._recent: list[Tensor] = []
        self._chunks: list[Tensor] = []
        self._weights: list[float] = []
        self._pairs: list[Tensor] = []
        """Values with their weights, where the weight is on the device too."""

    def add(self, value: Tensor | float, weight: float) -> None:
        if isinstance(value, float):
            self.total += value * weight
            return
        self._recent.append(value)
        self._weights.append(weight)
        if len(self._recent) == _CHUNK:
            self._pack()

    def add_weighted(self, value: Tensor | float, weight: Tensor | float) -> None:
        if isinstance(weight, Tensor):
            weight = weight.float()
            value = value.to(weight) if isinstance(value, Tensor) else weight.new_full((), value)
            self._pairs.append(torch.stack([value, weight]))
        elif weight:
            self.add(value, weight)
            self.weight += weight

    def _pack(self) -> None:
        if len({value.device for value in self._recent}) > 1:
            self._recent = [value.cpu() for value in self._recent]
        self._chunks.append(torch.stack(self._recent))
        self._recent = []

    def read(self) -> list[float]:
        if self._recent:
            self._pack()
        values = (value for chunk in self._chunks for value in chunk.tolist())
        # One at a time, so that the sum does not depend on when a save read it.
        for value, weight in zip(values, self._weights, strict=True):
            self.total += value * weight
        for value, weight in torch.stack(self._pairs).tolist() if self._pairs else ():
            self.total += value * weight if weight else 0.0
            self.weight += weight
        self._chunks, self._weights, self._pairs = [], [], []
        return [self.total, self.weight]


class Meters:
    """Weighted means by name."""

    def __init__(self, totals: Totals | None = None) -> None:
        self._means: dict[str, _Mean] = {}
        for name, (total, weight) in (totals or {}).items():
            mean = self._means[name] = _Mean()
            mean.total, mean.weight = total, weight

    def __bool__(self) -> bool:
        return bool(self._means)

    def add(self, name: str, value: Value, weight: float) -> None:
        """`weight` is the batch's, which counts unless the value has its own."""
        if isinstance(value, Weighted):
            self._means.setdefault(name, _Mean()).add_weighted(value.value, value.weight)
        elif weight:
            self.add_terms(name, [(value, weight)], weight)

    def add_terms(
        self, name: str, terms: Iterable[tuple[Tensor | float, float]], weight: float
    ) -> None:
        """Terms of one sum, such as several losses of a batch, which weigh `weight` together."""
        mean = self._means.get(name) or self._means.setdefault(name, _Mean())
        for value, factor in terms:
            mean.add(value, factor)
        mean.weight += weight

    def add_recorded(self, name: str, value: Value, weight: float) -> None:
        """Without a weight, the value counts only if the name never comes with one."""
        has_weight = weight or isinstance(value, Weighted)
        self.add(name if has_weight else _UNWEIGHTED + name, value, weight or 1.0)

    def totals(self, ranks: Ranks) -> Totals:
        """Summed over all processes."""
        mine = {name: mean.read() for name, mean in self._means.items()}
        return ranks.merge("metrics", mine if ranks.speaks_for_data else {}, _merged)

    def means(self, ranks: Ranks) -> dict[str, float]:
        totals = self.totals(ranks).items()
        means = {name: total / weight for name, (total, weight) in totals if weight}
        for name in [name for name in means if name.startswith(_UNWEIGHTED)]:
            means.setdefault(name.removeprefix(_UNWEIGHTED), means.pop(name))
        return means


def _merged(parts: Iterable[Totals]) -> Totals:
    merged: Totals = {}
    for part in parts:
        for name, (total, weight) in part.items():
            before = merged.get(name, [0.0, 0.0])
            merged[name] = [before[0] + total, before[1] + weight]
    return merged
