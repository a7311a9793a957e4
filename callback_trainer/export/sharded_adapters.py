"""What to export of a sharded peft model, without gathering the model under its adapters."""

import collections
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..distributed.dtensor import local, region, whole_in_slices
from .sharded import hollow


def saved_by_peft(model: Any, state: Mapping[str, Tensor]) -> set[str]:
    """The names of the weights that go into a folder of adapters."""
    from peft import get_peft_model_state_dict

    stand_ins = {name: hollow(value) for name, value in state.items()}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they come again when it saves
        chosen = [get_peft_model_state_dict(model, {**stand_ins}, a) for a in model.peft_config]
    saved = {id(value) for of_adapter in chosen for value in of_adapter.values()}
    return {name for name, value in stand_ins.items() if id(value) in saved}


@torch.no_grad()
def merged_shards(model: Any) -> dict[str, Tensor] | None:
    """The base model's weights with plain LoRA added in, or `None` if only peft can merge them."""
    base = model.get_base_model()
    state = base.state_dict(keep_vars=True)
    uses = collections.Counter(map(id, state.values()))
    layers = {name: m for name, m in base.named_modules() if hasattr(m, "base_layer")}
    wraps_others = any(hasattr(module, "original_module") for module in base.modules())
    if wraps_others or not hasattr(base, "base_model_prefix"):
        return None
    if not all(_is_plain(m) and uses[id(m.weight)] == 1 for m in layers.values()):
        return None
    for name, layer in layers.items():
        weight = state[f"{name}.base_layer.weight"] = layer.weight.clone()
        rows, columns = region(weight)
        for adapter in (each for each in layer.active_adapters if each in layer.lora_A):
            down, up = (_whole(half[adapter].weight) for half in (layer.lora_A, layer.lora_B))
            left, right = (down.T, up.T) if layer.fan_in_fan_out else (up, down)
            local(weight).add_(left[rows] @ right[:, columns] * layer.scaling[adapter])
    return {k.replace(".base_layer.", "."): v for k, v in state.items() if ".lora_" not in k}


def _is_plain(layer: Any) -> bool:
    halves = [*getattr(layer, "lora_A", {}).values(), *getattr(layer, "lora_B", {}).values()]
    is_linear = all(isinstance(half, nn.Linear) and half.bias is None for half in halves)
    return (
        bool(halves) and is_linear and type(layer).__name__ == "Linear" and not layer.lora_variant
    )


def _whole(value: Tensor) -> Tensor:
    return torch.cat(list(whole_in_slices(value))).float()
