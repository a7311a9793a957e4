"""Settings of `causal-lm` that can only be judged with the trainer or a checkpoint at hand."""

from pathlib import Path
from typing import Any

from ..checkpoint.errors import CheckpointError
from ..config.errors import ConfigError
from .config import CausalLMConfig, redeclared_keys, stock_settings
from .data.held_out import stored_method


class SettingChecks:
    """Refuses or warns of settings that would not do what they say."""

    def post_init_callback(self, trainer: Any) -> None:
        config = trainer.config
        if trainer.train_dataloader is None and trainer.eval_dataloader is None:
            raise ConfigError("There is no data. Set train_file, or pass train_data.")
        for key in redeclared_keys(config):
            if getattr(config, key) != CausalLMConfig.model_fields[key].default:
                trainer.report(
                    f"{type(config).__name__} declares `{key}` itself, so the stock stages do not "
                    "act on it. To have them do so, remove that declaration.",
                    "WARNING",
                )
        weights = trainer.model.parameters()
        if stock_settings(config).dtype != "float32" and any(
            weight.requires_grad and weight.element_size() < 4 for weight in weights
        ):
            trainer.report(
                "Weights are trained in 16 bits, where small updates are lost to rounding. Add "
                "LoRA, or use `dtype: float32` with `mixed_precision: bf16`.",
                "WARNING",
            )

    def pre_load_callback(self, trainer: Any, path: Path) -> None:
        ours, stored = stock_settings(trainer.config), stored_method(trainer.run_folder, path)
        if ours.eval_share and ours.eval_split and stored not in (None, ours.eval_split):
            raise CheckpointError(
                f"{path} held out other rows, so it has trained on some that this run would "
                f"evaluate on. Set `eval_split: {stored}`."
            )
