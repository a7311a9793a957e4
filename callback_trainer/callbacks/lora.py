"""Low-rank adapters, through peft."""

from typing import Annotated, Any

from pydantic import Field
from pydantic.dataclasses import dataclass
from torch import nn

from callback_trainer import (
    ConfigError,
    Positive,
    Trainer,
    import_extra,
    merge_adapters,
    stored_weight_shapes,
)

from . import lora_targets as targets
from .base import CHECKED
from .lora_tokens import untrained_tokens

_ALL_LINEAR = "all-linear"
_TASKS = {
    "CausalLM": "CAUSAL_LM",
    "LMHeadModel": "CAUSAL_LM",
    "ForSequenceClassification": "SEQ_CLS",
    "ForTokenClassification": "TOKEN_CLS",
}
Shapes = dict[str, tuple[int, ...]]


@dataclass(config=CHECKED, eq=False)
class LoRA:
    """Freezes the model and trains adapters on `target_modules`.

    It also trains what has no pretrained weights to adapt: the head of a classifier or a reward
    model, and the embeddings of tokens that are new or were never trained.
    """

    rank: Positive = 8
    """The inner size of each adapter."""
    alpha: Annotated[float, Field(gt=0)] = 16
    """An adapter's output is scaled by `alpha / rank`."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """On the adapters' input."""
    target_modules: str | list[str] = _ALL_LINEAR
    """The names of the layers to adapt, or a regular expression for them. By default, the linear
    layers and the experts, but not the head."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Passed to peft's `LoraConfig`."""
    merge: bool | None = None
    """Whether to export a plain model with the adapters merged in. By default it does so only if
    adapters alone would not give the trained model."""

    def post_create_model_callback(self, trainer: Trainer, model: Any) -> Any:
        if model is None:
            return None
        if self.merge and getattr(model, "is_quantized", False):
            raise ConfigError("LoRA cannot merge into quantised weights. Unset its `merge`.")
        if folder := vars(model).pop("adapters_from", None):
            if self._suits(trainer, model):
                _go_on_with(trainer, model, folder)
            else:
                model = self._with_new_adapters(trainer, merge_adapters(model))
        elif hasattr(model, "peft_config"):
            raise ConfigError("This model has adapters already. Give LoRA a fresh model.")
        else:
            model = self._with_new_adapters(trainer, model)
        model.exports_merged = self.merge
        return model

    def _suits(self, trainer: Trainer, model: Any) -> bool:
        """Whether loaded adapters have each setting that was given, and rows for all new tokens."""
        loaded = model.active_peft_config
        if loaded.peft_type != "LORA":
            return False
        rows = loaded.trainable_token_indices or []
        learnt = {*next(iter(rows.values()))} if isinstance(rows, dict) else {*rows}
        found = {"rank": loaded.r, "alpha": loaded.lora_alpha, "dropout": loaded.lora_dropout}
        defaults, names = vars(LoRA()), self.target_modules
        return (
            learnt.issuperset(getattr(trainer, "new_token_ids", ()))
            and all(getattr(self, key) in (value, defaults[key]) for key, value in found.items())
            and all(getattr(loaded, key, None) == value for key, value in self.options.items())
            and (names == _ALL_LINEAR or loaded.target_modules in (names, set(names)))
        )

    def _with_new_adapters(self, trainer: Trainer, model: nn.Module) -> Any:
        peft = import_extra("peft", "hf")
        # A run that resumes gets the parts that it began with, whatever a new run would get.
        stored = stored_weight_shapes(trainer.run_folder, trainer.config.resume)
        settings = self._basic_settings(model) | self._default_targets(model, stored)
        settings |= self._new_parts(trainer, model, stored)
        for key, value in self.options.items():
            is_added = key in ("modules_to_save", "exclude_modules") and isinstance(value, list)
            settings[key] = [*value, *settings.get(key, ())] if is_added else value
        names = sorted({name.rpartition(".")[2] for name in targets.linear_layers(model)})
        try:
            adapted = peft.get_peft_model(model, peft.LoraConfig(**settings))
        except (TypeError, ValueError) as error:
            hint = f" The model's linear layers, for target_modules, are {names}."
            raise ConfigError(f"LoRA: {error}{hint if names else ''}") from error
        if stored is None:
            targets.refuse_torch_attention(adapted)
        targets.keep_off_fused_paths(adapted)
        return adapted

    def _basic_settings(self, model: nn.Module) -> dict[str, Any]:
        name, classes = type(model).__name__, {type(module).__name__ for module in model.modules()}
        return {
            "r": self.rank,
            "lora_alpha": self.alpha,
            "lora_dropout": self.dropout,
            "target_modules": self.target_modules,
            "fan_in_fan_out": "Conv1D" in classes,  # GPT-2's transposed linear layers
            "task_type": next((task for end, task in _TASKS.items() if name.endswith(end)), None),
        }

    def _default_targets(self, model: nn.Module, stored: Shapes | None) -> dict[str, Any]:
        """What "all-linear" should take besides peft's choice, and what it should leave."""
        if self.target_modules != _ALL_LINEAR:
            return {}
        experts, unfit = targets.expert_weights(model), targets.unfit_layers(model)
        if stored is not None:
            adapted = {name.removeprefix("base_model.model.").split(".lora_")[0] for name in stored}
            experts = [name for name in experts if name.rpartition(".")[0] in adapted]
            unfit = [name for name in unfit if name not in adapted]
        settings = {"target_parameters": experts, "exclude_modules": unfit}
        return {key: names for key, names in settings.items() if names}

    def _new_parts(self, trainer: Trainer, model: Any, stored: Shapes | None) -> dict[str, Any]:
        """The heads and the tokens' rows that are trained in full."""
        heads = targets.task_heads(model)
        tokens = list(getattr(trainer, "new_token_ids", ()))
        if hasattr(trainer, "new_token_ids"):
            tokens += [t for t in untrained_tokens(model, trainer) if t not in tokens]
        settings: dict[str, Any] = {}
        if stored is not None:
            rows = max((s[0] for name, s in stored.items() if "tokens_delta" in name), default=0)
            copied = [name for name in stored if ".modules_to_save." in name]
            kept = [head for head in heads if any(f".{head}." in name for name in copied)]
            given = self.options.keys() & {"modules_to_save", "trainable_token_indices"}
            if (kept != heads or rows < len(tokens)) and not given:
                trainer.report(
                    "The checkpoint was trained with the model's new head or some tokens frozen, "
                    "so they stay frozen. To train them, start again in another output_dir.",
                    "WARNING",
                )
            if heads and not copied:
                settings["task_type"] = None  # for a classifier, peft would add the head itself
            heads, tokens = kept, tokens[:rows]
        if heads:
            settings["modules_to_save"] = heads
        if tokens and (layers := self._token_layers(model)):
            settings["trainable_token_indices"] = dict.fromkeys(layers, tokens)
        return settings

    def _token_layers(self, model: Any) -> list[str]:
        """The embedding and an untied head, unless all their rows are trained anyway."""
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        is_one = head is None or head.weight is embedding.weight
        layers = [embedding] if is_one else [embedding, head]
        names = [name for name, module in model.named_modules() if module in layers]
        listed = self.target_modules if isinstance(self.target_modules, list) else []
        trained_anyway = (*listed, *(self.options.get("modules_to_save") or ()))
        return [name for name in names if not name.endswith(trained_anyway)]


def _go_on_with(trainer: Trainer, model: Any, folder: str) -> None:
    """Train the adapters that the model was loaded with, and a head that their run did not have."""
    config, base = model.active_peft_config, model.get_base_model()
    for head in set(targets.task_heads(base)).difference(config.modules_to_save or ()):
        base.get_submodule(head).requires_grad_()
    trainer.report(
        f"Training goes on with the adapters of {folder}, of rank {config.r} and alpha "
        f"{config.lora_alpha:g}."
    )
