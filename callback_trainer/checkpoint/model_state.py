"""A model's part of a checkpoint: its weights under the plain model's keys."""

from typing import Any

import torch
from torch import nn

from ..core.errors import first_few
from ..distributed.comm import Ranks
from .buffers import ResizedBuffers
from .errors import CheckpointError
from .format import Checkpoint
from .frozen_base import FrozenBase, adapter_scales, base_keys, refuse_other_scales
from .names import plain_name
from .serialization import stored_shape, tensor_key
from .sparse import is_sparse


def model_state(model: nn.Module) -> dict[str, Any]:
    # With keep_vars, tied weights are the same object, and so are stored once.
    return {plain_name(key): value for key, value in model.state_dict(keep_vars=True).items()}


class ModelWeights:
    """A model's part of checkpoints. Make it once, on every rank, from the model as built.

    `rebuilt` says that the trainer built the model, and so will build the same one again.
    """

    def __init__(self, model: nn.Module, ranks: Ranks, rebuilt: bool) -> None:
        self._model = model
        self._buffers = ResizedBuffers(model)
        state = model_state(model)
        base = {name: state[name] for name in map(plain_name, base_keys(model, rebuilt))}
        self._base = FrozenBase(base, ranks)

    def capture(self) -> dict[str, Any]:
        """Entries for the state that all ranks share. Every rank must call this."""
        state = model_state(self._model)
        base = self._base.unchanged(state)
        stored = {name: value for name, value in state.items() if name not in base}
        resized, scales = self._buffers.names(), adapter_scales(self._model)
        return {"model": stored, "base": base, "resized": resized, "adapter_scales": scales}

    def before_update(self) -> None:
        """Keeps earlier checkpoints loadable when a part of the base has been unfrozen."""
        self._base.keep_unfrozen()

    def check_fits(self, checkpoint: Checkpoint) -> None:
        """Refuse a checkpoint of another model. It changes nothing; every rank must call it."""
        ours, saved = model_state(self._model), checkpoint.shared["model"]
        base, replaced = checkpoint.shared.get("base", {}), self._buffers.to_replace(checkpoint)
        theirs = saved | base
        problems = [f"it lacks {n}" for n in ours if n not in theirs and n not in replaced]
        problems += [f"the model lacks {n}" for n in theirs if n not in ours and n not in replaced]
        for name in (name for name in ours if name in saved and name not in replaced):
            there = stored_shape(saved[name], checkpoint.shape)
            if there is not None and there != (here := tuple(ours[name].shape)):
                problems.append(f"{name} has shape {there} there and {here} here")
        if problems:
            raise CheckpointError(
                f"{checkpoint.folder} is a checkpoint of another model: "
                f"{first_few(problems, '; ')}. Build the model as it was then, or choose another "
                "output_dir."
            )
        scales = checkpoint.shared.get("adapter_scales", {})
        refuse_other_scales(scales, self._model, checkpoint.folder)
        if base:
            self._base.check(base, ours, checkpoint.folder)

    def load(self, checkpoint: Checkpoint, device: torch.device) -> None:
        """Restore a checkpoint that has passed `check_fits`."""
        saved, base = checkpoint.shared["model"], checkpoint.shared.get("base", {})
        self._base.before_load(base, model_state(self._model))
        self._buffers.replace(checkpoint, device)
        state = self._model.state_dict()
        names = {key: plain_name(key) for key in state if plain_name(key) in saved}
        into = {at: state[key] for key, name in names.items() if (at := tensor_key(saved[name]))}
        loaded = checkpoint.load(saved, device, into=into)
        for name, tensor in model_state(self._model).items():
            if name in saved and is_sparse(tensor):
                with torch.no_grad():  # it may have had another number of entries
                    tensor.resize_as_sparse_(loaded[name])
        state.update({key: loaded[name] for key, name in names.items()})
        # For modules with hooks or extra state. Not strict: quantised layers refuse their own keys.
        self._model.load_state_dict(state, strict=False)
