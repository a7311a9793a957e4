"""The tokenizer or processor that made a run's batches."""

import functools
import inspect
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import nn

from ..config.errors import ConfigError
from .source import Source


def save_preprocessors(folder: Path, tokenizer: Any, loader: Any, source: Source) -> None:
    """The trainer's `tokenizer`, else those that the loader uses, else the source's."""
    found = [tokenizer] if hasattr(tokenizer, "save_pretrained") else _used_by(loader)
    if not any(_is_tokenizer(getattr(each, "tokenizer", each)) for each in found):
        found += filter(None, [source.tokenizer()])
    for each in found:
        each.save_pretrained(folder)
    if all(map(_is_tokenizer, found)):
        for name, content in source.processor_files.items():
            # A processor would prefer its old template to the one that the tokenizer has saved.
            if name != "chat_template.json" or not (folder / "chat_template.jinja").exists():
                (folder / name).write_bytes(content)
    # A processor that was built around the tokenizer may have other settings than the source's.
    for each in filter(_is_preprocessor, _held_by(getattr(loader, "collate_fn", None))):
        if tokenizer is not None and getattr(each, "tokenizer", None) is tokenizer:
            each.save_pretrained(folder)


def _used_by(loader: Any) -> list[Any]:
    for user in (getattr(loader, "collate_fn", None), getattr(loader, "dataset", None)):
        found = list({id(each): each for each in _held_by(user) if _is_preprocessor(each)}.values())
        vocabularies = [each.get_vocab() for each in found if _is_tokenizer(each)]
        if any(vocabulary != vocabularies[0] for vocabulary in vocabularies):
            raise ConfigError(
                "The batches are made with several tokenizers, and an export holds one. Set "
                "trainer.tokenizer to the model's."
            )
        if found:
            return found
    return []


def _held_by(user: Any) -> Iterable[Any]:
    """The object itself, and what it refers to directly."""
    if isinstance(user, functools.partial):
        return [*_held_by(user.func), *user.args, *user.keywords.values()]
    if inspect.ismethod(user):
        return _held_by(user.__self__)
    if inspect.isfunction(user):
        reachable = inspect.getclosurevars(user)
        return [*reachable.nonlocals.values(), *reachable.globals.values()]
    return [user] if _is_preprocessor(user) else getattr(user, "__dict__", {}).values()


def _is_preprocessor(value: Any) -> bool:
    is_saved = hasattr(type(value), "save_pretrained")
    return is_saved and callable(value) and not isinstance(value, nn.Module)


def _is_tokenizer(value: Any) -> bool:
    return hasattr(value, "get_vocab")
