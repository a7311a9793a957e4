"""The `dpo` trainer: direct preference optimisation."""

from typing import Annotated, Any

import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from callback_trainer.lm import LMConfig, PairTrainer, ReferenceTrainer


class DPOConfig(LMConfig):
    """The settings of `dpo`: those of `LMConfig`, and `beta`."""

    beta: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 0.1
    """The higher it is, the closer the model stays to its reference."""


class DPOTrainer(PairTrainer, ReferenceTrainer):
    """Direct preference optimisation. The reference is the model as it was before training."""

    name = "dpo"
    config: DPOConfig

    def loss(self, batch: Any) -> Tensor:
        reference = self.reference_log_probabilities(batch)
        rewards = self.config.beta * (self.log_probabilities(batch) - reference)
        chosen, rejected = rewards.unbind(1)
        self.record_margins(chosen - rejected)
        return -F.logsigmoid(chosen - rejected).mean()

    def predict_step(self, batch: Any) -> Tensor:
        """For each pair, the log-probabilities of its chosen and its rejected answer."""
        return self.log_probabilities(batch)
