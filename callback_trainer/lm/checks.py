"""Settings of a language task that can only be judged with the trainer at hand."""

from typing import Any

from ..config.errors import ConfigError


class SettingChecks:
    """Refuses settings that would not do what they say."""

    def post_init_callback(self, trainer: Any) -> None:
        if trainer.train_dataloader is None and trainer.eval_dataloader is None:
            raise ConfigError("There is no data. Set train_file, or pass train_data.")

    def pre_train_callback(self, trainer: Any) -> None:
        model = trainer.unwrapped_model
        if getattr(model, "is_quantized", False) and not hasattr(model, "peft_config"):
            raise ConfigError(
                "The model is quantised, and quantised weights cannot learn. Add the LoRA "
                "callback, or load the model without quantisation."
            )
