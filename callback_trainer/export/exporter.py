"""Writing an export, and finding out beforehand that this will work."""

import copy
import inspect
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from .._compat.pretrained import saves_only_adapters
from ..checkpoint.format import write_folder
from ..checkpoint.manifest import Manifest
from ..checkpoint.tensor_files import as_os_error, separate_on_host, write_safetensors
from ..config.errors import ConfigError
from ..core.errors import UserError
from ..distributed.comm import Ranks
from ..distributed.dtensor import is_sharded
from ..randomness import preserved_randomness
from .adapters import AdapterWriter
from .merge import PlainModel
from .preprocessors import save_preprocessors
from .sharded import WeightFiles, dtype_code, left_out
from .source import Source
from .tensors import base_model


class Exporter:
    """The writer of one model's exports. Make it on every rank, from the model as it was built.

    A peft model's `exports_merged` says whether to merge its adapters: `True`, `False`, or `None`
    for whenever adapters alone would not give the model.
    """

    def __init__(self, model: Any, ranks: Ranks) -> None:
        self._model, self._ranks = model, ranks
        self._source = Source(base_model(model))
        saves_adapters = base_model(model) is not model or saves_only_adapters(model)
        # After peft's `inject_adapter_in_model`, save_pretrained writes names that nothing loads.
        is_injected = hasattr(model, "peft_config") and hasattr(model, "save_pretrained")
        self._merge = vars(model).get("exports_merged", is_injected and not saves_adapters)
        self._adapters = AdapterWriter(model, ranks) if saves_adapters and not self._merge else None

    def check(
        self, tokenizer: Any, loader: Any, dtype: str | None, say: Callable[[str], None]
    ) -> None:
        """Write a trial export, without weights if the format is known. Every rank must call it."""

        def trial() -> None:
            try:
                with tempfile.TemporaryDirectory() as folder, preserved_randomness():
                    self._fill(Path(folder), tokenizer, loader, dtype, dry_run=True)
            except UserError:
                raise
            except Exception as error:
                raise ConfigError(
                    f"The export at the end would fail with {type(error).__name__}: {error}\nMend "
                    "that, or train without exports."
                ) from error

        self._ranks.on_each("a trial export", trial)
        if missed := self._beyond_adapters():
            outcome = "exports are merged"
            if self._merge is not None:
                outcome = "make a whole model of an export with `callback-trainer merge`"
            say(f"Loading adapters alone would not give {missed}, so {outcome}.")

    def write(
        self, destination: Path, label: Manifest, tokenizer: Any, loader: Any, dtype: str | None
    ) -> None:
        """Hugging Face's format where the model has it, else `model.safetensors`."""

        def fill(folder: Path) -> list[Path]:
            try:
                self._fill(folder, tokenizer, loader, dtype, dry_run=False)
            except SafetensorError as error:
                raise as_os_error(error, folder) from None
            written = folder.rglob("*") if self._ranks.is_main else ()
            return sorted(path for path in written if path.is_file())

        write_folder(destination, label, fill, self._ranks)

    def _fill(
        self, folder: Path, tokenizer: Any, loader: Any, dtype_name: str | None, dry_run: bool
    ) -> None:
        dtype = getattr(torch, dtype_name) if dtype_name else None
        merge = self._merges()
        if self._adapters and not merge:
            self._adapters.check()
            self._adapters.write(folder, self._source, dtype, dry_run)
        else:
            self._write_plain(PlainModel(self._model, merge, dtype, self._ranks), folder, dry_run)
        if self._ranks.is_main:
            _save_generation_config(base_model(self._model), folder)
            save_preprocessors(folder, tokenizer, loader, self._source)

    def _beyond_adapters(self) -> str | None:
        """What the standard loaders would miss in a folder of these adapters."""
        if self._adapters is None:
            return None
        if not self._adapters.would_load:
            return "the layers that peft's loader misnames in this architecture"
        return self._source.beyond_adapters()

    def _merges(self) -> bool:
        missed = self._beyond_adapters() if self._merge is None else None
        if (self._merge or missed) and getattr(self._model, "is_quantized", False):
            raise ConfigError(
                (f"Adapters alone would not give {missed}, and they" if missed else "Adapters")
                + " cannot be merged into quantised weights. Give LoRA `merge: false`, and make "
                "the whole model afterwards with `callback-trainer merge`."
            )
        return bool(self._merge or missed)

    def _write_plain(self, model: PlainModel, folder: Path, dry_run: bool) -> None:
        if not dry_run:
            model.settle_ties()
        for name in model.state:
            dtype_code(model.outline(name).dtype)  # refuses one that safetensors lacks
        save = getattr(model.module, "save_pretrained", None)
        is_usual = getattr(save, "__qualname__", "") == "PreTrainedModel.save_pretrained"
        if hasattr(model.module, "can_generate") and model.module.can_generate():
            # save_pretrained refuses settings that `generate` only ignores, and that sources have.
            model.module.generation_config = type(model.module.generation_config)()
        if save and (not is_usual or getattr(model.module, "is_quantized", False)):
            self._call_own_save(model, folder)
            return
        within = self._source.weights if self._source.has_other_parts else None
        if within is not None or _needs_work(model):
            files = WeightFiles(model, within)
            if not dry_run:
                files.write(folder, self._ranks)
            if save and self._ranks.is_main:
                self._save_configs(model, folder)
        elif self._ranks.is_main and save:
            # Weights that share memory without being declared as tied would be refused.
            names = [] if dry_run else model.state.keys() - left_out(model)
            weights = {name: value for name, value in model.state.items() if name in names}
            save(folder, state_dict=separate_on_host(weights))
        elif self._ranks.is_main and not dry_run:
            write_safetensors(model.state, folder / "model.safetensors")

    def _call_own_save(self, model: PlainModel, folder: Path) -> None:
        module = model.gathered() if _needs_work(model) else model.module
        if self._ranks.is_main:
            takes_weights = "state_dict" in inspect.signature(module.save_pretrained).parameters
            weights = {"state_dict": module.state_dict()} if takes_weights else {}
            module.save_pretrained(str(folder), **weights)

    def _save_configs(self, model: PlainModel, folder: Path) -> None:
        # Elsewhere, since save_pretrained clears its folder of the weights that it did not write.
        with tempfile.TemporaryDirectory() as scratch:
            model.module.save_pretrained(scratch, state_dict={})
            for file in Path(scratch).iterdir():
                if file.suffix != ".safetensors":
                    (folder / file.name).write_bytes(file.read_bytes())
        config = json.loads((folder / "config.json").read_bytes())
        if self._source.has_other_parts:
            config = self._source.whole_config(config)
        if model.dtype:
            parts = [part for part in config.values() if isinstance(part, dict) and "dtype" in part]
            for part in (config, *parts):
                part["dtype"] = str(model.dtype).removeprefix("torch.")
        (folder / "config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")


def _needs_work(model: PlainModel) -> bool:
    """Whether any weight has to be gathered, merged or cast before it can be written."""
    return bool(model.dtype) or any(is_sharded(t) or t.is_meta for t in model.state.values())


def _save_generation_config(model: Any, folder: Path) -> None:
    """With the tokens at which to stop. Only what would keep it from loading is an error."""
    if hasattr(model, "can_generate") and model.can_generate():
        settings = copy.copy(model.generation_config)
        settings.compile_config = None  # it belongs to this machine, and does not load from a file
        settings.validate()
        settings.to_json_file(folder / "generation_config.json")
