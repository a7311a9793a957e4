"""What `EMA` and `SWA` share: keeping an average of the weights, and swapping it in."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from callback_trainer import ConfigError, Trainer, in_training_mode, plain_name

from .base import PerTrainer, SavedFields
from .model_buffers import running_statistics, spectral_estimates, update_estimates


@dataclasses.dataclass
class Average(SavedFields):
    """One trainer's averaged tensors, by name."""

    weights: dict[str, Tensor] = dataclasses.field(default_factory=dict)


A = TypeVar("A", bound=Average)


class Averaging(PerTrainer[A]):
    """A base for callbacks that average the weights for evaluations, predictions and exports."""

    def _has_begun(self, trainer: Trainer) -> bool:
        """Whether there is an average yet."""
        raise NotImplementedError

    def pre_train_callback(self, trainer: Trainer) -> None:
        name = type(self).__name__
        if trainer.model_is_sharded and spectral_estimates(trainer.unwrapped_model):
            raise ConfigError(
                f"{name} cannot renormalise the average of a spectrally normalised layer in a "
                f"sharded model. Train with `strategy: ddp`, or without {name}."
            )
        self._pairs(trainer)  # before a resume, which then knows how the average is sharded

    def _start_from_weights(self, trainer: Trainer) -> None:
        self.state_for(trainer).weights.clear()
        self._pairs(trainer)

    def _blend(self, trainer: Trainer, decay: float) -> None:
        """The average keeps the share `decay`, and takes the rest from the weights."""
        averages, weights = self._pairs(trainer)
        weights = [
            weight.to(average.dtype) for weight, average in zip(weights, averages, strict=True)
        ]
        get_ema_multi_avg_fn(decay)(averages, weights, None)

    def around_evaluate_callback(self, trainer: Trainer) -> Iterator[None]:
        with self.swapped_in(trainer):
            yield

    def around_export_callback(self, trainer: Trainer) -> Iterator[None]:
        with self.swapped_in(trainer):
            yield

    def around_predict_callback(self, trainer: Trainer) -> Iterator[None]:
        with self.swapped_in(trainer):
            yield

    def post_load_weights_callback(self, trainer: Trainer) -> None:
        with in_training_mode(trainer.unwrapped_model):
            _copy(*self._pairs(trainer))  # the average starts again from them

    @contextlib.contextmanager
    def swapped_in(self, trainer: Trainer) -> Iterator[None]:
        """Inside the block, the model has the averaged weights."""
        model = trainer.unwrapped_model
        averages, weights = self._pairs(trainer) if self._has_begun(trainer) else ([], [])
        with in_training_mode(model):
            changed = [*weights, *spectral_estimates(model)]
            kept = [tensor.clone() for tensor in changed]
            # Right after load_weights they are equal, and the loaded estimates must stand.
            differs = len(changed) > len(weights) and not all(map(_equal, weights, averages))
            _copy(weights, averages)
            if differs:
                update_estimates(model)
        try:
            yield
        finally:
            with in_training_mode(model):
                _copy(changed, kept)

    def _pairs(self, trainer: Trainer) -> tuple[list[Tensor], list[Tensor]]:
        """The averages, and the model's tensors that they follow."""
        known, averages, weights = self.state_for(trainer).weights, [], []
        model = trainer.unwrapped_model
        for full_name, tensor in (*model.named_parameters(), *running_statistics(model).items()):
            name = plain_name(full_name)
            is_frozen = isinstance(tensor, nn.Parameter) and not tensor.requires_grad
            if name not in known and not is_frozen:
                # In half precision, a thousandth of a difference would round to nothing.
                dtype = torch.promote_types(tensor.dtype, torch.float32)
                known[name] = tensor.detach().to(dtype, copy=True)
            if name in known:
                averages.append(known[name])
                weights.append(tensor.detach())
        return averages, weights


def _equal(weight: Tensor, average: Tensor) -> bool:
    return torch.equal(weight, average.to(weight.dtype))


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)
    torch.clear_autocast_cache()
