"""A run's tokens on disk: one file for each dataset, which all processes map.

A file holds a dataset's examples, whole and in order, as pairs of token and label. Its name starts
with the digest of its content, so processes and later starts that make the same tokens share it.
Beside it stands an index that says which rows gave which stretch of it, so that those rows need not
be tokenised again.
"""

import contextlib
import hashlib
import itertools
import json
import re
import secrets
import shutil
import struct
import tempfile
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from filelock import FileLock, Timeout

from .cells import DataError
from .tokenize import Encoded, Example

PAIR = np.dtype(("<i4", 2))
_OUR_FILES = re.compile(r"[0-9a-f]{32}(-[0-9a-f]{8})?\.\w+")


def as_pairs(example: Sequence[Any]) -> Any:
    """An array with a row of token and label for each position."""
    ids, labels = example[:2]
    if len(ids) != len(labels):
        raise DataError(f"An example has {len(ids):,} input_ids, but {len(labels):,} labels.")
    packed = struct.pack(f"<{2 * len(ids)}i", *ids, *labels)  # far faster than numpy on lists
    return np.frombuffer(packed, PAIR.base).reshape(2, -1).T


def new_digest(data: bytes = b"") -> Any:
    return hashlib.blake2b(data, digest_size=16)


class _Stretch(NamedTuple):
    """Where in a file the examples of one list of rows are."""

    offset: int
    lengths: list[int]
    pack: list[bool]
    stops: list[int]
    checksum: str
    """Of the examples as they were encoded. A callback may have changed those in the file."""


class TokenStore:
    """The folder that holds the token files. Without a `folder` it is a temporary one."""

    def __init__(self, folder: Path | None = None) -> None:
        if folder is None:
            folder = Path(tempfile.mkdtemp())
            weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        self.folder = folder.absolute()
        self.in_use: set[str] = set()
        """The names, without suffix, of the files that this process has needed."""
        self._draft: _PendingFile | None = None

    def write(self, arrays: Iterable[Any]) -> Path:
        """The file that holds these arrays of pairs."""
        with contextlib.ExitStack() as until_done:
            scratch = until_done.enter_context(tempfile.TemporaryFile())
            draft = self._draft = _PendingFile(self.folder, scratch, until_done)
            try:
                for pairs in arrays:
                    draft.append(pairs.tobytes())
            finally:
                self._draft = None
            try:
                file = draft.publish()
            except OSError as error:
                raise _cannot_write(error, self.folder, "output_dir") from error
        self.in_use.add(file.stem)
        return file

    def encode_once(self, key: Callable[[], str | None], encode: Callable[[], Encoded]) -> Encoded:
        """What `encode` gives, from a file if that is known. `key` names all that it depends on."""
        name = key() if self._draft else None
        return self._draft.encode_once(name, encode) if self._draft and name else encode()

    def remove_all_but(self, names: Collection[str]) -> None:
        for file in self.folder.glob("*"):
            if _OUR_FILES.fullmatch(file.name) and file.stem not in names:
                with contextlib.suppress(OSError):
                    file.unlink()


def _cannot_write(error: OSError, folder: object, setting: str) -> DataError:
    return DataError(
        f"Cannot write the tokens to {folder}: {error.strerror}. Set {setting} to another folder."
    )


