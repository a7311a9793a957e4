"""Encoded rows in the run folder, so that a run tokenises them once.

An entry is named by a digest of all that encoding depends on: the very rows, as callbacks left
them, the tokenizer, and the code. So an entry is never stale; at worst nothing asks for it again.
"""

import contextlib
import hashlib
import itertools
import json
import os
import re
import secrets
import zipfile
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from ..model import transformers
from .tokenize import Encoder, Example, Findings

Encoded = tuple[list[Example], Findings]
_ENTRY = re.compile(r"[0-9a-f]{32}\.npz")
_READ_COLUMNS = (
    *("text", "prompt", "completion", "messages", "tools", "chat_template_kwargs", "instruction"),
    *("output", "input_ids", "labels", "attention_mask", "completion_mask", "assistant_masks"),
)


def encode(tokenizer: Any, stops: Collection[int], rows: Sequence[Mapping[str, Any]]) -> Encoded:
    encoder = Encoder(tokenizer, stops)
    return encoder.encode(rows), encoder.findings


class TokenCache:
    def __init__(self, folder: Path, tokenizer: Any) -> None:
        self._folder, self._tokenizer = folder, tokenizer
        self._used: set[str] = set()
        # Only a tokenizer of the `tokenizers` library can say all that it does.
        backend = getattr(tokenizer, "backend_tokenizer", None)
        self._digest = None
        with contextlib.suppress(Exception):  # nor can one with parts that are written in Python
            self._digest = hashlib.blake2b(backend.to_str().encode(), digest_size=16)  # type: ignore[union-attr]
            self._digest.update(transformers().__version__.encode())
            for file in sorted(Path(__file__).parents[1].rglob("*.py")):
                self._digest.update(file.read_bytes())

    def encode(
        self, tokenizer: Any, stops: Collection[int], rows: Sequence[Mapping[str, Any]]
    ) -> Encoded:
        name = self._name(stops, rows) if tokenizer is self._tokenizer else None
        if name is None:
            return encode(tokenizer, stops, rows)
        self._used.add(name)
        file = self._folder / name
        if found := _read(file):
            return found
        with contextlib.ExitStack() as held:
            with contextlib.suppress(OSError, NotImplementedError):  # it only saves time
                self._folder.mkdir(parents=True, exist_ok=True)
                held.enter_context(FileLock(self._folder / "lock"))
            if found := _read(file):  # another process was quicker
                return found
            encoded = encode(tokenizer, stops, rows)
            _write(file, *encoded)
            return encoded

    def _name(self, stops: Collection[int], rows: Sequence[Mapping[str, Any]]) -> str | None:
        tokenizer = self._tokenizer
        if self._digest is None:
            return None
        # A callback may change these between one list of rows and the next.
        switches = {k: v for k, v in vars(tokenizer).items() if isinstance(v, bool | str)}
        switches.pop("name_or_path", None)
        settings = [switches, tokenizer.chat_template, tokenizer.special_tokens_map]
        settings += [type(tokenizer).__qualname__, len(tokenizer), sorted(stops)]
        columns = [{key: row[key] for key in _READ_COLUMNS if key in row} for row in rows]
        try:
            described = json.dumps([settings, columns])
        except (TypeError, ValueError):  # objects that a callback put there
            return None
        digest = self._digest.copy()
        digest.update(described.encode())
        return f"{digest.hexdigest()}.npz"

    def remove_unused(self) -> None:
        for file in self._folder.glob("*.npz"):
            if _ENTRY.fullmatch(file.name) and file.name not in self._used:
                with contextlib.suppress(OSError):
                    file.unlink()


def _write(file: Path, examples: list[Example], findings: Findings) -> None:
    def joined(lists: Any) -> Any:
        return np.fromiter(itertools.chain.from_iterable(lists), np.int32)

    partial = file.with_name(f".{secrets.token_hex(8)}.npz")
    with contextlib.suppress(OSError):
        try:
            np.savez(
                partial,
                input_ids=joined(example.input_ids for example in examples),
                labels=joined(example.labels for example in examples),
                lengths=[len(example.input_ids) for example in examples],
                pack=[example.pack for example in examples],
                stops=sorted(findings.stops),
                left_out=list(findings.left_out.elements()),
            )
            os.replace(partial, file)
        finally:
            partial.unlink(missing_ok=True)


def _read(file: Path) -> Encoded | None:
    try:
        with file.open("rb") as raw, np.load(raw) as stored:  # zip has checksums
            entry = {key: stored[key].tolist() for key in stored}
    except (OSError, ValueError, EOFError, zipfile.BadZipFile):
        return None
    bounds = itertools.pairwise(itertools.accumulate(entry["lengths"], initial=0))
    examples = [
        Example(entry["input_ids"][start:end], entry["labels"][start:end], pack)
        for (start, end), pack in zip(bounds, entry["pack"], strict=True)
    ]
    return examples, Findings(set(entry["stops"]), Counter(entry["left_out"]))
