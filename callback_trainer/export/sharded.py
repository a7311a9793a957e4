"""The export of a sharded model. Its weights pass through the main process a slice at a time."""

import contextlib
import itertools
import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save
from torch import Tensor

from ..checkpoint.errors import CheckpointError, writing
from ..distributed.comm import Ranks
from ..distributed.dtensor import as_bytes, whole_in_slices

_FILE_BYTES = 5 * 10**9


class _Weight(NamedTuple):
    """One of the model's tensors, and the one or several that stand for it in the files."""

    name: str
    value: Tensor
    in_files: dict[str, Tensor]  # on the meta device
    is_converted: bool


def can_stream(model: Any) -> bool:
    """False for a model whose `save_pretrained` we do not know, which needs whole weights."""
    saver = getattr(model, "save_pretrained", None)
    is_usual = getattr(saver, "__qualname__", "") == "PreTrainedModel.save_pretrained"
    is_special = hasattr(model, "peft_config") or getattr(model, "is_quantized", False)
    return saver is None or (is_usual and not is_special)


def stream_export(model: Any, state: Mapping[str, Tensor], folder: Path, ranks: Ranks) -> None:
    """Every rank must call this. A transformers model gets its usual names, files and index."""
    is_pretrained = hasattr(model, "save_pretrained")
    weights = _as_transformers_saves(model, state) if is_pretrained else _as_they_are(state)
    groups = _by_file(weights, _FILE_BYTES if is_pretrained else math.inf)
    names = [f"model-{n:05}-of-{len(groups):05}.safetensors" for n in range(1, len(groups) + 1)]
    files = dict(zip(names if len(groups) > 1 else ["model.safetensors"], groups, strict=True))
    streams = {name: _pieces(model, group, ranks) for name, group in files.items()}
    try:
        if ranks.is_main:
            if is_pretrained:
                model.save_pretrained(folder, state_dict={})  # for the configs
                (folder / "model.safetensors").unlink(missing_ok=True)
            for name, group in files.items():
                _write(folder / name, _header(group), streams[name])
            if len(files) > 1:
                _write_index(files, folder / "model.safetensors.index.json")
    finally:
        # The others go on sending, also if the main process has failed to write.
        for _ in itertools.chain(*streams.values()):
            pass


def _as_they_are(state: Mapping[str, Tensor]) -> list[_Weight]:
    return [_Weight(name, value, {name: hollow(value)}, False) for name, value in state.items()]


def _as_transformers_saves(model: Any, state: Mapping[str, Tensor]) -> list[_Weight]:
    """Tied weights once, and all in the layout of the files that the model came from."""
    from transformers.core_model_loading import revert_weight_conversion

    left_out = set(model._keys_to_ignore_on_save or ())
    tied = model.all_tied_weights_keys.items()
    left_out |= {name for name, first in tied if state.get(name) is state.get(first)}
    plain = _as_they_are({name: value for name, value in state.items() if name not in left_out})
    weights = []
    for weight in plain:
        with contextlib.suppress(RuntimeError, ValueError, KeyError):
            in_files = revert_weight_conversion(model, weight.in_files)
            is_renamed = next(iter(in_files.values())) is weight.in_files[weight.name]
            weights.append(weight._replace(in_files=in_files, is_converted=not is_renamed))
    # Where several weights make one tensor of the files, the model's own names are kept.
    at_once = revert_weight_conversion(model, _tensors_in(plain))
    shapes = [{k: t.shape for k, t in each.items()} for each in (at_once, _tensors_in(weights))]
    return weights if shapes[0] == shapes[1] else plain


def _tensors_in(weights: list[_Weight]) -> dict[str, Tensor]:
    return {key: tensor for weight in weights for key, tensor in weight.in_files.items()}


def _by_file(weights: list[_Weight], limit: float) -> list[list[_Weight]]:
    groups: list[list[_Weight]] = [[]]
    filled = 0
    # The widest dtypes first, so that every tensor starts at a multiple of its own size.
    for weight in sorted(weights, key=lambda weight: -weight.value.element_size()):
        size = sum(tensor.nbytes for tensor in weight.in_files.values())
        if filled and filled + size > limit:
            groups.append([])
            filled = 0
        groups[-1].append(weight)
        filled += size
    return groups


def _header(weights: list[_Weight]) -> bytes:
    """safetensors' own writer wants all of a file's tensors in memory at once."""
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for key, tensor in _tensors_in(weights).items():
        start, end = end, end + tensor.nbytes
        about = {"dtype": _dtype_code(tensor.dtype), "shape": list(tensor.shape)}
        entries[key] = about | {"data_offsets": [start, end]}
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _dtype_code(dtype: torch.dtype) -> str:
    try:
        empty_file = save({"empty": torch.empty(0, dtype=dtype)})
    except KeyError:
        raise CheckpointError(
            f"Cannot export: safetensors lacks the dtype {dtype}. Use a checkpoint."
        ) from None
    return str(json.loads(empty_file[8:])["empty"]["dtype"])


def _write(path: Path, header: bytes, pieces: Iterator[Tensor]) -> None:
    with writing(path), path.open("wb") as file:
        file.write(header)
        for piece in pieces:
            file.write(as_bytes(piece.cpu()).numpy().data)


def _write_index(files: Mapping[str, list[_Weight]], path: Path) -> None:
    contents = {name: _tensors_in(group) for name, group in files.items()}
    size = sum(tensor.nbytes for tensors in contents.values() for tensor in tensors.values())
    places = {key: name for name, tensors in contents.items() for key in tensors}
    index = {"metadata": {"total_size": size}, "weight_map": places}
    with writing(path):
        path.write_text(json.dumps(index, indent=2), encoding="utf-8")


def _pieces(model: Any, weights: list[_Weight], ranks: Ranks) -> Iterator[Tensor]:
    for weight in weights:
        if not weight.is_converted:
            yield from whole_in_slices(weight.value)
            continue
        from transformers.core_model_loading import revert_weight_conversion

        whole = whole_on_main(weight.value, ranks)
        if ranks.is_main:
            converted = revert_weight_conversion(model, {weight.name: whole})
            yield from (converted[key] for key in weight.in_files)


def whole_on_main(value: Tensor, ranks: Ranks) -> Tensor:
    """On the CPU. The other ranks get a tensor on the meta device."""
    kept = [piece.cpu() for piece in whole_in_slices(value) if ranks.is_main]
    if not ranks.is_main:
        return hollow(value)
    return kept[0] if len(kept) == 1 else torch.cat(kept)


def hollow(value: Tensor) -> Tensor:
    return torch.empty(value.shape, dtype=value.dtype, device="meta")
