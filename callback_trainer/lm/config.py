"""The keys that all language tasks share. docs/language-models.md explains them."""

import glob
import os
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from ..config.schema import Rate, TrainerConfig
from ..config.settings import Settings, recipe_folder
from ..config.yaml_files import parse_yaml

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def _existing(name: Any, info: ValidationInfo) -> Any:
    """The absolute path, if `name` is beside the recipe or in the working directory."""
    if isinstance(name, str | Path) and name:
        for path in (recipe_folder(info) / os.path.expanduser(name), Path(name)):
            if os.path.exists(path):  # unlike Path.exists, it takes any text
                return str(path.absolute())
    return name


class DatasetSplit(Settings):
    """One split of a data set that `datasets` loads."""

    dataset: str
    """A name on the Hugging Face Hub, or a folder."""
    split: str = "train"
    """For a data set on the Hub it may be a slice, such as `train[:1000]`."""
    subset: str | None = None
    """Which of the data set's configurations, if it has several."""
    revision: str | None = None
    """A branch, tag or commit."""


Source = Path | DatasetSplit


class WeightedSource(Settings):
    """One of several sources of training data that are mixed."""

    path: Source | list[Source]
    """Whatever `train_file` could be alone."""
    weight: Annotated[float, Field(gt=0, allow_inf_nan=False)]
    """Its share of the examples, relative to the other weights."""


def _sources(value: Any, info: ValidationInfo) -> list[Source]:
    if isinstance(value, list | tuple):
        return [source for item in value for source in _sources(item, info)]
    if isinstance(value, DatasetSplit):
        return [value]
    if _has_weight(value):
        raise ValueError("Weights are for the items of the list in train_file.")
    if isinstance(value, dict) and value.keys() == {"path"}:
        return _sources(value["path"], info)
    if isinstance(value, dict) and "dataset" not in value:
        raise ValueError(f"A source is {{path: FILE}} or {{dataset: NAME}}, not one of {[*value]}.")
    if isinstance(value, dict):
        found = {"dataset": _existing(value["dataset"], info)}
        return [DatasetSplit.model_validate(value | found)]
    if not isinstance(value, str | os.PathLike):
        raise ValueError(f"Use a path, a list of them, or {{dataset: NAME}}, not {value!r}.")
    name = os.path.expanduser(_existing(Path(value), info))
    if os.path.exists(name) or not glob.has_magic(name):
        return [Path(name).absolute()]
    for folder in (recipe_folder(info), Path()):
        if matches := sorted(glob.glob(name, root_dir=folder, recursive=True)):
            return [(folder / match).absolute() for match in matches]
    raise ValueError(f"No file matches {name}.")


def _has_weight(value: Any) -> bool:
    return isinstance(value, WeightedSource) or (isinstance(value, dict) and "weight" in value)


def _parsed(value: Any, info: ValidationInfo) -> Any:
    """A list or a mapping, if that is what was typed on the command line."""
    text = str(value) if isinstance(value, str | os.PathLike) else ""
    if text[:1] + text[-1:] in ("[]", "{}") and not os.path.exists(_existing(value, info)):
        return parse_yaml(text, str(info.field_name))[0]
    return value


def _one_or_more(value: Any, info: ValidationInfo) -> Source | list[Source]:
    sources = _sources(value, info)
    if not sources:
        raise ValueError("The list is empty. Name at least one file.")
    return sources[0] if len(sources) == 1 else sources


def _weighted(item: Any, info: ValidationInfo) -> WeightedSource:
    if not _has_weight(item):
        raise ValueError("Give every source a weight, as in {path: a.jsonl, weight: 3}, or none.")
    where = dict(item)
    weight = where.pop("weight")
    return WeightedSource(path=_one_or_more(where, info), weight=weight)


def _find_train_data(value: Any, info: ValidationInfo) -> Any:
    value = _parsed(value, info)
    items = value if isinstance(value, list | tuple) else [value]
    if any(map(_has_weight, items)):
        mixed = [_weighted(item, info) for item in items]
        return mixed if len(mixed) > 1 else mixed[0].path
    return None if value is None else _one_or_more(value, info)


def _find_eval_data(value: Any, info: ValidationInfo) -> Any:
    value = _parsed(value, info)
    if isinstance(value, dict) and value and value.keys().isdisjoint({"dataset", "path"}):
        return {name: _one_or_more(sources, info) for name, sources in value.items()}
    return None if value is None else _one_or_more(value, info)


def _dtype_name(value: Any) -> str:
    name = str(value).lower().removeprefix("torch.")
    return _DTYPES.get(name, name)


