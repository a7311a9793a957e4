"""`callback-trainer preview`: a recipe's examples as the model sees them."""

import argparse
import itertools
import re
import statistics
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from ..config.errors import ConfigError
from ..config.recipes import Recipe, config_class_of
from ..core.errors import printable
from ..data.batches import IGNORED_LABEL
from ..data.combinations import datasets_in
from ..lm.data.stored_run import settle_from_stored_run
from ..lm.trainer import LMTrainer

_OPEN, _CLOSE = "[[", "]]"


class _BeforeTheModel(Exception):
    """Ends the building of the trainer, before its model loads. It carries the trainer."""


def preview(arguments: argparse.Namespace) -> None:
    recipe = Recipe.read(arguments.recipe, arguments.overrides)
    cls = recipe.trainer_class()
    if not issubclass(cls, LMTrainer):
        raise ConfigError(f"preview is for language tasks, such as causal-lm, not {cls.__name__}.")
    if arguments.examples < 0:
        raise ConfigError(f"--examples takes a count, not {arguments.examples}.")
    config: Any = recipe.config(config_class_of(cls))
    if config.output_dir is not None:
        settle_from_stored_run(config, config.output_dir, cls.row_forms)

    other_columns: dict[str, None] = {}

    def note_columns(trainer: LMTrainer, rows: Iterable[Any]) -> Iterator[Any]:
        def noted(row: Any) -> Any:
            other_columns.update(dict.fromkeys(getattr(row, "other_columns", ())))
            return row

        return map(noted, rows)

    def stop(trainer: LMTrainer) -> None:
        raise _BeforeTheModel(trainer)

    # Windows cannot remove the token files while they are mapped.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        config.output_dir, config.device = scratch, "cpu"
        try:
            cls(config, callbacks=[("pre-process-data", note_columns), ("pre-create-model", stop)])
        except _BeforeTheModel as stopped:
            (trainer,) = stopped.args
        _show(trainer, arguments.examples)
    if other_columns:
        print(printable(f"Columns that are not tokenised: {', '.join(other_columns)}"))


def _show(trainer: LMTrainer, count: int) -> None:
    train, evaluated = trainer.create_data("train"), trainer.create_data("eval")
    if train is None:
        raise ConfigError("There is no data to preview. Set train_file.")
    sources = datasets_in(train)
    names = [f", source {n}" if len(sources) > 1 else "" for n in range(1, len(sources) + 1)]
    print(f"What is learnt stands between {_OPEN} and {_CLOSE}.")
    for name, source in zip(names, sources, strict=True):
        for title, example in _sequences(source, count):
            size = f"{len(example['input_ids']):,} tokens, {_learnt(example):,} learnt"
            print(f"\n--- {title}{name}: {size}")
            print(_marked(trainer.tokenizer, example))
    print()
    for name, source in zip(names, sources, strict=True):
        print(f"train{name}: {_lengths(source)}")
    for name, dataset in (evaluated if isinstance(evaluated, dict) else {"": evaluated}).items():
        if dataset is not None:
            print(printable(f"eval {name}".rstrip() + f": {_lengths(dataset)}"))


def _sequences(dataset: Any, count: int | None = None) -> Iterator[tuple[str, Mapping[str, Any]]]:
    for number, item in enumerate(itertools.islice(dataset, count), 1):
        if isinstance(item, Mapping):
            yield f"example {number}", item
        else:
            for side, example in zip(("chosen", "rejected"), item, strict=False):
                yield f"example {number}, {side}", example


def _counts(example: Mapping[str, Any]) -> list[bool]:
    """For each token, whether it is learnt. Nothing predicts the first."""
    labels = torch.as_tensor(example.get("labels", example["input_ids"]))
    return [False, *(labels[1:] != IGNORED_LABEL).tolist()]


def _learnt(example: Mapping[str, Any]) -> int:
    return sum(_counts(example))


def _marked(tokenizer: Any, example: Mapping[str, Any]) -> str:
    ids = torch.as_tensor(example["input_ids"]).tolist()
    pieces, end, shown = [], 0, 0
    for is_learnt, group in itertools.groupby(_counts(example)):
        end += len(list(group))
        # From the start each time, as a piece alone may lose its leading space.
        text = tokenizer.decode(ids[:end], clean_up_tokenization_spaces=False)
        text = text if end == len(ids) else text.rstrip("\ufffd")  # half of a character
        pieces.append(f"{_OPEN}{text[shown:]}{_CLOSE}" if is_learnt else text[shown:])
        shown = len(text)
    text = "".join(pieces)
    if example.get("images"):  # an image's token stands hundreds of times in a row
        text = re.sub(r"(<[^<>\s]+>)\1{3,}", lambda run: f"{run[1]}x{run[0].count(run[1])}", text)
    return printable(text)


def _lengths(dataset: Any) -> str:
    if not hasattr(dataset, "__len__"):
        return "a stream, which has not been counted"
    sizes = [(len(example["input_ids"]), _learnt(example)) for _, example in _sequences(dataset)]
    lengths, learnt = zip(*sizes, strict=True)
    return (
        f"{len(lengths):,} sequences of {min(lengths):,} to {max(lengths):,} tokens (median "
        f"{statistics.median_low(lengths):,}); {sum(learnt):,} of {sum(lengths):,} are learnt"
    )
