"""Writing and reading whole checkpoints."""

import contextlib
import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open

from ..distributed.comm import Ranks
from ..distributed.dtensor import is_sharded
from .errors import reading, writing
from .folders import begin_folder, discarded_on_error, publish_folder
from .manifest import Manifest, seal
from .serialization import Encoder, decode, dtype_named, tensor_keys

SHARED = "state.json"


@dataclass(frozen=True)
class Contents:
    """One rank's part of a checkpoint: JSON files by name, and tensors by key."""

    texts: dict[str, str]
    tensors: dict[str, torch.Tensor]

    @classmethod
    def of(cls, shared: Mapping[str, Any], own: Mapping[str, Any], rank: int) -> "Contents":
        """`shared` is the same on every rank, or sharded over them; `own` is this rank's alone."""
        common, private = Encoder(), Encoder(prefix=f"rank-{rank}/")
        trees = {
            SHARED: {key: common.encode(value, key) for key, value in shared.items()},
            f"rank-{rank}.json": {key: private.encode(value, key) for key, value in own.items()},
        }
        texts = {
            name: json.dumps(tree) for name, tree in trees.items() if rank == 0 or name != SHARED
        }
        mine = {key: t for key, t in common.tensors.items() if rank == 0 or is_sharded(t)}
        return cls(texts, mine | private.tensors)


class Staging:
    """Host memory for a copy of the state. It is reused, as fresh pages cost more than the copy."""

    def __init__(self) -> None:
        self._buffers: dict[str, torch.Tensor] = {}

    def copy(self, contents: Contents) -> Contents:
        old, self._buffers = self._buffers, {}
        copies = {}
        for key, tensor in contents.tensors.items():
            buffer, tensor = old.pop(key, None), tensor.detach()
            if is_sharded(tensor) or not tensor.numel():
                copies[key] = tensor.to("cpu", copy=True)
                continue
            if buffer is None or (buffer.shape, buffer.dtype) != (tensor.shape, tensor.dtype):
                # NumPy asks for huge pages, which makes the first copy several times faster.
                raw = torch.from_numpy(np.empty(tensor.nbytes, np.uint8))
                buffer = raw.view(tensor.dtype).view(tensor.shape)
            copies[key] = self._buffers[key] = buffer.copy_(tensor)
        return replace(contents, tensors=copies)


def write_folder(
    destination: Path, label: Manifest, fill: Callable[[Path], list[Path]], ranks: Ranks
) -> None:
    """Make a folder appear whole, or not at all. Each rank's `fill` returns the files it wrote."""
    partial = ranks.on_main("begin a folder", lambda: begin_folder(destination))

    def fill_and_seal() -> dict[str, dict[str, int]]:
        with writing(destination):
            return seal(fill(partial), partial)

    with discarded_on_error(partial):
        sealed = ranks.on_each("fill a folder", fill_and_seal)
        manifest = replace(
            label, files={name: about for part in sealed for name, about in part.items()}
        )
        ranks.on_main("publish a folder", lambda: publish_folder(partial, destination, manifest))


def write_checkpoint(destination: Path, label: Manifest, contents: Contents, ranks: Ranks) -> None:
    from .dcp import save_tensors

    def fill(folder: Path) -> list[Path]:
        files = save_tensors(contents.tensors, folder, ranks)
        for name, text in contents.texts.items():
            files.append(folder / name)
            with writing(files[-1]):
                files[-1].write_text(text, encoding="utf-8")
        return files

    write_folder(destination, label, fill, ranks)


def read_shared(folder: Path) -> dict[str, Any]:
    """The still encoded state.json of a folder that is not verified; empty if it is damaged."""
    damage = FileNotFoundError, ValueError, TypeError, RecursionError
    with reading(folder / SHARED), contextlib.suppress(*damage):
        return dict(json.loads((folder / SHARED).read_bytes()))
    return {}


class Checkpoint:
    """A checkpoint that has been verified. `shared` and `own` are still encoded."""

    def __init__(self, folder: Path, rank: int) -> None:
        self.folder = folder
        self.index: dict[str, Any] = self._read("tensors.json")
        self.shared: dict[str, Any] = self._read(SHARED)
        self.world_size: int = self.shared["world_size"]
        self.own: dict[str, Any] = self._read(f"rank-{rank % self.world_size}.json")

    def _read(self, name: str) -> Any:
        with reading(self.folder / name):
            return json.loads((self.folder / name).read_bytes())

    def shape(self, key: str) -> tuple[int, ...]:
        return tuple(self.index[key]["shape"])

    def load(
        self,
        encoded: Any,
        device: torch.device,
        into: Mapping[str, torch.Tensor] | None = None,
        like: Mapping[str, torch.Tensor] | None = None,
        devices: Mapping[str, torch.device] | None = None,
    ) -> Any:
        """Decode part of the state, reading its tensors.

        Those in `into` are filled in place. Those in `like` are sharded as that tensor is.
        Those in `devices` go there, and the rest to `device` if they were on one when saved.
        """
        from .dcp import load_tensors

        into, like = into or {}, like or {}
        targets = {
            key: into[key] if key in into else self._allocate(key, like.get(key))
            for key in tensor_keys(encoded)
        }
        if filled := {key: t for key, t in targets.items() if math.prod(self.shape(key))}:
            load_tensors(filled, self.folder, self.index)

        def place(key: str, was_on_device: bool) -> torch.Tensor:
            if devices and key in devices:
                return targets[key].to(devices[key])
            return targets[key].to(device) if was_on_device and key not in into else targets[key]

        return decode(encoded, place)

    def _allocate(self, key: str, like: torch.Tensor | None) -> torch.Tensor:
        dtype = dtype_named(self.index[key]["dtype"])
        if like is not None and like.shape == self.shape(key):
            return torch.empty_like(like, dtype=dtype)
        return torch.empty(self.shape(key), dtype=dtype, device="cpu")


def holds_nan(folder: Path) -> bool:
    """Whether the model or the optimizer in a verified checkpoint has a NaN.

    Version 1 does not record this. Infinities do not count, because masks are made of them.
    """
    checkpoint = Checkpoint(folder, rank=0)
    for key in tensor_keys(
        [checkpoint.shared.get(part) for part in ("model", "optimizer", "optimizers")]
    ):
        for chunk in checkpoint.index[key]["chunks"]:
            with safe_open(folder / Path(chunk["file"]).name, framework="pt") as file:
                if file.get_tensor(key).isnan().any():
                    return True
    return False
