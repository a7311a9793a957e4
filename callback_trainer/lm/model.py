"""Loading the model that a recipe names."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch

from ..config.errors import ConfigError
from ..config.imports import import_extra
from ..randomness import preserved_randomness
from .adapters import base_of
from .config import LMConfig
from .sharded_load import MustLoadWhole, open_pretrained

_HUB_OPTIONS = (
    "revision",
    "subfolder",
    "cache_dir",
    "trust_remote_code",
    "local_files_only",
    "token",
)


def transformers() -> Any:
    return import_extra("transformers", "hf")


def hub_options(config: LMConfig) -> dict[str, Any]:
    """Those of `model_options` that say which files to read, for the tokenizer too."""
    return {key: value for key, value in config.model_options.items() if key in _HUB_OPTIONS}


@contextlib.contextmanager
def explained(config: LMConfig) -> Iterator[None]:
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


def load_model(
    config: LMConfig,
    model_class: str,
    head_options: Mapping[str, Any],
    for_shards: bool,
    warn: Callable[[str], None],
) -> Any:
    """Of a folder of adapters, this loads only the base model.

    With `for_shards`, the weights stay in their files until each process reads its part.
    """
    dtype = "auto" if config.dtype == "auto" else getattr(torch, config.dtype)
    options, model = {**head_options, **config.model_options, "dtype": dtype}, None
    with explained(config):
        auto = getattr(transformers(), model_class)
        name, options = base_of(config.model, options)
        if for_shards:
            try:
                model = open_pretrained(auto, name, **options)
            except MustLoadWhole as reason:
                warn(f"Every process loads the whole of {config.model} first, since {reason}.")
        if model is None:
            model = auto.from_pretrained(name, **options)
    model.load_options = options  # by which an export finds the model's other files
    return model


def prepare_model(model: Any, config: LMConfig, vocabulary_size: int) -> None:
    """For a loaded model and for one that was passed in."""
    if vocabulary_size > model.get_input_embeddings().num_embeddings:
        _grow_vocabulary(model, vocabulary_size)
    if config.activation_checkpointing:
        enable = getattr(model, "activation_checkpointing_enable", None)
        (enable or model.gradient_checkpointing_enable)({"use_reentrant": False})


def predicts_tokens(model: Any) -> bool:
    """As opposed to a model whose head judges a whole sequence."""
    can_generate = getattr(model, "can_generate", lambda: False)()
    return can_generate or getattr(model, "get_output_embeddings", lambda: None)() is not None


def padding_token(tokenizer: Any) -> int:
    return int(tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id)


def share_padding(model: Any, tokenizer: Any, stops: Collection[int]) -> None:
    """Give the model and its tokenizer one padding token, with which no answer stops.

    A head that judges a sequence reads its last token that is not padding, in the export too.
    """
    special = [token for token, kind in tokenizer.added_tokens_decoder.items() if kind.special]
    unusable = {None, tokenizer.eos_token_id, *stops}
    if usable := [token for token in (tokenizer.pad_token_id, *special) if token not in unusable]:
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(usable[0])
    else:
        tokenizer.add_special_tokens({"pad_token": "<|padding|>"})
    model.config.get_text_config().pad_token_id = tokenizer.pad_token_id


@torch.no_grad()
def _grow_vocabulary(model: Any, size: int) -> None:
    """New rows are the mean of the old. A LoRA checkpoint needs the same bits at each start."""
    known = model.get_input_embeddings().num_embeddings
    with preserved_randomness():
        model.resize_token_embeddings(size, mean_resizing=False)
    for layer in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
        for weight in layer.parameters():
            sums = [rows.sum(0, dtype=torch.float64) for rows in weight[:known].split(1024)]
            weight[known:] = torch.stack(sums).sum(0) / known
