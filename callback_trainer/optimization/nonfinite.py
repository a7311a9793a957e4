"""Keeping gradients that are not finite away from the weights and the optimizer."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from .._compat.torch_modules import saved_buffers
from .._compat.torch_optim import all_finite_on_cpu
from ..distributed.dtensor import local
from ..errors import Diverged

MOST_IN_A_ROW = 10
_LARGEST_BUFFER = 2**20
"""Running statistics are small. A larger buffer would cost too much to copy for each update."""


def gradients_are_finite(parameters: Sequence[Tensor]) -> bool:
    """Of this process's share. On a GPU it reads one value back."""
    gradients = [grad for parameter in parameters if (grad := parameter.grad) is not None]
    if not gradients:
        return True
    is_plain_on_cpu = type(gradients[-1]) is Tensor and gradients[-1].is_cpu
    if is_plain_on_cpu and (verdict := all_finite_on_cpu(gradients)) is not None:
        return verdict
    values = [_values(local(gradient)) for gradient in gradients]
    largest = torch.nn.utils.get_total_norm([v for v in values if v.numel()], math.inf)
    return bool(largest.isfinite())


def _values(gradient: Tensor) -> Tensor:
    if gradient.layout is torch.strided:
        return gradient
    return gradient.coalesce().values() if gradient.is_sparse else gradient.values()


def _are_alike(one: Tensor, other: Tensor) -> bool:
    return one.layout is torch.strided and (one.shape, one.dtype) == (other.shape, other.dtype)


class NonFiniteUpdates:
    """Counts the updates that are skipped as not finite, and undoes their forward passes.

    Such a pass has already put its NaN into running statistics, such as batch norm's.
    """

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._in_a_row = 0
        self._buffers: list[tuple[nn.Module, str]] = []
        self._copies: list[tuple[nn.Module, str, Tensor | None]] = []
        """The buffers as they were when the open window began."""

    def watch(self, model: nn.Module | None) -> None:
        self._in_a_row, self._buffers, self._copies = 0, [], []
        if model is None:
            return
        self._buffers = [(each, name) for each in model.modules() for name in saved_buffers(each)]

    def open_window(self) -> None:
        self._copies = []
        for module, name in self._buffers:
            buffer = getattr(module, name, None)
            if buffer is None:
                self._copies.append((module, name, None))
            elif buffer.numel() <= _LARGEST_BUFFER:
                self._copies.append((module, name, buffer.detach().clone()))

    def keep_window(self, applied: bool) -> None:
        self._copies = []
        if applied:
            self._in_a_row = 0

    @torch.no_grad()
    def undo_window(self) -> None:
        """Put the buffers back, unless the window has been kept."""
        copies, self._copies = self._copies, []
        for module, name, copy in copies:
            buffer = getattr(module, name, None)
            if copy is not None and buffer is not None and _are_alike(buffer, copy):
                buffer.copy_(copy)
            else:
                setattr(module, name, copy)

    @property
    def has_open_window(self) -> bool:
        return bool(self._copies)

    def undo_if_spoilt(self) -> None:
        """After an fp16 overflow, which is routine if the forward pass was finite."""
        buffers = (getattr(module, name, None) for module, name, _ in self._copies)
        if not all(_values(buffer).isfinite().all() for buffer in buffers if buffer is not None):
            self.undo_window()

    def skip(self, update: int) -> None:
        self.undo_window()
        self._in_a_row += 1
        self._warn(f"Update {update} is skipped, as its gradients are not finite.")

    def give_up_if_hopeless(self, step: int) -> None:
        if self._in_a_row >= MOST_IN_A_ROW:
            self._in_a_row = 0
            raise Diverged(
                f"The run has diverged: after step {step}, the gradients of {MOST_IN_A_ROW} "
                "updates in a row were not finite. Lower learning_rate, set max_grad_norm, or add "
                "the NaNGuard callback, which keeps such batches and can allow more of them."
            )
