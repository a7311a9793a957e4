"""Tensors through torch.distributed.checkpoint, stored as safetensors with a JSON index.

torch's own storage pickles its index, and its Hugging Face storage builds each file in memory.
Import this module late: torch.distributed.checkpoint takes long to load.
"""

import contextlib
import json
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from ..distributed.comm import Ranks
from .errors import writing
from .serialization import dtype_named
from .tensor_files import write_safetensors

INDEX = "tensors.json"
_FILE_BYTES = 1 << 30  # bounds what is copied off a device at one time


def save_tensors(tensors: dict[str, torch.Tensor], folder: Path, ranks: Ranks) -> list[Path]:
    """Write this rank's part of the tensors. Returns the files that this rank wrote."""
    writer = _Writer(folder, ranks.rank)
    with _plain_errors():
        dcp.save(  # type: ignore[attr-defined]
            {key: tensor.detach() for key, tensor in tensors.items()},
            storage_writer=writer,
            process_group=ranks.group,
            no_dist=ranks.size == 1,
        )
    return writer.files


def load_tensors(targets: dict[str, torch.Tensor], folder: Path, index: dict[str, Any]) -> None:
    """Fill the targets in place. Each rank reads what its own shards need."""
    with _plain_errors():
        dcp.load(  # type: ignore[attr-defined]
            {key: tensor.detach() for key, tensor in targets.items()},
            storage_reader=_Reader(folder, index),
            no_dist=True,
        )


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    # Not catch_warnings(), which is unsafe on the thread that writes in the background.
    warnings.filterwarnings("ignore", "torch.distributed is disabled, unavailable or uninit")
    try:
        yield
    except dcp.api.CheckpointException as wrapper:
        # It is a BaseException that bundles the errors of all ranks.
        error, _ = wrapper.failures[min(wrapper.failures)]
        raise error from error.__cause__


def _done(value: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(value)
    return future


class _NoPlanning:
    """The steps of torch's storage interface that a local folder has no use for."""

    def reset(self, checkpoint_id: Any = None) -> None:
        pass

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: Any) -> Any:
        return plans

    def set_up_storage_writer(self, *args: Any, **kwargs: Any) -> None:
        pass

    def set_up_storage_reader(self, *args: Any, **kwargs: Any) -> None:
        pass

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return True


class _Writer(_NoPlanning, dcp.storage.StorageWriter):
    """Writes one rank's chunks to safetensors files."""

    def __init__(self, folder: Path, rank: int) -> None:
        self.folder, self.rank = folder, rank
        self.files: list[Path] = []

    def write_data(self, plan: Any, planner: Any) -> Future[Any]:
        groups: list[dict[str, torch.Tensor]] = [{}]
        results, filled = [], 0
        for item in plan.items:
            tensor = planner.resolve_data(item)
            if not tensor.numel():
                continue
            if filled and filled + tensor.nbytes > _FILE_BYTES:
                groups.append({})
                filled = 0
            filled += tensor.nbytes
            # safetensors has no complex128, so complex values are stored as pairs.
            groups[-1][item.index.fqn] = (
                torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
            )
            chunk = item.tensor_data.chunk
            where = {"offsets": list(chunk.offsets), "sizes": list(chunk.sizes)}
            where |= {"file": self._name(len(groups) - 1)}  # type: ignore[dict-item]
            results.append(WriteResult(item.index, tensor.nbytes, where))
        for number, group in enumerate(groups):
            self.files.append(self.folder / self._name(number))
            write_safetensors(group, self.files[-1])
        return _done(results)

    def _name(self, number: int) -> str:
        return f"tensors-{self.rank}-{number}.safetensors"

    def finish(self, metadata: Any, results: list[list[WriteResult]]) -> None:
        index = {
            key: {"dtype": str(about.properties.dtype), "shape": list(about.size), "chunks": []}
            for key, about in metadata.state_dict_metadata.items()
        }
        for result in (result for of_rank in results for result in of_rank):
            index[result.index.fqn]["chunks"].append(result.storage_data)  # type: ignore[attr-defined]
        self.files.append(self.folder / INDEX)
        with writing(self.files[-1]):
            self.files[-1].write_text(json.dumps(index), encoding="utf-8")


class _Reader(_NoPlanning, dcp.storage.StorageReader):
    """Reads the chunks that a plan asks for."""

    def __init__(self, folder: Path, index: dict[str, Any]) -> None:
        self.folder, self.index = folder, index

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        def describe(entry: dict[str, Any]) -> TensorStorageMetadata:
            chunks = [
                ChunkStorageMetadata(torch.Size(chunk["offsets"]), torch.Size(chunk["sizes"]))
                for chunk in entry["chunks"]
            ]
            properties = TensorProperties(dtype_named(entry["dtype"]))
            return TensorStorageMetadata(properties, torch.Size(entry["shape"]), chunks)

        return Metadata({key: describe(entry) for key, entry in self.index.items()})

    def read_data(self, plan: Any, planner: Any) -> Future[None]:
        by_file: dict[str, list[Any]] = {}
        for item in plan.items:
            chunks = self.index[item.storage_index.fqn]["chunks"]
            chunk = next(c for c in chunks if c["offsets"] == list(item.storage_index.offset))
            by_file.setdefault(Path(chunk["file"]).name, []).append(item)
        for name, items in by_file.items():
            with safe_open(self.folder / name, framework="pt") as file:
                for item in items:
                    source = file.get_tensor(item.storage_index.fqn)
                    if "complex" in self.index[item.storage_index.fqn]["dtype"]:
                        # A copy: the file aligns to 8 bytes, and complex128 crashes without 16.
                        source = torch.view_as_complex(source.clone())
                    for dim, start in enumerate(item.storage_offsets):
                        source = source.narrow(dim, start, item.lengths[dim])
                    target = planner.resolve_tensor(item)
                    planner.commit_tensor(item, target.copy_(source))
        return _done(None)
