"""Putting the weights of an export back into a model."""

import json
import math
import re
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from ..checkpoint.errors import CheckpointError
from ..checkpoint.frozen_base import start_rewrites_base
from ..checkpoint.model_state import model_state
from ..checkpoint.names import plain_modules, plain_name
from ..checkpoint.sparse import is_sparse
from ..config.imports import import_extra
from ..core.errors import first_few
from ..distributed.dtensor import is_sharded
from .adapters import ADAPTER_CONFIG


def load_exported_weights(model: Any, path: Path) -> None:
    """`path` is a folder of safetensors files, or one such file."""
    saved = _read(path)
    if (path / ADAPTER_CONFIG).exists():
        _load_adapters(model, saved, path)
        return
    if hasattr(type(model), "get_base_model") and not saved.keys() & model_state(model).keys():
        raise CheckpointError(
            f"{path} holds a whole model, and this one has adapters. Build the model from that "
            "folder: in a recipe, name it as `model`."
        )
    ours = model.state_dict(keep_vars=True)
    if _problems(ours, saved) and (path / "config.json").exists() and hasattr(model, "config"):
        # transformers renames some models' tensors on their way to the disk, and back.
        renamed = _as_transformers_reads(model, path)
        saved = saved if renamed is None else renamed
    _refuse(_problems(ours, saved), path)
    given = {
        key: _like(ours[key], saved[name]) for key in ours if (name := plain_name(key)) in saved
    }
    model.load_state_dict(given, strict=False)


def _read(path: Path) -> dict[str, Tensor]:
    files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    if not files:
        raise CheckpointError(f"{path} has no weights. Name a checkpoint's or an export's folder.")
    saved: dict[str, Tensor] = {}
    for file in files:
        try:
            saved |= load_file(file)
        except (SafetensorError, OSError) as error:
            raise CheckpointError(f"Cannot read {file} as safetensors: {error}") from error
    for name in [key.removesuffix(".size") for key in saved if key.endswith(".size")]:
        if f"{name}.indices" in saved:  # a sparse tensor, which was written by its parts
            indices, values, size = (
                saved.pop(f"{name}.{p}") for p in ("indices", "values", "size")
            )
            saved[name] = torch.sparse_coo_tensor(
                indices, values, size.tolist(), check_invariants=True
            )
    return saved


def _problems(ours: dict[str, Any], saved: dict[str, Tensor]) -> list[str]:
    ours = {plain_name(key): value for key, value in ours.items() if isinstance(value, Tensor)}
    covered = {id(ours[name]) for name in saved if name in ours}  # tied weights may come once
    problems = [f"it lacks {name}" for name, value in ours.items() if id(value) not in covered]
    for name, value in saved.items():
        if name not in ours:
            problems.append(f"the model lacks {name}")
        elif (there := tuple(value.shape)) != (here := tuple(ours[name].shape)):
            problems.append(f"{name} has shape {there} there and {here} here")
    return problems


def _refuse(problems: list[str], path: Path) -> None:
    if problems:
        raise CheckpointError(
            f"{path} holds the weights of another model: {first_few(problems, '; ')}. Build "
            "the model as it was then."
        )


def _like(ours: Any, value: Tensor) -> Tensor:
    if is_sparse(ours):
        return value.to_sparse(layout=ours.layout)
    if not is_sharded(ours):
        return value
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value, ours.device_mesh, ours.placements, src_data_rank=None)


def _as_transformers_reads(model: Any, path: Path) -> dict[str, Tensor] | None:
    cls = next((c for c in type(model).__mro__ if c.__module__.startswith("transformers.")), None)
    if cls is None or not hasattr(cls, "from_pretrained"):
        return None
    loaded, report = cls.from_pretrained(path, output_loading_info=True)
    return None if report["missing_keys"] else loaded.state_dict()


def _load_adapters(model: Any, saved: dict[str, Tensor], path: Path) -> None:
    if not hasattr(model, "peft_config"):
        raise CheckpointError(f"{path} holds adapters, and this model has none. Add LoRA first.")
    peft = import_extra("peft", "hf")
    ours = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    # Beside the adapters, it may hold tensors of the base. It must, if the base was rewritten.
    state, needs_base = model_state(model), start_rewrites_base(model)
    ours |= {n: t for n, t in state.items() if n in saved or (needs_base and ".base_layer." in n)}
    unplaced = {name for name in saved.keys() - ours.keys() if ".token_adapter." in name}
    _refuse(_problems(ours, {name: saved[name] for name in saved.keys() - unplaced}), path)
    saved = _rescaled(model, saved, json.loads((path / ADAPTER_CONFIG).read_bytes()))
    given = {name: _like(ours.get(name), value) for name, value in saved.items()}
    peft.set_peft_model_state_dict(model, given)


def _rescaled(model: Any, saved: dict[str, Tensor], config: dict[str, Any]) -> dict[str, Tensor]:
    """LoRA's second matrices, times what makes up for another `alpha` in this model."""
    layers, scaled = plain_modules(model), {}
    for name, value in saved.items():
        found = re.fullmatch(r"(.*)\.lora_(B\.weight|B\.bias|embedding_B)", name)
        if found and config["peft_type"] == "LORA":
            layer: Any = layers.get(found[1]) or layers[found[1].removeprefix("base_model.model.")]
            adapter = layer.active_adapters[0]
            target = found[1].removeprefix("base_model.model.").replace(".base_layer", "")
            if parameter := vars(layer).get("parameter_name"):
                target += f".{parameter}"
            scale = _stored_scale(config, target, layer.r[adapter])
            scaled[name] = value * (scale / layer.scaling[adapter])
    return saved | scaled


def _stored_scale(config: dict[str, Any], target: str, rank: int) -> float:
    patterns = (config.get("alpha_pattern") or {}).items()
    matching = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", target))
    alpha = next(matching, config["lora_alpha"])
    return float(alpha / (math.sqrt(rank) if config.get("use_rslora") else rank))
