"""What `TrainingArguments` ask of the model itself."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from transformers.integrations.neftune import activate_neftune, deactivate_neftune

from ..config.errors import ConfigError

_OPTIONS_OF_LAYERS = ("every_n_layers", "offload")


def built_by(model_init: Callable[..., nn.Module]) -> nn.Module:
    """Its one parameter, if it has one, is for the trial of a hyperparameter search."""
    return model_init(None) if inspect.signature(model_init).parameters else model_init()


def configure(model: Any, args: Any) -> None:
    config = getattr(model, "config", None)
    if config is not None:
        config.use_cache = args.use_cache
    is_multi_label = getattr(config, "problem_type", None) == "multi_label_classification"
    if args.label_smoothing_factor and is_multi_label:
        raise ConfigError("label_smoothing_factor needs one class for each example. Remove it.")
    if args.gradient_checkpointing:
        options = dict(args.gradient_checkpointing_kwargs or {})
        of_layers = {key: options.pop(key) for key in _OPTIONS_OF_LAYERS if key in options}
        enable = getattr(model, "activation_checkpointing_enable", None)
        (enable or model.gradient_checkpointing_enable)(options or None, **of_layers)


@contextlib.contextmanager
def noisy_embeddings(model: nn.Module, alpha: float | None) -> Iterator[None]:
    """NEFTune, for the time of training."""
    hook = None if alpha is None else activate_neftune(model, alpha)
    try:
        yield
    finally:
        if hook is not None:
            deactivate_neftune(model, hook)
