"""A run's copy in a store that fsspec reaches. It has the layout of a run folder."""

import contextlib
import itertools
import json
import posixpath
import re
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

from ...checkpoint.errors import DamagedCheckpoint
from ...checkpoint.folders import FOLDERS, step_of
from ...checkpoint.manifest import MANIFEST, Manifest, parse_manifest
from ...config.errors import ConfigError
from ...config.imports import import_extra

_COMPANIONS = "companions.json"
"""In each copied folder: the names of the earlier ones that a run needs when it goes on there."""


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


class RemoteRun:
    """A saved folder is named as in `checkpoints/step-5`, and counts once it has its manifest."""

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        if match := re.fullmatch(r"(s3a?://)([^/@:]+):(.*)@(.*)", url):  # s3fs would not read them
            url = match[1] + match[4]
            options = {"key": unquote(match[2]), "secret": unquote(match[3])} | options
        self._files, root = import_extra("fsspec", "mirror").core.url_to_fs(url, **options)
        self._root = root.rstrip("/")

    def is_at(self, folder: Path) -> bool:
        is_local = getattr(self._files, "local_file", False)
        return is_local and Path(self._root).resolve() == folder.resolve()

    def _path(self, *names: str) -> str:
        return "/".join([self._root, *names])

    def saved(self) -> dict[str, Manifest | None]:
        """All saved folders, with `None` for one whose copying did not end."""
        self._files.invalidate_cache()
        names = []
        for parent in FOLDERS.values():
            with contextlib.suppress(FileNotFoundError):
                listed = self._files.ls(self._path(parent), detail=False)
                names += [f"{parent}/{PurePosixPath(path).name}" for path in listed]
        return {name: self._manifest(name) for name in names if step_of(name) is not None}

    def _manifest(self, name: str) -> Manifest | None:
        try:
            return parse_manifest(self.read(f"{name}/{MANIFEST}") or b"", f"{name}/{MANIFEST}")
        except DamagedCheckpoint:
            return None

    def companions(self, name: str) -> list[str]:
        try:
            return [str(other) for other in json.loads(self.read(f"{name}/{_COMPANIONS}") or b"")]
        except (ValueError, TypeError):
            return []

    def read(self, name: str) -> bytes | None:
        try:
            return bytes(self._files.cat_file(self._path(name)))
        except FileNotFoundError:
            return None

    def write(self, name: str, content: bytes) -> None:
        """A reader sees the old file or the new one, also in a store that writes in pieces."""
        partial = self._path(f".{name}.partial")
        self._files.makedirs(self._root, exist_ok=True)
        self._files.pipe_file(partial, content)
        self._files.mv(partial, self._path(name))

    def upload(self, name: str, folder: Path, manifest: Manifest, companions: list[str]) -> None:
        self.remove(name)
        self._files.makedirs(self._path(name), exist_ok=True)
        self._files.pipe_file(self._path(name, _COMPANIONS), json.dumps(companions).encode())
        for file in [*manifest.files, MANIFEST]:
            if "/" in file:
                self._files.makedirs(posixpath.dirname(self._path(name, file)), exist_ok=True)
            self._files.put_file(str(folder / file), self._path(name, file))

    def download(self, name: str, manifest: Manifest, folder: Path) -> None:
        for file in [*manifest.files, MANIFEST]:
            if not (folder / file).resolve().is_relative_to(folder.resolve()):
                raise DamagedCheckpoint(f"Its manifest lists {file}, which is outside it.")
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            try:
                self._files.get_file(self._path(name, file), str(folder / file))
            except FileNotFoundError:
                raise DamagedCheckpoint(f"{file} is missing.") from None

    def remove(self, name: str) -> None:
        # The manifest goes first, so that a folder never passes for whole when it is not.
        for path in (self._path(name, MANIFEST), self._path(name)):
            if self._files.exists(path):
                self._files.rm(path, recursive=True)

    def discard_unfinished(self, name: str) -> None:
        """A folder without a manifest, which need not be one that `upload` began."""
        if self._files.exists(self._path(name, _COMPANIONS)):
            self.remove(name)
        else:
            self.set_aside(name)

    def set_aside(self, name: str) -> str:
        """Move a folder out of the run's way without destroying it."""
        targets = (f"set-aside/{n}-{name.replace('/', '-')}" for n in itertools.count(1))
        target = next(free for free in targets if not self._files.exists(self._path(free)))
        for path in self._files.find(self._path(name)):
            moved = self._path(target) + path.rpartition(f"/{name}")[2]
            self._files.makedirs(posixpath.dirname(moved), exist_ok=True)
            self._files.cp_file(path, moved)
        self.remove(name)
        return target
