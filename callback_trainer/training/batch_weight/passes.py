"""Forward passes that only measure: they leave the model and the generators as they were."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...randomness import is_generator, preserved, preserved_randomness

_PENALTY = 20.0


@contextlib.contextmanager
def leaving_no_trace(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Puts back the generators, and each module's buffers and plain attributes."""
    attributes = [(module, dict(vars(module))) for module in model.modules()]
    buffers = [
        (module, name, buffer)
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
    ]
    generators = [value for _, held in attributes for value in held.values() if is_generator(value)]
    for module, name, buffer in buffers:
        setattr(module, name, buffer.clone())
    try:
        with preserved_randomness(device), preserved(generators):
            yield
    finally:
        torch.clear_autocast_cache()  # weights that were cast under no_grad would get no gradient
        for module, held in attributes:
            vars(module).clear()
            vars(module).update(held)
        for module, name, buffer in buffers:
            setattr(module, name, buffer)


class Denominator(NamedTuple):
    """The arguments of a cross entropy that decide what its mean divides by."""

    ignore_index: int
    class_weights: tuple[float, ...] | None


class CrossEntropies(TorchFunctionMode):
    """Notes the cross entropies that a pass computes, and can make one class far less likely.

    An untrained model gives all labels nearly the same loss, and any weights then give the same
    mean. With one class penalised, two batches have losses that are far apart.
    """

    def __init__(self, penalised: int | None = None) -> None:
        super().__init__()
        self.seen: list[Denominator] = []
        self._penalised = penalised

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func in (F.cross_entropy, F.nll_loss) and not args[1].is_floating_point():
            weights = kwargs["weight"] if kwargs["reduction"] == "mean" else None
            weights = None if weights is None else tuple(weights.tolist())
            self.seen.append(Denominator(kwargs["ignore_index"], weights))
            args = (self._with_penalty(args[0]), *args[1:])
        return func(*args, **kwargs)

    def _with_penalty(self, scores: Tensor) -> Tensor:
        if self._penalised is None or scores.dim() < 2 or self._penalised >= scores.shape[1]:
            return scores
        scores = scores.clone()
        scores[:, self._penalised] -= _PENALTY
        return scores
