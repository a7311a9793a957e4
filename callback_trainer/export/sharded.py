"""Writing weights a slice at a time, so that no process ever holds a sharded model whole."""

import contextlib
import functools
import itertools
import json
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save
from torch import Tensor

from .._compat.pretrained import declared_ties, in_file_layout, never_saved
from ..checkpoint.errors import CheckpointError, writing
from ..config.errors import ConfigError
from ..distributed.comm import Ranks
from ..distributed.dtensor import as_bytes
from .merge import PlainModel
from .tensors import hollow

_FILE_BYTES = 5 * 10**9


class _Weight(NamedTuple):
    """One of the model's tensors, as the one or several that stand for it in the files."""

    in_files: dict[str, Tensor]  # on the meta device
    pieces: Callable[[], Iterator[Tensor]]

    @property
    def element_size(self) -> int:
        return next(iter(self.in_files.values())).element_size()


class WeightFiles:
    """The safetensors files of a model. A transformers model gets its usual names and index.

    `source` holds the tensors of a larger model that this one is a part of. Its others are added.
    """

    def __init__(self, model: PlainModel, source: Mapping[str, Tensor] | None = None) -> None:
        is_pretrained = hasattr(model.module, "save_pretrained")
        weights = _as_transformers_saves(model) if is_pretrained else _as_they_are(model)
        if source is not None:
            weights = _within(source, weights, model)
        groups = _by_file(weights, _FILE_BYTES if is_pretrained else math.inf)
        names = [f"model-{n:05}-of-{len(groups):05}.safetensors" for n in range(1, len(groups) + 1)]
        names = names if len(groups) > 1 else ["model.safetensors"]
        self._files = dict(zip(names, groups, strict=True))

    def write(self, folder: Path, ranks: Ranks) -> None:
        """Every rank must call this."""
        streams = {
            name: (piece for weight in group for piece in weight.pieces())
            for name, group in self._files.items()
        }
        try:
            if ranks.is_main:
                for name, group in self._files.items():
                    _write(folder / name, _header(group), streams[name])
                if len(self._files) > 1:
                    _write_index(self._files, folder / "model.safetensors.index.json")
        finally:
            # The others go on sending, also if the main process has failed to write.
            for _ in itertools.chain(*streams.values()):
                pass


def left_out(model: PlainModel) -> set[str]:
    """The weights that `from_pretrained` does not need: the second of a tied pair, for one."""
    ties, state = declared_ties(model.module).items(), model.state
    tied = {name for name, first in ties if state.get(name) is state.get(first)}
    return tied | never_saved(model.module)


def _as_it_is(model: PlainModel, name: str) -> _Weight:
    return _Weight({name: model.outline(name)}, functools.partial(model.slices, name))


def _as_they_are(model: PlainModel) -> list[_Weight]:
    return [_as_it_is(model, name) for name in model.state]


def _as_transformers_saves(model: PlainModel) -> list[_Weight]:
    """Tied weights once, and all in the layout of the files that the model came from."""
    unsaved = left_out(model)
    plain = {name: _as_it_is(model, name) for name in model.state if name not in unsaved}
    weights = []
    for name, weight in plain.items():
        with contextlib.suppress(RuntimeError, ValueError, KeyError):
            in_files = in_file_layout(model.module, dict(weight.in_files))
            is_only_renamed = next(iter(in_files.values())) is weight.in_files[name]
            converted = functools.partial(_converted_pieces, model, name, list(in_files))
            weights.append(_Weight(in_files, weight.pieces if is_only_renamed else converted))
    # Where several weights make one tensor of the files, the model's own names are kept.
    at_once = in_file_layout(model.module, _tensors_in(list(plain.values())))
    shapes = [{k: t.shape for k, t in each.items()} for each in (at_once, _tensors_in(weights))]
    return weights if shapes[0] == shapes[1] else list(plain.values())


def _converted_pieces(model: PlainModel, name: str, keys: list[str]) -> Iterator[Tensor]:
    whole = model.whole(name)
    if not whole.is_meta:
        converted = in_file_layout(model.module, {name: whole})
        yield from (converted[key] for key in keys)


def _within(
    source: Mapping[str, Tensor], weights: list[_Weight], model: PlainModel
) -> list[_Weight]:
    """The weights under the names that they have in `source`, and then the rest of `source`."""
    ours, ties = _tensors_in(weights).keys(), declared_ties(model.module).keys()
    required = ours - ties
    prefixes = sorted({key.removesuffix(min(required)) for key in source} - source.keys())
    prefix = next((p for p in prefixes if all(p + key in source for key in required)), None)
    if prefix is None:
        raise ConfigError(
            "The export cannot put the language model back among the other parts of its source, "
            "whose safetensors files name it otherwise. To do without those parts, save the "
            "language model with save_pretrained, and train from that folder."
        )
    renamed = [
        weight._replace(in_files={prefix + key: t for key, t in weight.in_files.items()})
        for weight in weights
    ]
    trained = {prefix + key for key in ours | ties}
    return renamed + [
        _Weight({key: hollow(tensor)}, functools.partial(iter, [tensor]))
        for key, tensor in source.items()
        if key not in trained
    ]


def _tensors_in(weights: list[_Weight]) -> dict[str, Tensor]:
    return {key: tensor for weight in weights for key, tensor in weight.in_files.items()}


def _by_file(weights: list[_Weight], limit: float) -> list[list[_Weight]]:
    groups: list[list[_Weight]] = [[]]
    filled = 0
    # The widest dtypes first, so that every tensor starts at a multiple of its own size.
    for weight in sorted(weights, key=lambda weight: -weight.element_size):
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
        about = {"dtype": dtype_code(tensor.dtype), "shape": list(tensor.shape)}
        entries[key] = about | {"data_offsets": [start, end]}
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


@functools.cache
def dtype_code(dtype: torch.dtype) -> str:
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
