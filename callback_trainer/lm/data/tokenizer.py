"""The tokenizer, and what else must be known of the model before its weights load."""

import contextlib
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ...config.errors import ConfigError
from ..adapters import base_of
from ..config import LMConfig
from ..model import explained, hub_options, transformers
from .files.lines import read_lines


def load_tokenizer(config: LMConfig) -> Any:
    with explained(config):
        return transformers().AutoTokenizer.from_pretrained(config.model, **hub_options(config))


def extend_tokenizer(tokenizer: Any, config: LMConfig) -> None:
    """Apply `chat_template` and `added_tokens`."""
    if config.chat_template is not None:
        tokenizer.chat_template = _read_template(config.chat_template)
    known = tokenizer.get_added_vocab()
    new = [text for text in config.added_tokens if text not in known]
    tokenizer.add_tokens([transformers().AddedToken(text, normalized=False) for text in new])


def _read_template(source: str) -> Any:
    if "{{" in source or "{%" in source:
        return source
    try:
        if Path(source).is_file():
            return "".join(read_lines(Path(source)))
        template = transformers().AutoTokenizer.from_pretrained(source).chat_template
    except (OSError, ValueError):
        template = None
    if not template:
        raise ConfigError(
            f"chat_template: {source!r} is not a file, nor Jinja text, nor a model that has a "
            "chat template."
        )
    return template


def _model_settings(config: LMConfig) -> Any:
    with explained(config):
        name, options = base_of(config.model, hub_options(config))
        settings = transformers().AutoConfig.from_pretrained(name, **options)
    return settings.get_text_config()


def model_length(config: LMConfig) -> int:
    """The most tokens that the model takes."""
    key = "max_position_embeddings"
    limit = config.model_options.get(key) or getattr(_model_settings(config), key, None)
    return int(limit) if limit and limit > 0 else sys.maxsize


def longest_sequence(config: LMConfig) -> int:
    limit = model_length(config)
    if (config.max_length or 0) > limit:
        raise ConfigError(f"{config.model} takes {limit} tokens at most. Lower max_length.")
    return config.max_length or limit


def saved_stop_tokens(config: LMConfig) -> list[int]:
    """The tokens at which the model stops generating, if its files say."""
    with contextlib.suppress(OSError, ValueError):
        generation = transformers().GenerationConfig
        return stop_tokens(generation.from_pretrained(config.model, **hub_options(config)))
    return []


def stop_tokens(generation_config: Any) -> list[int]:
    ends = getattr(generation_config, "eos_token_id", None)
    return [ends] if isinstance(ends, int) else list(ends or ())


def stop_also_at(model: Any, tokens: Collection[int]) -> None:
    """Have the model, and so its export, stop at the tokens with which it learns to stop."""
    generation = getattr(model, "generation_config", None)
    known = stop_tokens(generation)
    if generation is not None and (new := sorted(set(tokens).difference(known))):
        generation.eos_token_id = [*known, *new]
