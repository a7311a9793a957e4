"""Loading the model that a recipe names."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from ...config.errors import ConfigError
from ...config.imports import import_extra
from ...randomness import seeded
from .config import CausalLMConfig

_HUB_OPTIONS = ("revision", "subfolder", "cache_dir", "trust_remote_code", "local_files_only")


def transformers() -> Any:
    return import_extra("transformers", "hf")


def hub_options(config: CausalLMConfig) -> dict[str, Any]:
    """Those of `model_options` that say which files to read, for the tokenizer too."""
    return {key: value for key, value in config.model_options.items() if key in _HUB_OPTIONS}


@contextlib.contextmanager
def explained(config: CausalLMConfig) -> Iterator[None]:
    """Turns a failure to load into a message about the recipe."""
    try:
        yield
    except ConfigError:
        raise
    except (OSError, ValueError, TypeError, ImportError) as error:
        cause = str(error).strip().partition("\n")[0]
        options = " Check model_options too." if config.model_options else ""
        raise ConfigError(
            f"Cannot load the model {config.model!r}: {cause} `model` is a name on the "
            f"Hugging Face Hub, or a folder that save_pretrained wrote.{options}"
        ) from error


def load_model(config: CausalLMConfig) -> Any:
    dtype = "auto" if config.dtype == "auto" else getattr(torch, config.dtype)
    with explained(config):
        auto = transformers().AutoModelForCausalLM
        return auto.from_pretrained(config.model, dtype=dtype, **config.model_options)


def prepare_model(model: Any, config: CausalLMConfig, vocabulary_size: int) -> None:
    """For a loaded model and for one that was passed in."""
    if vocabulary_size > model.get_input_embeddings().num_embeddings:
        # Frozen rows are not in a LoRA checkpoint, so each start must draw the same ones.
        with seeded(0):
            model.resize_token_embeddings(vocabulary_size)
    if config.activation_checkpointing:
        enable = getattr(model, "activation_checkpointing_enable", None)
        (enable or model.gradient_checkpointing_enable)({"use_reentrant": False})
