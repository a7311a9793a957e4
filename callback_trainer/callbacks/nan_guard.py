"""Skipping updates that are not finite."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import torch
from pydantic.dataclasses import dataclass
from torch import Tensor

from callback_trainer import (
    Count,
    Positive,
    Skip,
    Trainer,
    TrainingError,
    map_tensors,
    only_watches,
    priority,
    writing,
)

from .base import CHECKED, PerTrainer, SavedFields
from .model_buffers import running_statistics


@dataclasses.dataclass
class Watch(SavedFields):
    """One trainer's count of skipped updates, and what `NaNGuard` keeps of the open window."""

    in_a_row: int = 0
    batches_kept: int = 0
    _window: list[tuple[Any, list[Tensor]]] = dataclasses.field(default_factory=list)
    """This window's batches, each with its losses."""
    _buffers: list[Tensor] = dataclasses.field(default_factory=list)
    _skipped_before: int = 0


@dataclass(config=CHECKED, eq=False)
class NaNGuard(PerTrainer[Watch]):
    """Skips an update whose loss or gradients are not finite, and undoes its running statistics.

    It names the step and the rank.
    """

    max_in_a_row: Positive = 5
    """The run fails after so many such updates in a row."""
    keep: Count = 10
    """So many offending batches go to `nan/` in the run folder, for `torch.load`."""

    def new_state(self, trainer: Trainer) -> Watch:
        return Watch()

    @priority(math.inf)  # last, to keep the batch as the model gets it
    def around_step_callback(self, trainer: Trainer, batch: Any) -> Iterator[None]:
        watch = self.state_for(trainer)
        self._check_after_overflow(trainer)
        if not watch._window:
            watch._buffers = [
                buffer.clone() for buffer in running_statistics(trainer.model).values()
            ]
            watch._skipped_before = trainer.state.skipped_updates
        watch._window.append((batch, []))
        yield
        self._check_after_overflow(trainer)

    @only_watches
    def post_backward_callback(self, trainer: Trainer, result: None, loss: Tensor) -> None:
        for _, losses in self.state_for(trainer)._window[-1:]:
            losses.append(loss.detach())

    @priority(-math.inf)  # first, so that every rank gets here
    def pre_optimizer_step_callback(self, trainer: Trainer) -> None:
        watch = self.state_for(trainer)
        grads = [p.grad for group in trainer.optimizer.param_groups for p in group["params"]]
        values = [_own_values(grad) for grad in grads if grad is not None]
        values += [loss for _, losses in watch._window for loss in losses]
        largest = torch.nn.utils.get_total_norm([v for v in values if v.numel()], math.inf)
        # The one value that is read back per update.
        if not any(trainer.gather(None if largest.isfinite() else True)):
            watch.in_a_row, watch._window = 0, []
            return
        culprits = self._with_bad_loss(watch)
        ranks = [rank for rank, found in enumerate(trainer.gather(bool(culprits))) if found]
        if ranks:
            self._reject(trainer, f"the loss on rank {', '.join(map(str, ranks))}", culprits)
        else:
            self._reject(trainer, "a gradient", [batch for batch, _ in watch._window])
        raise Skip

    def _check_after_overflow(self, trainer: Trainer) -> None:
        """An fp16 overflow skips an update without any event. That counts if the loss was bad."""
        watch = self.state_for(trainer)
        if watch._window and trainer.state.skipped_updates > watch._skipped_before:
            if culprits := self._with_bad_loss(watch):
                self._reject(trainer, f"the loss on rank {trainer.rank}", culprits)
            watch._window = []

    def _with_bad_loss(self, watch: Watch) -> list[Any]:
        return [batch for batch, losses in watch._window if not all(x.isfinite() for x in losses)]

    def _reject(self, trainer: Trainer, what: str, batches: list[Any]) -> None:
        watch, step = self.state_for(trainer), trainer.global_step + 1
        if watch._window:
            for buffer, before in zip(
                running_statistics(trainer.model).values(), watch._buffers, strict=True
            ):
                buffer.copy_(before)
        watch.in_a_row, watch._window = watch.in_a_row + 1, []
        kept = []
        for batch in batches[: max(0, self.keep - watch.batches_kept)]:
            watch.batches_kept += 1
            file = (
                trainer.run_folder
                / "nan"
                / f"step-{step}-rank-{trainer.rank}-{watch.batches_kept}.pt"
            )
            with writing(file):
                file.parent.mkdir(parents=True, exist_ok=True)
                torch.save(map_tensors(lambda item: item.to("cpu"), batch), file)
            kept.append(str(file))
        if batches:
            where = f" For replay: {', '.join(kept)}" if kept else ""
            trainer.report(
                f"NaNGuard skipped step {step}: {what} is not finite.{where}",
                "WARNING",
                any_rank=True,
            )
        if watch.in_a_row >= self.max_in_a_row:
            raise TrainingError(
                f"NaNGuard gives up at step {step}: {what} was not finite in {watch.in_a_row} "
                "updates in a row. Replay the batches in nan/, or lower learning_rate."
            )


def _own_values(gradient: Tensor) -> Tensor:
    """Asking a sharded tensor for its norm would need the other ranks."""
    if gradient.is_sparse:
        return gradient.coalesce().values()
    return gradient.to_local() if hasattr(gradient, "to_local") else gradient
