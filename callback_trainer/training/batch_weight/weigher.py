"""The count that weighs a run's batches: measured once, and the same on all processes."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ...data.batches import MAPPINGS
from ...data.splits import Fetcher
from ...distributed.comm import Ranks
from ...errors import TrainingError
from ...optimization.precision import Precision
from ...randomness import seed_everything, seed_host
from ..defaults import model_loss
from .count import EXAMPLES, Count
from .measure import BestFit, Measurement
from .passes import leaving_no_trace

_REMEDY = (
    "Subclass Trainer and define batch_weight(self, batch), which returns the number that the "
    "batch's loss is a mean over. For a plain mean of the batches' losses, return 1."
)


class Weigher:
    """Weighs batches by what the model's own loss is a mean over."""

    def __init__(
        self, fetcher: Fetcher, precision: Precision, ranks: Ranks, device: torch.device
    ) -> None:
        self._fetcher, self._precision, self._ranks, self._device = (
            fetcher,
            precision,
            ranks,
            device,
        )
        self.fit: BestFit | None = None
        self._has_agreed = ranks.size == 1

    def weigh(self, batch: Any) -> float:
        if self.fit is not None and isinstance(batch, MAPPINGS):
            entries = self.fit.count.entries_in(batch, self._fetcher.mover.on_host)
            if entries is not None:
                return entries
        return self._fetcher.examples_in(batch)

    def measure(self, model: nn.Module, batch: Mapping[str, Any]) -> None:
        follows_transformers = any(hasattr(each, "save_pretrained") for each in model.modules())
        with leaving_no_trace(model, self._device), torch.no_grad():
            for module in model.modules():
                module.training = False  # not eval(), in which a module may change its weights
            try:
                self.fit = Measurement(
                    functools.partial(self._seeded_loss, model),
                    batch,
                    self._fetcher.examples_in(batch),
                    follows_transformers,
                ).find()
            except Exception as error:  # the user's model, on batches that it has never seen
                doubt = f"in eval mode, a few examples gave {type(error).__name__}: {error}"
                self.fit = BestFit(EXAMPLES, doubt.rstrip("."))

    def _seeded_loss(self, model: nn.Module, batch: Mapping[str, Any], seed: int) -> Tensor:
        if self._device.type == "cpu":
            seed_host(seed)  # seeding every kind of device takes longer than a small model's pass
        else:
            seed_everything(seed)
        return self._loss(model, batch)

    def _loss(self, model: nn.Module, batch: Mapping[str, Any]) -> Tensor:
        with self._precision.autocast(enabled=self._precision.dtype is not None):
            return model_loss(model, batch)

    def refuse(self, model: nn.Module, batch: Mapping[str, Any], joined_by: str) -> None:
        """For a fit with a doubt. If the model fails on the batch as it is, that is raised."""
        assert self.fit is not None
        with leaving_no_trace(model, self._device):
            self._loss(model, batch)
        raise TrainingError(
            f"The losses of several batches are averaged {joined_by}, but no weight was found "
            f"that gives the model's loss on all of them together: {self.fit.doubt}. {_REMEDY}"
        )

    def agree(self) -> None:
        """After the first window or evaluation, on all processes. One that had no batch learns."""
        if self._has_agreed:
            return
        self._has_agreed = True
        fits = [each for each in self._ranks.gather("batch weights", self.fit) if each]
        if len(counts := {each.count for each in fits}) > 1:
            found = " and over ".join(sorted(map(str, counts)))
            raise TrainingError(f"The processes find the loss to be a mean over {found}. {_REMEDY}")
        self.fit = next((each for each in fits if each.doubt), next(iter(fits), None))

    def state_dict(self) -> dict[str, Any] | None:
        """A doubt is not kept, since the user may mend the loss before the run goes on."""
        return self.fit.count._asdict() if self.fit and not self.fit.doubt else None

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        if state is not None:
            self.fit = BestFit(Count(**state))
