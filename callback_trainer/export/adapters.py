"""An export of adapters: peft's folder, with every tensor that the base model does not provide."""

import contextlib
import functools
import json
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from .._compat.pretrained import names_as_peft_loads
from ..checkpoint.checksums import own_checksum
from ..checkpoint.frozen_base import pretrained_parts, start_rewrites_base
from ..checkpoint.model_state import model_state
from ..checkpoint.names import plain_modules
from ..checkpoint.tensor_files import write_safetensors
from ..config.errors import ConfigError
from ..distributed.comm import Ranks
from .source import Source
from .tensors import base_model, dense_tensors, hollow, whole_on_main

ADAPTER_CONFIG = "adapter_config.json"
BASE_SETTINGS = "base_settings.json"
_WEIGHTS, _PREFIX = "adapter_model.safetensors", "base_model.model."


class AdapterWriter:
    """The writer of a peft model's adapters. Make it from the model as it was built.

    peft's loaders set any tensor of the model that they find in the file of adapters. So that file
    also takes what else differs from the base, such as batch-norm statistics or an unfrozen layer.
    """

    def __init__(self, model: Any, ranks: Ranks) -> None:
        self._model, self._ranks = model, ranks
        state = dense_tensors(model_state(model))
        self._as_built = {name: own_checksum(state[name]) for name in self._provided(state)}

    def check(self) -> None:
        """Refuse what a folder of adapters cannot hold, and no later merge could mend."""
        if not self.would_load:
            raise ConfigError(
                "peft would lose some of these adapters when it loads them, since it misnames "
                "their layers in this architecture. Export the merged model: add LoRA with "
                "`merge: true`, or set `exports_merged = True` on a peft model of your own."
            )
        if start_rewrites_base(self._model) and getattr(self._model, "is_quantized", False):
            raise ConfigError(
                "This init_lora_weights rewrites the quantised base, which an export of adapters "
                "cannot hold. Choose the default start, or do not quantise."
            )

    @functools.cached_property
    def would_load(self) -> bool:
        """peft renames adapters as it loads them, and for a few architectures it loses some so."""
        outlines = {n: hollow(t) for n, t in dense_tensors(model_state(self._model)).items()}
        return all(
            names_as_peft_loads(self._model, adapter, dict(saved)) == saved.keys()
            for adapter, saved in self._files(outlines, False).items()
        )

    def write(
        self, folder: Path, source: Source, dtype: torch.dtype | None, dry_run: bool = False
    ) -> None:
        """Every rank must call this. A trial does not look for changes to the base."""
        state = dense_tensors(model_state(self._model))
        saved = self._saved_by_peft(state, "auto")
        extra = [] if dry_run else self._not_in_base(state, saved)
        wanted = {*saved, *extra}
        weights = {
            name: self._whole(value, dtype) if name in wanted else hollow(value)
            for name, value in state.items()
        }
        if not self._ranks.is_main:
            return
        with _without_notes_on_embeddings():
            self._model.save_pretrained(folder, state_dict=dict(weights))
        prefix = _PREFIX if base_model(self._model) is self._model else ""
        for file in folder.rglob(_WEIGHTS):
            if extra:
                ours = {name: tensor.clone() for name, tensor in load_file(file).items()}
                write_safetensors({prefix + name: weights[name] for name in extra} | ours, file)
            self._describe_base(file.with_name(ADAPTER_CONFIG), source)
        if settings := source.changed_settings():
            (folder / BASE_SETTINGS).write_text(json.dumps(settings, indent=2), encoding="utf-8")

    def _whole(self, value: Tensor, dtype: torch.dtype | None) -> Tensor:
        whole = whole_on_main(value, self._ranks)
        return whole.to(dtype) if dtype and whole.is_floating_point() else whole

    def _describe_base(self, file: Path, source: Source) -> None:
        config = json.loads(file.read_bytes()) | source.as_base_of_adapters()
        if start_rewrites_base(self._model):
            config["init_lora_weights"] = True  # or loading would decompose the base once more
        file.write_text(json.dumps(config, indent=2), encoding="utf-8")

    def _saved_by_peft(self, state: Mapping[str, Tensor], embeddings: bool | str) -> set[str]:
        outlines = {name: hollow(value) for name, value in state.items()}
        files = self._files(outlines, embeddings)
        saved = {id(tensor) for file in files.values() for tensor in file.values()}
        return {name for name, value in outlines.items() if id(value) in saved}

    def _files(self, state: Mapping[str, Tensor], embeddings: bool | str) -> dict[str, Any]:
        """What peft would put in each adapter's file."""
        from peft import get_peft_model_state_dict

        with _without_notes_on_embeddings():
            return {
                adapter: get_peft_model_state_dict(
                    self._model, dict(state), adapter, save_embedding_layers=embeddings
                )
                for adapter in self._model.peft_config
            }

    def _provided(self, state: Mapping[str, Tensor]) -> list[str]:
        """The tensors that whoever loads the base gets as this model had them when it was built."""
        base = base_model(self._model)
        if vars(base).get("has_merged_adapters"):
            return []
        # Around a pretrained backbone, the rest starts at random. Other bases are the user's own.
        parts = pretrained_parts(base) or [base]
        modules = plain_modules(self._model).items()
        paths = tuple(f"{path}.".lstrip(".") for path, module in modules if module in parts)
        rewritten = start_rewrites_base(self._model)
        adapters = self._saved_by_peft(state, False)
        return [
            name
            for name in state
            if name.startswith(paths)
            and name not in adapters
            and not (rewritten and ".base_layer." in name)
        ]

    def _not_in_base(self, state: Mapping[str, Tensor], saved: set[str]) -> list[str]:
        saved_tensors = {id(state[name]) for name in saved}  # a tied weight has a second name
        inner = "" if base_model(self._model) is self._model else "base_model."
        own = [
            name
            for name, value in state.items()
            if name.startswith(inner)
            and id(value) not in saved_tensors
            and ".original_module." not in name  # a trained copy is used in its place
            and (name not in self._as_built or own_checksum(value) != self._as_built[name])
        ]
        return self._ranks.merge("a changed base", own, lambda each: sorted(set().union(*each)))


@contextlib.contextmanager
def _without_notes_on_embeddings() -> Iterator[None]:
    """peft warns when it saves embeddings that have grown, which is the right thing to do."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Setting `save_embedding_layers`")
        yield
