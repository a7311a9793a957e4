"""Low-rank adapters, through peft."""

from typing import Annotated, Any

from pydantic import Field
from pydantic.dataclasses import dataclass
from torch import nn

from ..config.errors import ConfigError
from ..config.imports import import_extra
from ..config.schema import Positive
from ..training.trainer import Trainer
from .base import CHECKED


@dataclass(config=CHECKED, eq=False)
class LoRA:
    """Freezes the model and trains adapters on `target_modules`. An export holds the adapters.

    `options` go to peft's `LoraConfig` as they are.
    """

    rank: Positive = 8
    alpha: Annotated[float, Field(gt=0)] = 16
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    target_modules: str | list[str] = "all-linear"
    options: dict[str, Any] = Field(default_factory=dict)

    def post_create_model_callback(self, trainer: Trainer, model: nn.Module | None) -> Any:
        if model is None:
            return None
        peft = import_extra("peft", "hf")
        if isinstance(model, peft.PeftModel) or hasattr(model, "peft_config"):
            raise ConfigError("This model has adapters already. Give LoRA a fresh model.")
        settings = {"r": self.rank, "lora_alpha": self.alpha, "lora_dropout": self.dropout}
        classes = {type(module).__name__ for module in model.modules()}
        inferred = {
            "fan_in_fan_out": "Conv1D" in classes,  # GPT-2's transposed linear layers
            "task_type": "CAUSAL_LM"
            if type(model).__name__.endswith(("CausalLM", "LMHeadModel"))
            else None,
        }
        try:
            config = peft.LoraConfig(
                target_modules=self.target_modules, **settings | inferred | self.options
            )
            return peft.get_peft_model(model, config)
        except (TypeError, ValueError) as error:
            raise ConfigError(f"LoRA: {error}") from error
