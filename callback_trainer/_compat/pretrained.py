"""How transformers and peft lay a model out, in memory and in its files."""

from typing import Any

from torch import Tensor

from . import find, require


def in_file_layout(model: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """The weights under the names and in the shapes of the files that the model came from."""
    path = "transformers.core_model_loading:revert_weight_conversion"
    return dict(require(path, "An export in slices")(model, weights))


def declared_ties(model: Any) -> dict[str, str]:
    """For each weight that `from_pretrained` ties to another, the name of that other."""
    return dict(getattr(model, "all_tied_weights_keys", None) or {})


def never_saved(model: Any) -> set[str]:
    """The weights that `save_pretrained` leaves out, since the constructor computes them."""
    return set(getattr(model, "_keys_to_ignore_on_save", None) or ())


def loaded_revision(model: Any) -> str | None:
    """The commit on the Hub that the model was loaded from, if it is known."""
    return getattr(getattr(model, "config", None), "_commit_hash", None)


def saves_only_adapters(model: Any) -> bool:
    """Whether transformers' own `add_adapter` or `load_adapter` gave the model adapters."""
    return bool(getattr(model, "_hf_peft_config_loaded", False))


def names_as_peft_loads(model: Any, adapter: str, saved: dict[str, Tensor]) -> set[str]:
    """The names of saved adapters after peft's loader has applied its rules for older layouts."""
    module = "peft.utils.transformers_weight_conversion"
    convert = find(f"{module}:convert_peft_adapter_state_dict_for_transformers")
    return set(convert(model, model.peft_config[adapter], saved, adapter) if convert else saved)


def is_adapter_layer(module: Any) -> bool:
    """Whether peft has put this module in the place of one of the model's own."""
    paths = ("peft.tuners.tuners_utils:BaseTunerLayer", "peft.utils.other:AuxiliaryTrainingWrapper")
    return isinstance(module, tuple(require(path, "Merging adapters") for path in paths))
