"""An exponential moving average of the weights."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Annotated

import torch
from pydantic import Field
from pydantic.dataclasses import dataclass
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

from ..checkpoint.names import plain_name
from ..training.model import in_training_mode
from ..training.trainer import Trainer
from .base import CHECKED, PerTrainer, SavedFields


@dataclasses.dataclass
class Average(SavedFields):
    weights: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    _until_predicted: contextlib.ExitStack | None = None


@dataclass(config=CHECKED, eq=False)
class EMA(PerTrainer[Average]):
    """Evaluates, predicts with and exports the average, which starts at the initial weights.

    Buffers are not averaged. Each process saves its own copy.
    """

    decay: Annotated[float, Field(ge=0, lt=1)] = 0.999
    """After each update, `average = decay * average + (1 - decay) * weights`."""

    def new_state(self, trainer: Trainer) -> Average:
        return Average()

    def pre_train_callback(self, trainer: Trainer) -> None:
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
        get_ema_multi_avg_fn(self.decay)(averages, weights, None)

    def around_evaluate_callback(self, trainer: Trainer) -> Iterator[None]:
        with self.swapped_in(trainer):
            yield

    def around_export_callback(self, trainer: Trainer) -> Iterator[None]:
        with self.swapped_in(trainer):
            yield

    def around_predict_callback(self, trainer: Trainer) -> Iterator[None]:
        with contextlib.ExitStack() as self.state_for(trainer)._until_predicted:
            yield

    def pre_predict_step_callback(self, trainer: Trainer) -> None:
        # Not at once, since a subclass may have a predict() of its own that does not expect it.
        state = self.state_for(trainer)
        if state._until_predicted is not None and not trainer.training:
            state._until_predicted.enter_context(self.swapped_in(trainer))
            state._until_predicted = None

    def post_load_weights_callback(self, trainer: Trainer) -> None:
        with in_training_mode(trainer.unwrapped_model):
            _copy(*self._pairs(trainer))  # the average starts again from them

    @contextlib.contextmanager
    def swapped_in(self, trainer: Trainer) -> Iterator[None]:
        """Inside the block, the model has the averaged weights."""
        averages, weights = self._pairs(trainer) if trainer.global_step else ([], [])
        with in_training_mode(trainer.unwrapped_model):
            kept = [weight.clone() for weight in weights]
            _copy(weights, averages)
        try:
            yield
        finally:
            with in_training_mode(trainer.unwrapped_model):
                _copy(weights, kept)

    def _pairs(self, trainer: Trainer) -> tuple[list[Tensor], list[Tensor]]:
        known, averages, weights = self.state_for(trainer).weights, [], []
        for full_name, parameter in trainer.unwrapped_model.named_parameters():
            name = plain_name(full_name)
            if name not in known and parameter.requires_grad:
                # In half precision, a thousandth of a difference would round to nothing.
                dtype = torch.promote_types(parameter.dtype, torch.float32)
                known[name] = parameter.detach().to(dtype, copy=True)
            if name in known:
                averages.append(known[name])
                weights.append(parameter.detach())
        return averages, weights


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)
    torch.clear_autocast_cache()