class _PendingFile:
    """A token file in the making. It stays on this machine unless the folder lacks its like."""

    def __init__(self, folder: Path, scratch: IO[bytes], until_done: contextlib.ExitStack) -> None:
        self._folder, self._scratch, self._until_done = folder, scratch, until_done
        self.digest, self._size = new_digest(), 0
        self._stored = _read_indexes(folder)
        self._index: dict[str, _Stretch] = {}
        self._awaited: dict[bytes, tuple[str, _Stretch]] = {}  # by their first example
        self._has_encoded = False

    def append(self, data: bytes) -> None:
        if data in self._awaited:
            key, stretch = self._awaited.pop(data)
            self._index[key] = stretch._replace(offset=self._size)
        self.digest.update(data)
        self._size += len(data)
        try:
            self._scratch.write(data)
        except OSError as error:
            raise _cannot_write(error, tempfile.gettempdir(), "TMPDIR") from error

    def encode_once(self, key: str, encode: Callable[[], Encoded]) -> Encoded:
        found = self._recall(key)
        if found is None and not self._has_encoded:
            self._take_turn()
            self._stored = _read_indexes(self._folder)
            found = self._recall(key)
        if found is None:
            self._has_encoded, encoded = True, encode()
            data = b"".join(as_pairs(example).tobytes() for example in encoded.examples)
            found = encoded, new_digest(data).hexdigest()
        (examples, stops), checksum = found
        lengths, pack = [len(e.input_ids) for e in examples], [e.pack for e in examples]
        # Its place is known once it arrives: a dataset may hold examples back, or drop them.
        first = next((as_pairs(e).tobytes() for e in examples if e.input_ids), b"")
        self._awaited[first] = key, _Stretch(0, lengths, pack, sorted(stops), checksum)
        return found[0]

    def _take_turn(self) -> None:
        """Either be the process that tokenises, or wait until that one has finished."""
        # Never a marker file in place of a lock: one that a killed job left would block for good.
        lock = FileLock(self._folder / "lock", fallback_to_soft=False)
        with contextlib.suppress(OSError, NotImplementedError):  # the lock only saves time
            self._folder.mkdir(parents=True, exist_ok=True)
            try:
                self._until_done.enter_context(lock.acquire(blocking=False))
            except Timeout:
                lock.acquire()
                lock.release()

    def _recall(self, key: str) -> tuple[Encoded, str] | None:
        for file, stretch in self._stored.get(key, ()):
            with contextlib.suppress(OSError), file.open("rb") as stored:
                stored.seek(stretch.offset)
                data = stored.read(sum(stretch.lengths) * PAIR.itemsize)
                if new_digest(data).hexdigest() == stretch.checksum:
                    ids, labels = np.frombuffer(data, PAIR).T.tolist()
                    bounds = itertools.pairwise(itertools.accumulate(stretch.lengths, initial=0))
                    examples = [
                        Example(ids[start:end], labels[start:end], pack)
                        for (start, end), pack in zip(bounds, stretch.pack, strict=True)
                    ]
                    return Encoded(examples, set(stretch.stops)), stretch.checksum
        return None

    def publish(self) -> Path:
        digest = self.digest.hexdigest()
        self._folder.mkdir(parents=True, exist_ok=True)
        file = next((f for f in self._folder.glob(f"{digest}-*.tokens") if _has(f, digest)), None)
        if file is None:
            # A name of its own, since to replace a file that another machine maps would crash it.
            file = self._folder / f"{digest}-{secrets.token_hex(4)}.tokens"
            self._scratch.seek(0)
            with file.open("wb") as copy:
                shutil.copyfileobj(self._scratch, copy)
        if self._has_encoded or not file.with_suffix(".json").exists():
            file.with_suffix(".json").write_text(json.dumps(self._index))
        return file


def _has(file: Path, digest: str) -> bool:
    """False for a file that is damaged, or that a process has not finished writing."""
    found = new_digest()
    with contextlib.suppress(OSError), file.open("rb") as stored:
        while block := stored.read(1 << 20):
            found.update(block)
        return bool(found.hexdigest() == digest)
    return False


def _read_indexes(folder: Path) -> dict[str, list[tuple[Path, _Stretch]]]:
    found: dict[str, list[tuple[Path, _Stretch]]] = {}
    for index in folder.glob("*.json"):
        with contextlib.suppress(OSError, ValueError, TypeError):
            for key, stretch in dict(json.loads(index.read_text())).items():
                found.setdefault(key, []).append((index.with_suffix(".tokens"), _Stretch(*stretch)))
    return found
