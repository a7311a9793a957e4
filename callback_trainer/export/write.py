"""Writing an export."""

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from ..checkpoint.format import write_folder
from ..checkpoint.manifest import Manifest
from ..checkpoint.model_state import model_state
from ..checkpoint.sparse import is_sparse, sparse_parts
from ..checkpoint.tensor_files import as_os_error, write_safetensors
from ..distributed.comm import Ranks
from ..distributed.dtensor import is_sharded
from .sharded import can_stream, hollow, stream_export, whole_on_main
from .sharded_adapters import merged_shards, saved_by_peft


def write_export(
    destination: Path, label: Manifest, model: Any, tokenizer: Any, ranks: Ranks
) -> None:
    """Hugging Face's format where the model has it, else `model.safetensors`."""

    def fill(folder: Path) -> list[Path]:
        _write_model(model, folder, ranks)
        if not ranks.is_main:
            return []
        if hasattr(tokenizer, "save_pretrained"):
            tokenizer.save_pretrained(folder)
        return sorted(path for path in folder.rglob("*") if path.is_file())

    write_folder(destination, label, fill, ranks)


def _write_model(model: Any, folder: Path, ranks: Ranks) -> None:
    state = _dense_tensors(model_state(model))
    wanted = set(state)
    if any(map(is_sharded, state.values())):
        if can_stream(model):
            return stream_export(model, state, folder, ranks)
        if getattr(model, "exports_merged", False):
            if merged := merged_shards(model):
                return stream_export(model.get_base_model(), merged, folder, ranks)
        elif hasattr(type(model), "get_base_model"):
            wanted = saved_by_peft(model, state)
    unique = {id(value): value for name, value in state.items() if name in wanted}  # ties stay
    whole = {key: whole_on_main(value, ranks) for key, value in unique.items()}
    weights = {n: whole[id(v)] if n in wanted else hollow(v) for n, v in state.items()}
    if ranks.is_main and hasattr(model, "save_pretrained"):
        _save_pretrained(model, weights, folder)
    elif ranks.is_main:
        write_safetensors(weights, folder / "model.safetensors")


def _dense_tensors(state: dict[str, Any]) -> dict[str, torch.Tensor]:
    tensors: dict[str, torch.Tensor] = {}
    for name, value in state.items():
        if is_sparse(value):  # safetensors has no sparse tensors
            coordinates = value.detach().cpu().to_sparse_coo().coalesce()
            parts = sparse_parts(coordinates) | {"size": torch.tensor(value.shape)}
            tensors |= {f"{name}.{part}": tensor for part, tensor in parts.items()}
        elif isinstance(value, torch.Tensor):
            tensors[name] = value
    return tensors


def _save_pretrained(model: Any, weights: dict[str, torch.Tensor], folder: Path) -> None:
    try:
        model.save_pretrained(folder, state_dict=weights)
    except SafetensorError as error:
        raise as_os_error(error, folder) from None
