"""Low-rank adapters, through peft."""

import functools
from typing import Annotated, Any

from pydantic import Field
from pydantic.dataclasses import dataclass
from torch import nn

from ..checkpoint.stored import stored_checkpoint
from ..config.errors import ConfigError
from ..config.imports import import_extra
from ..config.schema import Positive
from ..training.trainer import Trainer
from .base import CHECKED
from .lora_export import save_adapters, save_merged

_TASKS = {
    "CausalLM": "CAUSAL_LM",
    "LMHeadModel": "CAUSAL_LM",
    "ForSequenceClassification": "SEQ_CLS",
    "ForTokenClassification": "TOKEN_CLS",
}


@dataclass(config=CHECKED, eq=False)
class LoRA:
    """Freezes the model and trains adapters on `target_modules`.

    It also trains what has no pretrained weights to adapt: the head of a classifier or a reward
    model, and the embeddings of tokens that `causal-lm` added.
    """

    rank: Positive = 8
    """The inner size of each adapter."""
    alpha: Annotated[float, Field(gt=0)] = 16
    """An adapter's output is scaled by `alpha / rank`."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """On the adapters' input."""
    target_modules: str | list[str] = "all-linear"
    """The names of the layers to adapt, or a regular expression for them."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Passed to peft's `LoraConfig` as they are."""
    merge: bool = False
    """Export a plain model with the adapters merged in, and not the adapters alone."""

    def post_create_model_callback(self, trainer: Trainer, model: nn.Module | None) -> Any:
        if model is None:
            return None
        peft = import_extra("peft", "hf")
        if isinstance(model, peft.PeftModel) or hasattr(model, "peft_config"):
            raise ConfigError("This model has adapters already. Give LoRA a fresh model.")
        if self.merge and getattr(model, "is_quantized", False):
            raise ConfigError("LoRA cannot merge into quantised weights. Unset its `merge`.")
        try:
            adapted = peft.get_peft_model(model, peft.LoraConfig(**self._settings(trainer, model)))
        except (TypeError, ValueError) as error:
            raise ConfigError(f"LoRA: {error}") from error
        if getattr(trainer, "new_token_ids", None):
            self._check_export_of_tokens(trainer, adapted)
        adapted.save_pretrained = functools.partial(
            save_merged if self.merge else save_adapters, adapted
        )
        adapted.exports_merged = self.merge
        return adapted

    def _check_export_of_tokens(self, trainer: Trainer, adapted: Any) -> None:
        head = adapted.get_output_embeddings()
        if not self.merge:
            trainer.report(
                "The export will hold adapters with added tokens. Load it with peft's "
                "AutoPeftModelForCausalLM, and pass its generation_config to generate(); or give "
                "LoRA `merge: true`."
            )
        elif hasattr(head, "lora_A") and hasattr(head.base_layer, "token_adapter"):
            raise ConfigError(
                "peft cannot merge added tokens into a tied head that has an adapter too. Take the "
                "head out of LoRA's target_modules."
            )

    def _settings(self, trainer: Trainer, model: nn.Module) -> dict[str, Any]:
        name, classes = type(model).__name__, {type(module).__name__ for module in model.modules()}
        settings = {
            "r": self.rank,
            "lora_alpha": self.alpha,
            "lora_dropout": self.dropout,
            "target_modules": self.target_modules,
            "fan_in_fan_out": "Conv1D" in classes,  # GPT-2's transposed linear layers
            "task_type": next((task for end, task in _TASKS.items() if name.endswith(end)), None),
        }
        new_parts: dict[str, Any] = {}
        if heads := _task_heads(model):
            new_parts["modules_to_save"] = heads
        if tokens := self._token_rows(model, list(getattr(trainer, "new_token_ids", ()))):
            new_parts["trainable_token_indices"] = tokens
        if new_parts.keys() - self.options.keys() and _resumes_without_new_parts(trainer):
            trainer.report(
                "The checkpoint was trained with the model's new head or added tokens frozen, so "
                "they stay frozen. To train them, start again in another output_dir.",
                "WARNING",
            )
            return settings | ({"task_type": None} if heads else {}) | self.options
        return settings | new_parts | self.options

    def _token_rows(self, model: Any, tokens: list[int]) -> dict[str, list[int]]:
        if not tokens:
            return {}
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        layers = (
            [embedding] if head is None or head.weight is embedding.weight else [embedding, head]
        )
        names = [name for name, module in model.named_modules() if module in layers]
        targets = self.target_modules if isinstance(self.target_modules, list) else []
        trained_anyway = (*targets, *(self.options.get("modules_to_save") or ()))
        return {name: tokens for name in names if not name.endswith(trained_anyway)}


def _task_heads(model: Any) -> list[str]:
    """The layers that sit on a pretrained transformers backbone, unless they predict tokens."""

    def is_backbone(module: nn.Module) -> bool:
        return any(hasattr(part, "base_model_prefix") for part in module.modules())

    children, cls = dict(model.named_children()), type(model)
    is_bare = cls.__module__.startswith("transformers.") and "For" not in cls.__name__
    predicts_tokens = getattr(model, "get_output_embeddings", lambda: None)() is not None
    if is_bare or predicts_tokens or not any(map(is_backbone, children.values())):
        return []
    heads = [
        name
        for name, child in children.items()
        if not is_backbone(child)
        and list(child.parameters())
        and not isinstance(child, nn.ModuleList | nn.ModuleDict)
    ]
    # BERT's is inside the backbone, and new if that was saved without one.
    pooler = getattr(getattr(model, "base_model", None), "pooler", None)
    has_pooler = isinstance(pooler, nn.Module) and list(pooler.parameters())
    return [*heads, "pooler"] if heads and has_pooler else heads


def _resumes_without_new_parts(trainer: Trainer) -> bool:
    """As a run of release 0.1.0 does."""
    checkpoint = stored_checkpoint(trainer.run_folder, trainer.config.resume)
    return checkpoint is not None and not any(
        "modules_to_save" in name or "token_adapter" in name for name in checkpoint.shared["model"]
    )
