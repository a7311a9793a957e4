"""The `causal-lm` trainer: supervised fine-tuning on the next token."""

from typing import Any

from torch import Tensor

from callback_trainer.lm import LMConfig, VisionTrainer


class CausalLMConfig(LMConfig):
    """The settings of `causal-lm`, which are those of `LMConfig`."""


class CausalLMTrainer(VisionTrainer):
    """Fine-tunes a Hugging Face language model on text, completions or chats, also with images."""

    name = "causal-lm"
    config: CausalLMConfig
    loss_is_per_token = True

    def loss(self, batch: Any) -> Tensor:
        return self.next_token_loss(batch)

    def batch_weight(self, batch: Any) -> float | Tensor:
        return self.count_labels(batch)

    def model_calls_per_batch(self) -> int | None:
        return 1 if self.scores_in_one_pass else None
