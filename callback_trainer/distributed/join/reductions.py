"""Noticing that FSDP has added the gradients of different parameters.

It sends those that a pass has used as one flat tensor, and does not check which they are.
"""

import functools

from torch import Tensor, nn

from ...errors import TrainingError
from ..comm import Reduced, checksum


class ReductionHistory:
    """A checksum of the parameters whose gradients FSDP has summed on this rank, in order."""

    def __init__(self, model: nn.Module) -> None:
        self.checksum = 0
        for number, parameter in enumerate(model.parameters()):
            if parameter.is_floating_point():
                is_trained = parameter.requires_grad
                parameter.requires_grad_(True)  # a frozen one takes no hook, but may be unfrozen
                parameter.register_post_accumulate_grad_hook(functools.partial(self._add, number))
                parameter.requires_grad_(is_trained)

    def _add(self, number: int, parameter: Tensor) -> None:
        self.checksum = checksum((self.checksum, number))

    def check(self, checksums: Reduced) -> None:
        """Takes all ranks' checksums, from a point at which they have run the same passes."""
        self.checksum = 0
        if not checksums.is_unanimous:
            raise TrainingError(
                "The processes used different parameters in one pass, so FSDP would add gradients "
                "that do not belong together. Let each pass use them all, as by adding 0 times an "
                "unused layer's output, or set `strategy: ddp`."
            )
