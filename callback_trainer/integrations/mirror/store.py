"""A run's copy in a store that fsspec reaches. It has the layout of a run folder.

It uses only fsspec's calls for single files, since the others take `[` and `*` for a pattern.
"""

import contextlib
import functools
import itertools
import json
import posixpath
import re
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from ...checkpoint.errors import DamagedCheckpoint
from ...checkpoint.folders import FOLDERS, step_of
from ...checkpoint.manifest import MANIFEST, Manifest, parse_manifest
from ...config.errors import ConfigError
from ...config.imports import import_extra

_COMPANIONS = "companions.json"
"""In each copied folder: the names of the earlier ones that a run needs when it goes on there."""
_UNFINISHED = "unfinished"
"""In a folder while it is uploaded or removed. It tells an interruption from damage."""
_SET_ASIDE = "set-aside"


def check_url(url: str) -> None:
    """Refuse what can never work, without connecting."""
    fsspec = import_extra("fsspec", "mirror")
    for link in url.split("::"):
        protocol = link.partition("://")[0] if "://" in link else "file"
        try:
            fsspec.get_filesystem_class(protocol)
        except (ImportError, ValueError) as error:
            raise ConfigError(
                f"Mirror cannot use {protocol}:// ({error}). Check the URL, or install the "
                "package that fsspec has for it."
            ) from None


@dataclass
class Inventory:
    """The saved folders in a store, by names such as `checkpoints/step-5`."""

    whole: dict[str, Manifest] = field(default_factory=dict)
    """Those that have a manifest, and each of its files at the right size."""
    unfinished: list[str] = field(default_factory=list)
    """What is left of uploads and removals that were cut short."""
    damaged: list[str] = field(default_factory=list)
    """All others. They may hold the only copy of something, so they are never deleted."""