def _check_model_options(options: dict[str, Any]) -> dict[str, Any]:
    remedies = {
        "dtype": "Set the key `dtype` beside model_options.",
        "torch_dtype": "Set the key `dtype` beside model_options.",
        "device_map": "The trainer places the model: set `device` or `strategy`.",
    }
    for key, remedy in remedies.items():
        if key in options:
            raise ValueError(f"Remove {key}. {remedy}")
    return options


Sources = Source | list[Source]
TrainData = Annotated[Sources | list[WeightedSource] | None, BeforeValidator(_find_train_data)]
EvalData = Annotated[Sources | dict[str, Sources] | None, BeforeValidator(_find_eval_data)]

Omission = Literal["system", "tools", "reasoning", "earlier_reasoning"]


class LMConfig(TrainerConfig):
    """The settings that all language tasks share."""

    model: str
    """A name on the Hugging Face Hub, or a folder."""
    dtype: Annotated[
        Literal["float32", "bfloat16", "float16", "auto"], BeforeValidator(_dtype_name)
    ] = "float32"
    """The type of the weights. `auto` is the one that they were saved in."""
    model_options: Annotated[dict[str, Any], AfterValidator(_check_model_options)] = {}
    """Passed to `from_pretrained`, such as `attn_implementation` or `revision`."""
    chat_template: Annotated[str | None, BeforeValidator(_existing)] = None
    """In place of the tokenizer's: a Jinja file, its text, or the model to take it from."""
    added_tokens: list[Annotated[str, Field(min_length=1)]] = []
    """Texts that become one token each."""

    train_file: TrainData = None
    """A file, a glob, a folder, `{dataset: NAME}`, or a list of those, each with any `weight`."""
    mix_until: Literal["longest", "shortest"] = "longest"
    """Which of the weighted sources ends an epoch when it has been read to its end."""
    streaming: bool | None = None
    """Tokenise the training rows as they come. Unset, only a stream in `train_data` is."""
    eval_file: EvalData = None
    """Like `train_file` without weights, or a mapping of names to such sets."""
    eval_share: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The share of the training rows to hold out."""
    eval_split: Literal["content", "random", "even"] | None = None
    """How `eval_share` picks its rows. Unset, it is `content`, or what a resumed run had."""
    ignore_columns: list[str] = []
    """Columns to leave unread, although their names suggest that they matter."""
    template_may_omit: list[Omission] | None = None
    """What the chat template may leave out: `system`, `tools`, `reasoning`, `earlier_reasoning`."""
    max_length: Annotated[int, Field(ge=2)] | None = None
    """In tokens. Longer rows are cut. Unset, no row is cut, unless a resumed run did so."""
    packing: bool = False
    """Fill each sequence with several rows, which do not see each other."""
    join_texts: bool | None = None
    """Join `text` rows into full sequences, in which they do see each other."""

    activation_checkpointing: bool = False
    """Use less memory and more time, by computing activations again in the backward pass."""
    lean_loss: bool = True
    """Compute the model's loss without padding and without holding all the logits."""
    learning_rate: Rate = 5e-5
    """The optimizer's learning rate."""
    export_at_end: bool = True
    """Whether the run ends with an export."""

    fixed_keys = TrainerConfig.fixed_keys | (
        {"model", "dtype", "model_options", "chat_template", "added_tokens", "train_file"}
        | {"eval_file", "eval_share", "eval_split", "ignore_columns", "template_may_omit"}
        | {"max_length", "packing", "join_texts", "activation_checkpointing", "lean_loss"}
        | {"mix_until", "streaming"}
    )
    # The run's identity compares the model and the tokens themselves, wherever they were read from.
    neutral_keys = TrainerConfig.neutral_keys | (
        {"model", "chat_template", "train_file", "eval_file", "ignore_columns", "template_may_omit"}
        | {"activation_checkpointing", "lean_loss"}
    )

    @classmethod
    def types_of(cls, key: str) -> set[Any]:
        # So that a file's name on the command line stays text: *.jsonl is not valid YAML.
        return {Path} if key in ("train_file", "eval_file") else super().types_of(key)

    @field_validator("model", mode="before")
    @classmethod
    def _find_folder(cls, name: Any, info: ValidationInfo) -> Any:
        found = _existing(name, info)
        return found if isinstance(found, str) and os.path.isdir(found) else name

    @model_validator(mode="after")
    def _one_source_of_evaluation(self) -> "LMConfig":
        if self.eval_file and self.eval_share:
            raise ValueError("Set eval_file or eval_share, not both.")
        return self

    @model_validator(mode="after")
    def _one_way_to_fill_sequences(self) -> "LMConfig":
        if self.packing and self.join_texts:
            raise ValueError("Set packing or join_texts, not both.")
        return self
