"""The folder or Hub repository that a transformers model was loaded from."""

import contextlib
import functools
import json
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

from .._compat.pretrained import loaded_revision

_LOCATING = ("revision", "subfolder", "cache_dir", "local_files_only", "token")
_NOT_SETTINGS = ("dtype", "torch_dtype", "quantization_config")
_PROCESSOR_FILES = (
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    *("audio_tokenizer_config.json", "chat_template.json"),
)


def find_file(name: str, file: str, options: dict[str, Any]) -> Path | None:
    """A file of the model `name`, if it has it. `options` are those of `from_pretrained`."""
    from transformers.utils import cached_file

    with contextlib.suppress(OSError, ValueError):
        found = cached_file(name, file, **locating(options))
        return Path(found) if found else None
    return None


def locating(options: dict[str, Any]) -> dict[str, Any]:
    """Those options of `from_pretrained` that say where the files are."""
    return {key: options[key] for key in _LOCATING if key in options}


class Source:
    """A model's origin: what an export must take over from it, and how the model differs from it.

    A trainer that loads a model by name notes the arguments in `model.load_options`.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        is_pretrained = hasattr(model, "can_generate")
        self._name = str(vars(model).get("name_or_path") or "") if is_pretrained else ""
        self._options: dict[str, Any] = vars(model).get("load_options", {})
        self._where = {"revision": loaded_revision(model)} | locating(self._options)
        if Path(self._name).is_dir() and self._name:
            self._name = str(Path(self._name).absolute())

    def _file(self, file: str, download: bool = False) -> Path | None:
        """What the model was loaded from is in the cache. Only other files need the network."""
        where = self._where if download else self._where | {"local_files_only": True}
        return find_file(self._name, file, where) if self._name else None

    @functools.cached_property
    def _config_json(self) -> dict[str, Any]:
        file = self._file("config.json")
        return json.loads(file.read_bytes()) if file else {}

    @functools.cached_property
    def _config(self) -> Any:
        cls = type(self._model.config)
        stored, _ = cls.get_config_dict(self._file("config.json"))
        return cls.from_dict(stored["text_config"] if self.has_other_parts else stored)

    # What adapters on this source would not give

    def as_base_of_adapters(self) -> dict[str, Any]:
        """Entries of peft's config by which the base is found, from any working directory."""
        if not self._name:
            return {}
        revision = {"revision": self._options["revision"]} if "revision" in self._options else {}
        return {"base_model_name_or_path": self._name} | revision

    def changed_settings(self) -> dict[str, Any]:
        """What the trainer set in the model's config. A model that was passed in is its user's."""
        if not self._options or not self._config_json:
            return {}
        ours, theirs = self._model.config, self._config
        # A classifier finds each row's last token by the padding.
        keys = [*self._options, *([] if self._model.can_generate() else ["pad_token_id"])]
        changed = {
            key: getattr(ours, key)
            for key in keys
            if key not in _NOT_SETTINGS and getattr(ours, key, None) != getattr(theirs, key, None)
        }
        return changed | {key: self._options[key] for key in ["subfolder"] if key in self._options}

    def beyond_adapters(self) -> str | None:
        """What a loader would miss that takes this source and adds adapters to it."""
        if vars(self._model).get("has_merged_adapters"):
            return "the earlier adapters that were merged into the model"
        if settings := self.changed_settings():
            return f"the model's {' and '.join(settings)}"
        ours = getattr(getattr(self._model, "generation_config", None), "eos_token_id", None)
        if self._config_json and not _as_set(ours) <= self._stop_tokens():
            return "the tokens at which the model stops"
        return None

    def _stop_tokens(self) -> set[int]:
        if file := self._file("generation_config.json"):
            return _as_set(json.loads(file.read_bytes()).get("eos_token_id"))
        return _as_set(getattr(self._model.config.get_text_config(), "eos_token_id", None))

    # What an export takes over

    @functools.cached_property
    def processor_files(self) -> dict[str, bytes]:
        """The files that say how to prepare images or sound for the model."""
        if not self._config_json:
            return {}
        takes_more = self.has_other_parts or self._model.config.sub_configs
        takes_more = takes_more or self._model.main_input_name != "input_ids"
        files = {name: self._file(name, download=bool(takes_more)) for name in _PROCESSOR_FILES}
        return {name: file.read_bytes() for name, file in files.items() if file}

    def tokenizer(self) -> Any:
        """The source's own, if it is at hand."""
        if self._file("tokenizer_config.json"):
            from transformers import AutoTokenizer

            with contextlib.suppress(OSError, ValueError, ImportError):
                where = self._where | {"local_files_only": True}
                return AutoTokenizer.from_pretrained(self._name, trust_remote_code=False, **where)
        return None

    @property
    def has_other_parts(self) -> bool:
        """Whether this is only the language model of a source with, say, a vision tower."""
        if not self._config_json.get("text_config") or not self._model.can_generate():
            return False
        return "text_config" not in self._model.config.sub_configs

    @functools.cached_property
    def weights(self) -> dict[str, Tensor]:
        """The tensors of its files, which are mapped and not read."""
        names = ["model.safetensors"]
        if index := self._file("model.safetensors.index.json"):
            names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        files = filter(None, map(self._file, names))
        return {name: tensor for file in files for name, tensor in load_file(file).items()}

    def whole_config(self, text_config: dict[str, Any]) -> dict[str, Any]:
        """The source's config.json, with the trained language model's in its place."""
        whole = {k: v for k, v in self._config_json.items() if k not in _NOT_SETTINGS}
        shared = ["dtype", *(whole.keys() & {"tie_word_embeddings"})]
        whole |= {key: text_config[key] for key in shared if key in text_config}
        whole["text_config"] = {k: v for k, v in text_config.items() if k != "architectures"}
        return whole


def _as_set(tokens: Any) -> set[int]:
    return {tokens} if isinstance(tokens, int) else set(tokens or ())
