"""The `dpo` trainer: direct preference optimisation, and its variants."""

from typing import Annotated, Any, Literal

import torch
import torch.nn.functional as F
from pydantic import Field, model_validator
from torch import Tensor

from callback_trainer import Rate
from callback_trainer.lm import IGNORED_LABEL, LMConfig, PairTrainer, ReferenceTrainer


class DPOConfig(LMConfig):
    """The settings of `dpo`: those of `LMConfig`, and those of its loss."""

    learning_rate: Rate = 1e-6
    """The optimizer's learning rate. LoRA needs about ten times this."""
    loss_type: Literal["sigmoid", "hinge", "ipo", "simpo", "orpo"] = "sigmoid"
    """Which paper's loss it is. `simpo` and `orpo` have no reference."""
    beta: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 0.1
    """The scale of the rewards. The higher it is, the closer the model stays to any reference."""
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = 0.0
    """For `sigmoid` and `simpo`: the chance that a pair is the wrong way round."""
    simpo_gamma: Rate = 0.5
    """For `simpo`: the margin that is aimed for."""
    sft_weight: Rate | None = None
    """The weight of the chosen answer's mean cross-entropy. Unset, it is 1 for `orpo`, else 0."""

    fixed_keys = LMConfig.fixed_keys | {"loss_type"}

    @model_validator(mode="after")
    def _fits_the_loss(self) -> "DPOConfig":
        users = {"label_smoothing": ("sigmoid", "simpo"), "simpo_gamma": ("simpo",)}
        for key, losses in users.items():
            is_set = getattr(self, key) != type(self).model_fields[key].default
            if is_set and self.loss_type not in losses:
                raise ValueError(
                    f"{key} means nothing for `loss_type: {self.loss_type}`. Remove it, or choose "
                    f"{' or '.join(losses)}."
                )
        return self


class DPOTrainer(PairTrainer, ReferenceTrainer):
    """Direct preference optimisation. The reference is the model as it was before training."""

    name = "dpo"
    config: DPOConfig

    def loss(self, batch: Any) -> Tensor:
        config = self.config
        reference = self.reference_log_probabilities(batch) if self.uses_reference() else 0.0
        log_probabilities = self.log_probabilities(batch)
        lengths = (batch["labels"][..., 1:] != IGNORED_LABEL).sum(-1)
        rewards = config.beta * self._scores(log_probabilities - reference, lengths)
        chosen, rejected = rewards.unbind(1)
        self.record("chosen_reward", chosen.mean())
        self.record("rejected_reward", rejected.mean())
        self.record_margins(chosen - rejected)
        loss = self._pair_losses(chosen - rejected).mean()
        unset = 1.0 if config.loss_type == "orpo" else 0.0
        if weight := unset if config.sft_weight is None else config.sft_weight:
            sft_loss = -(log_probabilities / lengths)[:, 0].mean()
            self.record("sft_loss", sft_loss)
            loss = loss + weight * sft_loss
        return loss

    def _scores(self, log_ratios: Tensor, lengths: Tensor) -> Tensor:
        """Each answer's reward over `beta`. With no reference, a ratio is the probability alone."""
        if self.config.loss_type in ("sigmoid", "hinge"):
            return log_ratios
        means = log_ratios / lengths
        if self.config.loss_type == "orpo":  # the log-odds, kept finite for a certain answer
            return means - torch.log(-torch.expm1(means.clamp(max=-1e-7)))
        return means

    def _pair_losses(self, margins: Tensor) -> Tensor:
        beta, flipped = self.config.beta, self.config.label_smoothing
        match self.config.loss_type:
            case "hinge":
                return F.relu(1 - margins)
            case "ipo":
                return (margins / beta - 1 / (2 * beta)).square()
            case "orpo":
                return -beta * F.logsigmoid(margins / beta)
            case "simpo":
                margins = margins - self.config.simpo_gamma
        return -(1 - flipped) * F.logsigmoid(margins) - flipped * F.logsigmoid(-margins)

    def uses_reference(self) -> bool:
        return self.config.loss_type not in ("simpo", "orpo")

    def predict_step(self, batch: Any) -> Tensor:
        """For each pair, the log-probabilities of its chosen and its rejected answer."""
        return self.log_probabilities(batch)
