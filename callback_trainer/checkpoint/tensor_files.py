"""Writing one safetensors file."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from .errors import CheckpointError, writing


def separate_on_host(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Contiguous CPU tensors that share no memory, as safetensors needs. Copies only if it must."""
    separate, seen = {}, set()
    for key, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        separate[key] = tensor.clone() if storage in seen else tensor
        seen.add(storage)
    return separate


def as_os_error(error: SafetensorError, path: Path) -> Exception:
    """safetensors reports a full disk as text."""
    match = re.search(r"os error (\d+)", str(error))
    return OSError(int(match[1]), os.strerror(int(match[1])), str(path)) if match else error


def write_safetensors(tensors: Mapping[str, torch.Tensor], file: Path) -> None:
    with writing(file):
        try:
            save_file(separate_on_host(tensors), file, metadata={"format": "pt"})
        except SafetensorError as error:
            raise as_os_error(error, file) from None
        except KeyError as error:
            raise CheckpointError(
                f"Cannot write {file.name}: safetensors lacks the dtype {error}. Convert the model "
                "in an around-export callback, or use a checkpoint."
            ) from error
