"""A model's weights under the plain model's keys: for checkpoints, and as an export."""

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn

from ..distributed.ranks import Ranks
from .errors import CheckpointError
from .manifest import Manifest
from .store import Checkpoint, write_folder
from .tensor_files import as_os_error, write_safetensors
from .tree import is_sharded, tensor_key

_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")


def plain_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def model_state(model: nn.Module) -> dict[str, Any]:
    # With keep_vars, tied weights are the same object, and so are stored once.
    return {plain_name(key): value for key, value in model.state_dict(keep_vars=True).items()}


def check_model_fits(model: nn.Module, checkpoint: Checkpoint) -> None:
    ours, saved = model_state(model), checkpoint.shared["model"]
    problems = [f"it lacks {name}" for name in ours if name not in saved]
    problems += [f"the model lacks {name}" for name in saved if name not in ours]
    for name in (name for name in ours if name in saved):
        key = tensor_key(saved[name])
        if key and checkpoint.shape(key) != (shape := tuple(ours[name].shape)):
            problems.append(f"{name} has shape {checkpoint.shape(key)} there and {shape} here")
    if problems:
        more = f"; and {len(problems) - 3} more" if len(problems) > 3 else ""
        raise CheckpointError(
            f"{checkpoint.folder} is a checkpoint of another model: {'; '.join(problems[:3])}"
            f"{more}. Build the model as it was then, or choose another output_dir."
        )


def load_model(model: nn.Module, checkpoint: Checkpoint, device: torch.device) -> None:
    state, saved = model.state_dict(), checkpoint.shared["model"]
    keys = {name: tensor_key(saved[plain_name(name)]) for name in state}
    into = {key: state[name] for name, key in keys.items() if key}
    loaded = checkpoint.load(saved, device, into=into)
    state.update({name: loaded[plain_name(name)] for name in state})
    model.load_state_dict(state)  # for modules with hooks or extra state


def write_export(
    destination: Path, label: Manifest, model: Any, tokenizer: Any, ranks: Ranks
) -> None:
    """Hugging Face's format where the model has it, else `model.safetensors`."""
    weights, gathered = {}, {}
    for name, value in model_state(model).items():
        if isinstance(value, torch.Tensor):
            if id(value) not in gathered:  # tied weights stay tied
                whole = value.full_tensor() if is_sharded(value) else value  # type: ignore[attr-defined]
                gathered[id(value)] = whole.detach().cpu() if ranks.is_main else torch.empty(0)
            weights[name] = gathered[id(value)]

    def fill(folder: Path) -> list[Path]:
        if not ranks.is_main:
            return []
        if hasattr(model, "save_pretrained"):
            _save_pretrained(model, weights, folder)
        else:
            write_safetensors(weights, folder / "model.safetensors")
        if hasattr(tokenizer, "save_pretrained"):
            tokenizer.save_pretrained(folder)
        return sorted(path for path in folder.rglob("*") if path.is_file())

    write_folder(destination, label, fill, ranks)


def _save_pretrained(model: Any, weights: dict[str, torch.Tensor], folder: Path) -> None:
    try:
        model.save_pretrained(folder, state_dict=weights)
    except SafetensorError as error:
        raise as_os_error(error, folder) from None