class RemoteRun:
    """The files under one URL. Names are relative to it, and nothing outside it is needed."""

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        if match := re.fullmatch(r"(s3a?://)([^/@:]+):(.*)@(.*)", url):  # s3fs would not read them
            url = match[1] + match[4]
            options = {"key": unquote(match[2]), "secret": unquote(match[3])} | options
        fsspec = import_extra("fsspec", "mirror")
        options = {"skip_instance_cache": True} | options
        self._connect = functools.partial(fsspec.core.url_to_fs, url, **options)
        self._files, root = self._connect()
        self._root = root.rstrip("/")
        # Disks and file servers have a rename of their own. Object stores copy and delete.
        has_own_move = type(self._files).mv is not fsspec.AbstractFileSystem.mv
        self._can_rename = has_own_move and not self._files.async_impl

    def is_at(self, folder: Path) -> bool:
        is_local = getattr(self._files, "local_file", False)
        return is_local and Path(self._root).resolve() == folder.resolve()

    def _path(self, *names: str) -> str:
        return "/".join([self._root, *filter(None, names)])

    # Reading

    def entries(self, folder: str = "") -> dict[str, dict[str, Any]]:
        """What is in a folder. fsspec's `find` and `exists` would take an outage for "nothing"."""
        path = self._path(folder)
        try:
            listed = self._list(path)
        except Exception:  # file servers close a connection that has been idle
            self._files = self._connect()[0]
            listed = self._list(path)
        inside = (entry for entry in listed if entry["name"].strip("/") != path.strip("/"))
        return {posixpath.basename(entry["name"].rstrip("/")): entry for entry in inside}

    def _list(self, path: str) -> list[dict[str, Any]]:
        self._files.invalidate_cache()
        try:
            return list(self._files.ls(path, detail=True))
        except FileNotFoundError:
            return []

    def _sizes(self, folder: str) -> dict[str, int | None]:
        """The files in a folder and below it."""
        sizes: dict[str, int | None] = {}
        for name, entry in self.entries(folder).items():
            if entry["type"] == "directory":
                below = self._sizes(f"{folder}/{name}")
                sizes |= {f"{name}/{file}": size for file, size in below.items()}
            else:
                sizes[name] = entry.get("size")
        return sizes

    def inventory(self) -> Inventory:
        found = Inventory()
        names = [f"{parent}/{name}" for parent in FOLDERS.values() for name in self.entries(parent)]
        for name in (name for name in names if step_of(name) is not None):
            sizes = self._sizes(name)
            if manifest := self._manifest_if_whole(name, sizes):
                found.whole[name] = manifest
            elif _UNFINISHED in sizes or not sizes:
                found.unfinished.append(name)
            else:
                found.damaged.append(name)
        return found

    def _manifest_if_whole(self, name: str, sizes: dict[str, int | None]) -> Manifest | None:
        if MANIFEST not in sizes:
            return None
        try:
            manifest = parse_manifest(self._read(name, MANIFEST), f"{name}/{MANIFEST}")
        except DamagedCheckpoint:
            return None
        files = manifest.files.items()
        is_whole = all(sizes.get(file, -1) in (None, listed["bytes"]) for file, listed in files)
        return manifest if is_whole else None

    def companions(self, name: str) -> list[str]:
        try:
            return [str(other) for other in json.loads(self.read(f"{name}/{_COMPANIONS}") or b"")]
        except (ValueError, TypeError):
            return []

    def read(self, name: str) -> bytes | None:
        """`None` if there is no such file. S3 may answer "access denied" if asked for one."""
        folder, file = posixpath.split(name)
        return self._read(name) if file in self.entries(folder) else None

    def _read(self, *names: str) -> bytes:
        return bytes(self._files.cat_file(self._path(*names)))

    def download(self, name: str, files: Iterable[str], folder: Path) -> None:
        for file in files:
            if not (folder / file).resolve().is_relative_to(folder.resolve()):
                raise DamagedCheckpoint(f"Its manifest lists {file}, which is outside it.")
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            self._files.get_file(self._path(name, file), str(folder / file))

    # Writing

    def write(self, name: str, content: bytes) -> None:
        """A reader sees the old file or the new one. An object store sees to that itself."""
        if self._can_rename:
            self._write(f".{name}.partial", content)
            self._files.mv(self._path(f".{name}.partial"), self._path(name))
        else:
            self._write(name, content)

    def _write(self, name: str, content: bytes) -> None:
        self._create(name, lambda path: self._files.pipe_file(path, content))

    def _create(self, name: str, write: Callable[[str], object]) -> None:
        """Folders are made only if the store needs them, since s3fs would make the bucket too."""
        path = self._path(name)
        try:
            write(path)
        except Exception:  # each store has its own error for a missing folder
            bucket, folder = path.partition("/")[0], posixpath.dirname(path)
            if (bucket and not self._files.exists(bucket)) or self._files.exists(folder):
                raise
            self._files.makedirs(folder, exist_ok=True)
            write(path)

    def upload(self, name: str, folder: Path, manifest: Manifest, companions: list[str]) -> None:
        """Into a place that is free. The manifest goes last."""
        self._write(f"{name}/{_UNFINISHED}", b"\n")
        self._write(f"{name}/{_COMPANIONS}", json.dumps(companions).encode())
        for file in [*manifest.files, MANIFEST]:
            self._upload_file(folder / file, f"{name}/{file}")
        if self._manifest_if_whole(name, self._sizes(name)) != manifest:
            raise OSError(f"{name} did not arrive whole")
        self._files.rm_file(self._path(name, _UNFINISHED))

    def _upload_file(self, file: Path, name: str) -> None:
        self._create(name, lambda path: self._files.put_file(str(file), path))

    def remove(self, name: str) -> None:
        if files := self._sizes(name):
            with contextlib.suppress(OSError):  # a full store must still be able to make room
                self._write(f"{name}/{_UNFINISHED}", b"\n")
                files[_UNFINISHED] = None
            for file in sorted(files, key=lambda file: (file == _UNFINISHED, file != MANIFEST)):
                self._files.rm_file(self._path(name, file))
        if self._can_rename:
            self._remove_empty_folder(name)

    def _remove_empty_folder(self, name: str) -> None:
        for inner in self.entries(name):
            self._remove_empty_folder(f"{name}/{inner}")
        with contextlib.suppress(FileNotFoundError):
            self._files.rmdir(self._path(name))

    def set_aside(self, name: str) -> str:
        """Move a file or a saved folder out of the run's way, and give its new name."""
        taken = self.entries(_SET_ASIDE)
        names = (f"{number}-{name.replace('/', '-')}" for number in itertools.count(1))
        target = f"{_SET_ASIDE}/{next(free for free in names if free not in taken)}"
        if self._can_rename:
            self._files.makedirs(self._path(_SET_ASIDE), exist_ok=True)
            self._files.mv(self._path(name), self._path(target))
        elif step_of(name) is None:
            self._copy(name, target)
            self._files.rm_file(self._path(name))
        else:
            for file in self._sizes(name):
                self._copy(f"{name}/{file}", f"{target}/{file}")
            self.remove(name)
        return target

    def _copy(self, name: str, target: str) -> None:
        try:
            self._create(target, lambda path: self._files.cp_file(self._path(name), path))
        except NotImplementedError:
            with tempfile.TemporaryDirectory() as scratch:
                self._files.get_file(self._path(name), str(Path(scratch, "file")))
                self._upload_file(Path(scratch, "file"), target)
