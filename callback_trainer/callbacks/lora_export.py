"""What `save_pretrained` writes for a model that `LoRA` adapted."""

import copy
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from accelerate import init_empty_weights
from safetensors.torch import save_model
from torch import Tensor

from ..config.imports import import_extra


def save_adapters(model: Any, save_directory: Any, *args: Any, **kwargs: Any) -> None:
    """peft's own folder, and the tokens at which to stop."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Setting `save_embedding_layers`")
        type(model).save_pretrained(model, save_directory, *args, **kwargs)
    generation = getattr(model.get_base_model(), "generation_config", None)
    if generation is not None:
        generation.to_json_file(Path(save_directory, "generation_config.json"))


def save_merged(
    model: Any, save_directory: Any, state_dict: Mapping[str, Tensor] | None = None, **kwargs: Any
) -> None:
    """Merges in a twin on the CPU: undoing a merge would not give the same weights back."""
    weights = model.state_dict() if state_dict is None else state_dict
    # peft merges in place, so the layers that have adapters are copied.
    weights = {name: w.to("cpu", copy=".base_layer." in name) for name, w in weights.items()}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about the twin, and shown when the real one was made
        twin = _empty_twin(model)
        twin.load_state_dict(weights, assign=True)
        merged = twin.merge_and_unload()
    if hasattr(merged, "save_pretrained"):
        _retie(merged, getattr(model.config, "tie_word_embeddings", False))
        merged.save_pretrained(save_directory, **kwargs)
    else:
        Path(save_directory).mkdir(parents=True, exist_ok=True)
        save_model(merged, str(Path(save_directory, "model.safetensors")))


def _empty_twin(model: Any) -> Any:
    base = model.get_base_model()
    if not hasattr(base, "save_pretrained"):
        return copy.deepcopy(model).cpu()
    # FSDP gives a model a class of its own, which derives from the real one.
    cls = next(cls for cls in type(base).__mro__ if not cls.__module__.startswith("torch."))
    settings = copy.deepcopy(model.active_peft_config)
    settings.init_lora_weights = True  # the other ways read the weights
    with init_empty_weights():
        empty = cls(copy.deepcopy(base.config))
    empty.tie_weights()
    if hasattr(base, "generation_config"):
        empty.generation_config = base.generation_config
    return import_extra("peft", "hf").get_peft_model(empty, settings, low_cpu_mem_usage=True)


def _retie(model: Any, was_tied: bool) -> None:
    """The head and the embedding stay one weight, unless an adapter made them differ."""
    head = model.get_output_embeddings()
    if was_tied and head is not None:
        embedding = model.get_input_embeddings()
        model.config.tie_word_embeddings = head.weight.equal(embedding.weight)
        if model.config.tie_word_embeddings:
            head.weight = embedding.weight
