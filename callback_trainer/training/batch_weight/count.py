"""What a mean loss divides by."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Count(NamedTuple):
    """A way of counting a batch: its examples, or a tensor's entries that are not ignored."""

    key: str | None = None
    """The batch's tensor of labels, or its mask. `None` counts examples."""
    ignored: int = 0
    axes: int = 0
    """Of that tensor. One with other axes, as Mixup's soft labels have, counts examples."""
    is_shifted: bool = False
    """The first entry of each row does not count, since nothing predicts it."""
    class_weights: tuple[float, ...] | None = None

    def of(self, batch: Mapping[str, Any], examples: int) -> float:
        entries = self.entries_in(batch, Tensor.cpu)
        return examples if entries is None else entries

    def entries_in(
        self, batch: Mapping[str, Any], on_host: Callable[[Tensor], Tensor]
    ) -> float | None:
        """`None` if it is the batch's examples that count."""
        labels = None if self.key is None else batch.get(self.key)
        if not isinstance(labels, Tensor) or labels.dim() != self.axes:
            return None
        labels = on_host(labels)[..., 1:] if self.is_shifted else on_host(labels)
        if self.class_weights is None and self.axes == 1:  # too few to be worth two kernels
            return len(values := labels.tolist()) - values.count(self.ignored)
        if self.class_weights is None:
            return int((labels != self.ignored).sum())
        weights = torch.tensor(self.class_weights, device="cpu")
        return float(weights[labels[labels != self.ignored].long()].sum())

    def __str__(self) -> str:
        if self.key is None:
            return "examples"
        start = ", after the first," if self.is_shifted else ""
        return f"the entries of {self.key!r}{start} that are not {self.ignored}"


EXAMPLES = Count()
