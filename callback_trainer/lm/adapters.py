"""An export of adapters as the `model` of the next run."""

import json
import math
import warnings
from typing import Any

from ..config.errors import ConfigError
from ..config.imports import import_extra
from ..core.markers import priority
from ..export.adapters import ADAPTER_CONFIG, BASE_SETTINGS
from ..export.merge import merge_adapters
from ..export.source import find_file, locating
from ..randomness import preserved_randomness

_AUTO_CLASSES = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
}


def base_of(name: str, options: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The name and the options with which to load the weights under the adapters of `name`.

    If `name` holds a whole model, they are the ones given.
    """
    file = find_file(name, ADAPTER_CONFIG, options)
    if file is None:
        return name, options
    config = json.loads(file.read_bytes())
    if not (base := config.get("base_model_name_or_path")):
        raise ConfigError(f"{name} holds adapters, but its {ADAPTER_CONFIG} names no base model.")
    settings = find_file(name, BASE_SETTINGS, options)
    stored = json.loads(settings.read_bytes()) if settings else {}
    stored |= {"revision": config["revision"]} if config.get("revision") else {}
    return base, stored | {k: v for k, v in options.items() if k not in ("revision", "subfolder")}


def with_adapters_of(name: str, model: Any, options: dict[str, Any]) -> Any:
    """The base model with the adapters of `name`, ready to train. Without any, the model itself."""
    if find_file(name, ADAPTER_CONFIG, options) is None:
        return model
    peft = import_extra("peft", "hf")
    if model.can_generate() and find_file(name, "generation_config.json", options):
        generation = type(model.generation_config)
        model.generation_config = generation.from_pretrained(name, **locating(options))
    config = peft.PeftConfig.from_pretrained(name, **locating(options))
    if not model.can_generate() and config.task_type == "CAUSAL_LM":
        config.task_type = None  # the same backbone, under another head
    try:
        with preserved_randomness(), warnings.catch_warnings():
            _make_room_for_tokens(name, model, options)
            warnings.filterwarnings("error", "Found missing adapter keys")
            adapted = peft.PeftModel.from_pretrained(
                model, name, config=config, is_trainable=True, **locating(options)
            )
    except (RuntimeError, ValueError, KeyError, UserWarning) as error:
        raise ConfigError(
            f"The adapters of {name} do not fit this model: {str(error)[:300]} Make a whole model "
            "of them with `callback-trainer merge`, and name that."
        ) from error
    adapted.adapters_from = name
    return adapted


def _make_room_for_tokens(name: str, model: Any, options: dict[str, Any]) -> None:
    """For those that the adapters' run added. Their rows are among the adapters."""
    if find_file(name, "tokenizer_config.json", options):
        tokenizer = import_extra("transformers", "hf").AutoTokenizer.from_pretrained(
            name, trust_remote_code=options.get("trust_remote_code", False), **locating(options)
        )
        if len(tokenizer) > len(model.get_input_embeddings().weight):
            model.resize_token_embeddings(len(tokenizer), mean_resizing=False)


def load_adapter_export(name: str, options: dict[str, Any]) -> Any:
    """The model that a folder of adapters stands for, with no recipe to say more."""
    transformers, peft = import_extra("transformers", "hf"), import_extra("peft", "hf")
    config = peft.PeftConfig.from_pretrained(name)
    base_class = (config.auto_mapping or {}).get("base_model_class", "")
    cls = getattr(transformers, _AUTO_CLASSES.get(config.task_type, base_class), None)
    if cls is None:
        raise ConfigError(
            f"{name} holds adapters for a model that transformers cannot build. Load them onto "
            "that model with peft's PeftModel.from_pretrained, and call merge_adapters()."
        )
    base, base_options = base_of(name, options)
    try:
        model = cls.from_pretrained(base, **base_options)
    except OSError as error:
        raise ConfigError(
            f"Cannot load {base}, the base of the adapters in {name}. If it has moved, change "
            f"base_model_name_or_path in their {ADAPTER_CONFIG}."
        ) from error
    return with_adapters_of(name, model, options)


class MergeLoadedAdapters:
    """A callback that makes a plain model of loaded adapters, unless `LoRA` goes on with them."""

    @priority(math.inf)
    def post_create_model_callback(self, trainer: Any, model: Any) -> Any:
        is_unclaimed = "adapters_from" in getattr(model, "__dict__", ())
        return merge_adapters(model) if is_unclaimed else None
