"""The frozen model under peft's adapters, of which a checkpoint holds only fingerprints."""

import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..distributed.comm import Ranks
from ..distributed.dtensor import as_bytes, is_sharded, local, whole_in_slices
from .errors import CheckpointError
from .sparse import is_sparse, sparse_parts


def base_keys(model: nn.Module, rebuilt: bool) -> list[str]:
    """The keys of `model.state_dict()` that the next start of the program will provide again.

    `rebuilt` says that the trainer built the model, from its seed. Of a model that was built
    elsewhere, only the pretrained part is sure to come out the same.
    """
    adapters = [c for m in model.modules() for c in getattr(m, "peft_config", {}).values()]
    # PiSSA and its kin rewrite the base with a decomposition, whose bits depend on the machine.
    starts = {getattr(config, "init_lora_weights", True) for config in adapters}
    if not adapters or not starts <= {True, False, "gaussian", "eva", "orthogonal"}:
        return []
    sources = [model] if rebuilt else _pretrained_parts(model)
    provided = {id(module) for source in sources for module in source.modules()}
    modules = dict(model.named_modules(remove_duplicate=False))
    keys = []
    for key, value in model.state_dict(keep_vars=True).items():
        path = key
        while path not in modules:  # a quantised weight's scales are at `weight.absmax` and so on
            path = path.rpartition(".")[0]
        if id(modules[path]) in provided and _is_frozen(key, value, modules[path]):
            keys.append(key)
    return keys


def _pretrained_parts(model: nn.Module) -> list[nn.Module]:
    """The backbones that `from_pretrained` loaded. A new head on top starts at random."""
    parts = []
    for module in model.modules():
        # Looked up in vars(), since peft's wrappers answer for the model inside them.
        if vars(module).get("name_or_path"):
            pretrained: Any = module
            parts += [pretrained.base_model, pretrained.get_output_embeddings()]
    return [part for part in parts if part is not None]


def _is_frozen(key: str, value: Any, owner: nn.Module) -> bool:
    name = key.rpartition(".")[2]
    if name == "_extra_state":
        return False
    if name in owner._buffers:
        # Running statistics move without gradients. Integer matrices are quantised weights.
        return value.dim() > 1 and not value.is_floating_point()
    return not getattr(value, "requires_grad", False)


def fingerprint(value: Any) -> str:
    """Of the whole value, however it is sharded. For a sharded one, every rank must call this."""
    return f"{_crc(value):08x}"


def _crc(value: Any) -> int:
    if isinstance(value, tuple | list):
        return zlib.crc32(repr([_crc(part) for part in value]).encode())
    if not isinstance(value, Tensor):
        return zlib.crc32(repr(value).encode())
    if hasattr(value, "__tensor_flatten__") and not is_sharded(value):
        # A wrapper around packed values and their scales.
        return _crc([getattr(value, name) for name in value.__tensor_flatten__()[0]])
    if value.is_quantized:
        return _crc(value.dequantize())
    if is_sparse(value):
        return _crc(list(sparse_parts(value).values()))
    crc = _crc(f"{value.dtype} {list(value.shape)}")
    for rows in whole_in_slices(value):
        crc = zlib.crc32(as_bytes(rows.cpu()).numpy().data, crc)
    return crc


class FrozenBase:
    """Knows the base as it was built, and so which of its tensors a checkpoint can leave out."""

    def __init__(self, base: Mapping[str, Any], ranks: Ranks) -> None:
        self._ranks = ranks
        self._built = {name: fingerprint(value) for name, value in base.items()}
        self._built_shards = {
            name: fingerprint(local(value)) if is_sharded(value) else self._built[name]
            for name, value in base.items()
        }
        self._never_trained = {n: v for n, v in base.items() if isinstance(v, nn.Parameter)}
        self._originals: dict[str, Tensor] = {}

    def unchanged(self, state: Mapping[str, Any]) -> dict[str, str]:
        """The fingerprints of what is still as it was built, on every rank."""
        if not self._built:
            return {}
        # By content, since an edit through `.data` leaves no other trace.
        own = [name for name in self._built if not self._is_as_built(name, state.get(name))]
        changed = self._ranks.merge("the frozen base", own, lambda each: set().union(*each))
        return {name: found for name, found in self._built.items() if name not in changed}

    def _is_as_built(self, name: str, value: Any) -> bool:
        return fingerprint(local(value)) == self._built_shards[name]

    def keep_unfrozen(self) -> None:
        """Copy what is about to be trained for the first time: earlier checkpoints lack it."""
        unfrozen = [name for name, value in self._never_trained.items() if value.requires_grad]
        for name in unfrozen:
            self._keep(name, self._never_trained.pop(name))

    def _keep(self, name: str, value: Any) -> None:
        if isinstance(value, Tensor) and self._is_as_built(name, value):
            self._originals[name] = local(value).detach().to("cpu", copy=True)

    def check(self, saved: Mapping[str, str], state: Mapping[str, Any], folder: Path) -> None:
        """Refuse a checkpoint whose base this model neither has nor can get back."""
        differing = [name for name in saved if fingerprint(state[name]) != saved[name]]
        if foreign := [name for name in differing if self._built.get(name) != saved[name]]:
            raise CheckpointError(
                f"{folder} holds adapters for another base model: {len(foreign)} of {len(saved)} "
                f"frozen tensors differ, the first being {foreign[0]}. Build the base as it was "
                "then (weights, seed, dtype, quantisation), or choose another output_dir."
            )
        self._ranks.on_each("an edited base", lambda: self._refuse_lost(differing, state, folder))

    def _refuse_lost(self, names: list[str], state: Mapping[str, Any], folder: Path) -> None:
        for name in names:
            if name not in self._originals and not self._is_as_built(name, state[name]):
                raise CheckpointError(
                    f"{folder} does not hold {name}, which was frozen then and has been edited "
                    "since. Load it in a new trainer, which starts from the original base."
                )

    @torch.no_grad()
    def before_load(self, saved: Mapping[str, str], state: Mapping[str, Any]) -> None:
        """Put back what the checkpoint leaves out, and copy what it is about to overwrite."""
        for name in self._built:
            if name in saved and name in self._originals:
                local(state[name]).detach().copy_(self._originals[name])
            elif saved and name not in saved and name in state:
                self._keep(name, state[name])
