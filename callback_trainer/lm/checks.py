"""Settings of a language task that can only be judged with the trainer at hand."""

from typing import Any

from ..config.errors import ConfigError


class SettingChecks:
    """Refuses or warns of settings that would not do what they say."""

    def post_init_callback(self, trainer: Any) -> None:
        config = trainer.config
        if trainer.train_dataloader is None and trainer.eval_dataloader is None:
            raise ConfigError("There is no data. Set train_file, or pass train_data.")
        weights = trainer.model.parameters()
        if config.dtype != "float32" and any(
            weight.requires_grad and weight.element_size() < 4 for weight in weights
        ):
            trainer.report(
                "Weights are trained in 16 bits, where small updates are lost to rounding. Add "
                "LoRA, or use `dtype: float32` with `mixed_precision: bf16`.",
                "WARNING",
            )

    def pre_train_callback(self, trainer: Any) -> None:
        model = trainer.unwrapped_model
        if getattr(model, "is_quantized", False) and not hasattr(model, "peft_config"):
            raise ConfigError(
                "The model is quantised, and quantised weights cannot learn. Add the LoRA "
                "callback, or load the model without quantisation."
            )
