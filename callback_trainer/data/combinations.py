"""`Mix` and `Zip`, which say how several parts are to be read as one."""

import math
import numbers
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import Any, Literal

from torch.utils.data import DataLoader

from ..config.errors import ConfigError

Until = Literal["longest", "shortest"]


class Combination:
    """The base of `Mix` and `Zip`: parts, how fast each is read, and where an epoch ends.

    An item of a dataset is an example, and one of a loader is a batch. Item `k` of a part is due
    at the time `k / weight`, so a part of `n` items ends at `n / weight`.
    """

    def __init__(self, parts: Sequence[Any], weights: Iterable[float] | None, until: Until) -> None:
        name = type(self).__name__
        if len(parts) < 2:
            raise ConfigError(f"{name} takes two parts or more, as in {name}(first, second).")
        if any(isinstance(part, Combination) for part in parts):
            raise ConfigError(
                f"A part of a {name} cannot be a Mix or a Zip. List all parts in one."
            )
        if len({isinstance(part, DataLoader) for part in parts}) > 1:
            raise ConfigError(
                f"This {name} has both loaders, which give batches, and datasets, which give "
                "examples. Put each dataset into a DataLoader, or pass only datasets."
            )
        if until not in ("longest", "shortest"):
            raise ConfigError(f"until is 'longest' or 'shortest', not {until!r}.")
        given = [1] * len(parts) if weights is None else list(weights)
        are_positive = all(isinstance(w, numbers.Real) and 0 < w < math.inf for w in given)
        if len(given) != len(parts) or not are_positive:
            raise ConfigError(f"Give each of the {len(parts)} parts a weight above 0, not {given}.")
        exact = [Fraction(str(weight)) for weight in given]  # so that 0.3 to 0.1 is 3 to 1
        self.parts, self.until = tuple(parts), until
        self.weights = [weight / sum(exact) for weight in exact]

    @property
    def has_loaders(self) -> bool:
        return isinstance(self.parts[0], DataLoader)

    def counts(self, sizes: Sequence[int]) -> list[int]:
        """How many items each part gives in an epoch, if the parts have these sizes."""
        ends = [size / weight for size, weight in zip(sizes, self.weights, strict=True)]
        end = max(ends) if self.until == "longest" else min(ends)
        return [math.ceil(end * weight) for weight in self.weights]

    def is_over(self, have_ended: Iterable[bool]) -> bool:
        return all(have_ended) if self.until == "longest" else any(have_ended)

    def __repr__(self) -> str:
        shares = " to ".join(f"{float(weight):.6g}" for weight in self.weights)
        return f"a {type(self).__name__} of {shares}, until the {self.until} part ends"


class Mix(Combination):
    """Datasets or loaders that take turns, each as often as its weight says.

    Datasets are mixed example by example, and loaders batch by batch. Without `weights`, all have
    the same. An epoch lasts `until` the part that takes `longest` has been read to its end, while
    the others begin again, or only until the `shortest` has.
    """

    def __init__(
        self, *parts: Any, weights: Iterable[float] | None = None, until: Until = "longest"
    ) -> None:
        super().__init__(parts, weights, until)


class Zip(Combination):
    """Datasets or loaders that are read side by side, so that a batch holds one of each.

    An epoch lasts `until` the `longest` part has been read to its end, while the others begin
    again, or only until the `shortest` has. A batch counts as the examples of its first part.
    """

    def __init__(self, *parts: Any, until: Until = "longest") -> None:
        super().__init__(parts, None, until)


def combination_of(data: Any) -> Combination | None:
    """The `Mix` or the `Zip` that `data` is, or that the trainer has made it from."""
    found = getattr(data, "__dict__", {}).get("combination", data)
    return found if isinstance(found, Combination) else None


def datasets_in(data: Any) -> list[Any]:
    """The datasets of a combination's parts, or else just `data`."""
    combination = combination_of(data)
    if combination is None:
        return [data]
    return [part.dataset if combination.has_loaders else part for part in combination.parts]
