"""The stock `tokenize` stage: it encodes the rows whose tokens the run's folder does not hold."""

import contextlib
import functools
import json
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..model import transformers
from .token_store import TokenStore, new_digest
from .tokenize import READ_COLUMNS, Encoded, RowEncoder


class CachedEncoder:
    """Encodes rows through `store`, under a key for the rows, the tokenizer and this code."""

    def __init__(
        self, store: TokenStore, stops: Collection[int], may_omit: Collection[str]
    ) -> None:
        self._store, self._stops, self._may_omit = store, stops, may_omit
        self._current: _Setup | None = None

    def encode(self, tokenizer: Any, rows: Sequence[Mapping[str, Any]]) -> Encoded:
        # A callback may change the tokenizer between one list of rows and the next.
        settings, setup = _settings_of(tokenizer), self._current
        if setup is None or setup.tokenizer is not tokenizer or setup.settings != settings:
            setup = self._current = _Setup(tokenizer, settings, self._stops, self._may_omit)
        return self._store.encode_once(lambda: setup.key(rows), lambda: setup.encoder.encode(rows))


class _Setup:
    """A tokenizer in one state, with its encoder."""

    def __init__(
        self, tokenizer: Any, settings: str, stops: Collection[int], may_omit: Collection[str]
    ) -> None:
        self.tokenizer, self.settings = tokenizer, settings
        self._options = sorted(stops), sorted(may_omit)
        self.encoder = RowEncoder(tokenizer, stops, may_omit)

    def key(self, rows: Sequence[Mapping[str, Any]]) -> str | None:
        """`None` if the rows or the tokenizer hold objects that cannot be described."""
        with contextlib.suppress(TypeError, ValueError):
            if self._digest is not None:
                return str(new_digest(self._digest + describe_rows(rows)).hexdigest())
        return None

    @functools.cached_property
    def _digest(self) -> bytes | None:
        try:
            digest = new_digest(self.tokenizer.backend_tokenizer.to_str().encode())
        except Exception:  # the tokenizer, or a part of it, is written in Python
            return None
        digest.update(repr([self.settings, self._options, transformers().__version__]).encode())
        for file in sorted(Path(__file__).parent.rglob("*.py")):
            digest.update(file.read_bytes())
        return bytes(digest.digest())


def describe_rows(rows: Sequence[Mapping[str, Any]], **options: Any) -> bytes:
    """All of the rows that their tokens depend on. `options` are for `json.dumps`."""
    columns = [{key: row[key] for key in READ_COLUMNS if key in row} for row in rows]
    return json.dumps(columns, **options).encode()


def _settings_of(tokenizer: Any) -> str:
    switches = {key: value for key, value in vars(tokenizer).items() if type(value) in (bool, str)}
    switches.pop("name_or_path", None)
    tokens = tokenizer.special_tokens_map, len(tokenizer.get_added_vocab())
    return repr([type(tokenizer).__qualname__, switches, tokenizer.chat_template, tokens])
