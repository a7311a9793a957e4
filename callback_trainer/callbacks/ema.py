"""An exponential moving average of the weights."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Annotated

import torch
from pydantic import Field
from pydantic.dataclasses import dataclass
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from callback_trainer import ConfigError, Trainer, in_training_mode, plain_name

from .base import CHECKED, PerTrainer, SavedFields
from .model_buffers import running_statistics, spectral_estimates, update_estimates


@dataclasses.dataclass
class Average(SavedFields):
    """One trainer's averaged tensors, by name."""

    weights: dict[str, Tensor] = dataclasses.field(default_factory=dict)


@dataclass(config=CHECKED, eq=False)
class EMA(PerTrainer[Average]):
    """A moving average of the weights, which evaluations, predictions and exports use.

    It covers the trained parameters and the running statistics of normalisation layers, and starts
    at their initial values. Each process saves its own copy.
    """

    decay: Annotated[float, Field(ge=0, lt=1)] = 0.999
    """After each update, `average = decay * average + (1 - decay) * weights`."""
    warmup: bool = True
    """At update n, the decay is at most `max(0.5, (n + 1) / (n + 10))`, so that the average of a
    short run is not mostly the untrained model."""

    def new_state(self, trainer: Trainer) -> Average:
        return Average()

    def pre_train_callback(self, trainer: Trainer) -> None:
        if trainer.model_is_sharded and spectral_estimates(trainer.unwrapped_model):
            raise ConfigError(
                "EMA cannot renormalise the average of a spectrally normalised layer in a sharded "
                "model. Train with `strategy: ddp`, or without EMA."
            )
        self._pairs(trainer)  # before a resume, which then knows how the average is sharded

    def pre_optimizer_step_callback(self, trainer: Trainer) -> None:
        if not trainer.global_step:  # a later pre-train callback may have changed the weights
            self.state_for(trainer).weights.clear()
            self._pairs(trainer)

    def post_optimizer_step_callback(self, trainer: Trainer) -> None:
        averages, weights = self._pairs(trainer)
        weights = [
            weight.to(average.dtype) for weight, average in zip(weights, averages, strict=True)
        ]
        step, decay = trainer.global_step, self.decay
        if self.warmup:
            decay = min(decay, max(0.5, (step + 1) / (step + 10)))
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
        averages, weights = self._pairs(trainer) if trainer.global_step else ([], [])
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
