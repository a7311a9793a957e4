"""The `reward` trainer: a model that gives each answer a score, learnt from preferences."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from callback_trainer.lm import LMConfig, PairTrainer


class RewardConfig(LMConfig):
    """The settings of `reward`, which are those of `LMConfig`."""


class RewardTrainer(PairTrainer):
    """Trains a reward model: the named model with a head that gives one number for an answer."""

    name = "reward"
    config: RewardConfig
    model_class = "AutoModelForSequenceClassification"
    head_options = {"num_labels": 1}

    def scores(self, batch: Any) -> Tensor:
        """For each pair, the scores of its chosen and its rejected answer, at their last tokens."""
        return self.head_outputs(batch).squeeze(-1)

    def loss(self, batch: Any) -> Tensor:
        chosen, rejected = self.scores(batch).unbind(1)
        self.record_margins(chosen - rejected)
        return -F.logsigmoid(chosen - rejected).mean()

    def predict_step(self, batch: Any) -> Tensor:
        return self.scores(batch)
