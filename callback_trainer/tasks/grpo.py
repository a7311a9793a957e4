"""The `grpo` trainer: group relative policy optimisation."""

from typing import Annotated, Any, Literal

import torch
from pydantic import BeforeValidator
from torch import Tensor

from callback_trainer import IGNORED_LABEL, Rate
from callback_trainer.lm import RolloutConfig, RolloutTrainer

_SCALES = {"true": "group", "false": "none", "none": "none"}


class GRPOConfig(RolloutConfig):
    """The settings of `grpo`: those of `RolloutConfig`, and those of its advantages and loss."""

    baseline: Literal["mean", "rloo"] = "mean"
    """What a reward is compared with: its group's mean, or that of the group's other answers."""
    scale_rewards: Annotated[
        Literal["group", "batch", "none"],
        BeforeValidator(lambda value: _SCALES.get(str(value).lower(), value)),
    ] = "group"
    """Divide advantages by the standard deviation of the group's rewards, or of the update's."""
    loss_type: Literal["dapo", "grpo", "dr_grpo"] = "dapo"
    """Divide the tokens' losses by their count, by their answer's length, or by the limit on it."""
    importance_sampling_level: Literal["token", "sequence"] = "token"
    """Give each token its own ratio of probabilities, or the geometric mean of its answer's."""
    epsilon: Rate = 0.2
    """The ratio is clipped at 1 - `epsilon` and at 1 + `epsilon_high`."""
    epsilon_high: Rate | None = None
    """By default, `epsilon`."""
    beta: Rate = 0.0
    """The weight of the KL divergence from the model as it was before training."""
    use_bias_correction_kl: bool = True
    """Multiply each token's KL term by its ratio, as TRL does. The GRPO paper does not."""


class GRPOTrainer(RolloutTrainer):
    """Samples a group of answers to each prompt, and makes those likelier that beat the group."""

    name = "grpo"
    config: GRPOConfig

    def advantages(self, rewards: Tensor) -> Tensor:
        rewards = rewards.double()  # so that equal rewards give exactly 0
        advantages = rewards - rewards.nanmean(1, keepdim=True)
        if self.config.baseline == "rloo":
            judged = (~rewards.isnan()).sum(1, keepdim=True)
            advantages = advantages * judged / (judged - 1)
        if self.config.scale_rewards == "group":
            advantages = advantages / (_standard_deviation(rewards) + 1e-4)
        elif self.config.scale_rewards == "batch":
            advantages = advantages / (_standard_deviation(rewards.view(1, -1)) + 1e-4)
        return advantages.nan_to_num(0.0)

    def loss(self, batch: Any) -> Tensor:
        config, advantages = self.config, batch["advantages"][..., None]
        counts = batch["labels"] != IGNORED_LABEL
        tokens, lengths = counts.sum().clamp(min=1), counts.sum(-1, keepdim=True).clamp(min=1)
        if not config.beta:  # an answer without advantage then adds nothing, and need not be run
            counts = counts & (advantages != 0)
        batch = self.with_labels(batch, counts)
        now = self.log_probabilities(batch, per_token=True, temperature=config.temperature)
        old = batch["old_log_probabilities"]
        log_ratio = (now - now.detach().where(old.isnan(), old)).where(counts, 0)

        by_sequence = config.importance_sampling_level == "sequence"
        ratio = (log_ratio.sum(-1, keepdim=True) / lengths if by_sequence else log_ratio).exp()
        high = config.epsilon if config.epsilon_high is None else config.epsilon_high
        gain, clipped = ratio * advantages, ratio.clamp(1 - config.epsilon, 1 + high) * advantages
        losses = -torch.minimum(gain, clipped)
        self.record("clip_ratio", ((clipped < gain) & counts).sum() / tokens)

        if config.beta:
            reference = self.reference_log_probabilities(
                batch, per_token=True, temperature=config.temperature
            )
            kl = (reference - now).exp() - (reference - now) - 1
            kl = kl * log_ratio.exp() if config.use_bias_correction_kl else kl
            losses = losses + config.beta * kl
            self.record("kl", (kl * counts).sum() / tokens)

        sums = (losses * counts).sum(-1, keepdim=True)
        if config.loss_type == "dapo":
            return torch.sum(sums / tokens)
        divisor = lengths if config.loss_type == "grpo" else config.max_completion_length
        return torch.mean(sums / divisor)

    def batch_weight(self, batch: Any) -> float | Tensor:
        is_by_token = self.config.loss_type == "dapo" and "labels" in batch
        return self.count_labels(batch) if is_by_token else super().batch_weight(batch)

    def uses_reference(self) -> bool:
        return self.config.beta > 0


def _standard_deviation(rows: Tensor) -> Tensor:
    """Of each row's values that are not NaN."""
    squares = (rows - rows.nanmean(1, keepdim=True)).square().nansum(1, keepdim=True)
    return (squares / ((~rows.isnan()).sum(1, keepdim=True) - 1)).sqrt()
