"""The frozen model under peft's adapters, of which a checkpoint holds only checksums."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..distributed.comm import Ranks
from ..distributed.dtensor import local
from .checksums import own_checksum, whole_checksums
from .errors import CheckpointError
from .names import plain_modules
from .serialization import stored_shape
from .stored import stored_checkpoint


def base_keys(model: nn.Module, rebuilt: bool) -> list[str]:
    """The keys of `model.state_dict()` that the next start of the program will provide again.

    `rebuilt` says that the trainer built the model, from its seed. Of a model that was built
    elsewhere, only the pretrained part is sure to come out the same.
    """
    if not _adapter_configs(model) or start_rewrites_base(model):
        return []
    sources = [model] if rebuilt else pretrained_parts(model)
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


def _adapter_configs(model: nn.Module) -> list[Any]:
    return [c for module in model.modules() for c in getattr(module, "peft_config", {}).values()]


def start_rewrites_base(model: nn.Module) -> bool:
    """PiSSA and its kin move a decomposition, whose bits depend on the machine, out of the base."""
    starts = {getattr(config, "init_lora_weights", True) for config in _adapter_configs(model)}
    return not starts <= {True, False, "gaussian", "eva", "orthogonal"}


def pretrained_parts(model: nn.Module) -> list[nn.Module]:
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
    if name in dict(owner.named_buffers(recurse=False)):
        # Running statistics move without gradients. Integer matrices are quantised weights.
        return value.dim() > 1 and not value.is_floating_point()
    return not getattr(value, "requires_grad", False)


def adapter_scales(model: nn.Module) -> dict[str, float]:
    """The factor on each adapter's output. It is in no tensor, so a checkpoint stores it apart."""
    return {
        f"{path}.{adapter}": float(scale)
        for path, module in plain_modules(model).items()
        if hasattr(module, "lora_A")
        for adapter, scale in vars(module).get("scaling", {}).items()
    }


def refuse_other_scales(stored: Mapping[str, float], model: nn.Module, folder: Path) -> None:
    """The same adapters would give another model under another scale."""
    for name, scale in adapter_scales(model).items():
        if stored.get(name, scale) != scale:
            raise CheckpointError(
                f"{folder} holds adapters that were trained at the scale {stored[name]:g}, and "
                f"this model's have {scale:g}. Give LoRA the alpha that it had then."
            )


def stored_weight_shapes(run_folder: Path, resume: Any) -> dict[str, tuple[int, ...]] | None:
    """The model's tensors in the checkpoint that a run will resume from; `None` for a new run.

    For a callback that adds parts to the model, and must add those that the run began with.
    """
    checkpoint = stored_checkpoint(run_folder, resume)
    if checkpoint is None:
        return None
    stored = checkpoint.shared["model"].items()
    return {name: stored_shape(value, checkpoint.shape) or () for name, value in stored}


class FrozenBase:
    """A record of the base as it was built, which says what a checkpoint can leave out."""

    def __init__(self, base: Mapping[str, Any], ranks: Ranks) -> None:
        self._ranks = ranks
        self._built_shards = {name: own_checksum(value) for name, value in base.items()}
        self._built = whole_checksums(base, self._built_shards, ranks)
        self._never_trained = {n: v for n, v in base.items() if isinstance(v, nn.Parameter)}
        self._originals: dict[str, Tensor] = {}

    def unchanged(self, state: Mapping[str, Any]) -> dict[str, str]:
        """The checksums of what is still as it was built, on every rank."""
        if not self._built:
            return {}
        # By content, since an edit through `.data` leaves no other trace.
        own = [name for name in self._built if not self._is_as_built(name, state.get(name))]
        changed = self._ranks.merge("the frozen base", own, lambda each: set().union(*each))
        return {name: found for name, found in self._built.items() if name not in changed}

    def _is_as_built(self, name: str, value: Any) -> bool:
        return own_checksum(value) == self._built_shards[name]

    def keep_unfrozen(self) -> None:
        """Copy what is about to be trained for the first time: earlier checkpoints lack it."""
        if not self._never_trained:
            return
        unfrozen = [name for name, value in self._never_trained.items() if value.requires_grad]
        for name in unfrozen:
            self._keep(name, self._never_trained.pop(name))

    def _keep(self, name: str, value: Any) -> None:
        if isinstance(value, Tensor) and self._is_as_built(name, value):
            self._originals[name] = local(value).detach().to("cpu", copy=True)

    def check(self, saved: Mapping[str, str], state: Mapping[str, Any], folder: Path) -> None:
        """Refuse a checkpoint whose base this model neither has nor can get back."""
        values = {name: state[name] for name in saved}
        own = {name: own_checksum(value) for name, value in values.items()}
        present = whole_checksums(values, own, self._ranks)
        differing = [name for name in saved if present[name] != saved[name]]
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
