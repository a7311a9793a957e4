"""Bringing a run folder and its copy in line: fetching at the start, and copying from then on."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ...checkpoint.errors import CheckpointError, DamagedCheckpoint, writing
from ...checkpoint.folders import (
    FOLDERS,
    begin_folder,
    discarded_on_error,
    outdated,
    own_manifest,
    pinned,
    publish_folder,
    saved_folders,
    set_aside_if_foreign,
)
from ...checkpoint.manifest import Manifest, read_manifest, sync, verify
from ...config.run_files import LOG, MIRROR_ID, RECORDS
from .store import RemoteRun


class AnotherRun(CheckpointError):
    """The store holds the saves of a run that is not this one."""


@dataclass(frozen=True)
class Wanted:
    """What the copy should hold."""

    step: int
    """Where the run is. As in the run folder, retention leaves later exports alone."""
    keep_last: int | None
    best: str | None
    """The name of the best checkpoint."""
    elsewhere: Mapping[str, Path] = field(default_factory=dict)
    """Folders that were saved to another destination, by their usual names."""


class Synchroniser:
    def __init__(self, run: Path, remote: RemoteRun, report: Callable[[str, str], None]) -> None:
        self._run, self._remote, self._report = run, remote, report
        self._owner: bytes | None = None  # remembered, in case the run folder is removed

    def look(self, may_resume: bool) -> dict[str, Manifest]:
        """The copies that this run can go on from. An empty run folder takes over their run."""
        copies = self._copies()
        is_empty = not _resumable(self._local_manifests())
        self._claim(copies, takes_over=may_resume and is_empty)
        return copies if may_resume else {}

    def fetch(self, copies: Mapping[str, Manifest]) -> None:
        """Get the newest copy that verifies, unless the run folder has one as new that does."""
        local = self._local_manifests()
        for name in _resumable({**copies, **local}):
            if (name in local and _verifies(self._run / name)) or (
                name in copies and self._try_download(name, copies[name], with_records=True)
            ):
                for other in self._remote.companions(name):
                    if other in copies and other not in local and _step(other) < _step(name):
                        self._try_download(other, copies[other], with_records=False)
                return

    def _try_download(self, name: str, manifest: Manifest, with_records: bool) -> bool:
        folder = self._run / name
        set_aside_if_foreign(self._run, folder)
        partial = begin_folder(folder)
        try:
            with discarded_on_error(partial):
                self._remote.download(name, manifest, partial)
                verify(partial)
                if with_records:  # first, so that no checkpoint is here without its history
                    self._fetch_records()
                for file in partial.rglob("*"):
                    sync(file)
                publish_folder(partial, folder)
        except DamagedCheckpoint as error:
            cause = str(error).replace(f"{partial}{os.sep}", "")
            self._report(f"Cannot use the copy of {name}: {cause}", "WARNING")
            return False
        self._report(f"Fetched {name}.", "INFO")
        return True

    def _fetch_records(self) -> None:
        for name in RECORDS:
            if (content := self._remote.read(name)) is None:
                continue
            file = self._run / name
            with writing(file):
                if name == LOG and file.exists():  # this process has begun to write to it
                    content = _joined(content, file.read_bytes())
                file.write_bytes(content)

    def go_back(self, step: int) -> None:
        """Later copies belong to a history that the run has left, and would pass for newest."""
        copies = self._copies()
        self._claim(copies)
        for name in _resumable(copies):
            if _step(name) > step:
                self._report(f"The copy of {name} is now {self._remote.set_aside(name)}.", "INFO")

    def copy(self, wanted: Wanted) -> None:
        """One round. It can be cut short anywhere, and the next one makes up for it."""
        listed = self._remote.saved()
        copies = {name: found for name, found in listed.items() if found}
        self._claim(copies)
        for name in listed.keys() - copies.keys():
            self._remote.discard_unfinished(name)
        local = self._local(wanted.elsewhere)
        spared = [*pinned(self._run), *filter(None, [wanted.best])]
        everything = copies | {name: found for name, (_, found) in local.items()}
        unwanted = _outdated(everything, wanted, spared)
        missing = [n for n in local if copies.get(n) != everything[n] and n not in unwanted]
        # What a resume needs goes first: the newest state, after those that it refers to.
        newest = _resumable(everything)[:1]
        missing.sort(key=lambda name: (name not in spared, name not in newest, _step(name)))
        with self._held({name: local[name][0] for name in missing}) as held:
            for name in RECORDS:
                if (self._run / name).exists():
                    self._remote.write(name, (self._run / name).read_bytes())
            for name, folder in held.items():
                copies[name] = read_manifest(folder)
                self._remote.upload(name, folder, copies[name], spared)
        for name in _outdated(copies, wanted, spared):
            self._remote.remove(name)

    @contextlib.contextmanager
    def _held(self, folders: Mapping[str, Path]) -> Iterator[dict[str, Path]]:
        """Hard links, or else retention could outrun a slow store and no copy would ever end."""
        links, held = self._run / ".mirror", dict(folders)
        shutil.rmtree(links, ignore_errors=True)
        for name, folder in folders.items():
            with contextlib.suppress(OSError):  # without links, the folder itself must do
                held[name] = shutil.copytree(folder, links / name, copy_function=os.link)
            if not folder.exists():  # retention was quicker, and the next round has a newer one
                del held[name]
        try:
            yield held
        finally:
            shutil.rmtree(links, ignore_errors=True)

    def _copies(self) -> dict[str, Manifest]:
        return {name: found for name, found in self._remote.saved().items() if found}

    def _local_manifests(self) -> dict[str, Manifest]:
        return {name: found for name, (_, found) in self._local({}).items()}

    def _local(self, elsewhere: Mapping[str, Path]) -> dict[str, tuple[Path, Manifest]]:
        folders = {
            f"{parent}/{path.name}": path
            for kind, parent in FOLDERS.items()
            for _, path in saved_folders(self._run, kind)
        }
        found = {}
        for name, path in (folders | dict(elsewhere)).items():
            with contextlib.suppress(CheckpointError):  # retention has just removed it
                if manifest := own_manifest(path):
                    found[name] = path, manifest
        return found

    def _claim(self, copies: Mapping[str, Manifest], takes_over: bool = False) -> None:
        """See that both places bear the same id, unless the store holds another run."""
        file, theirs = self._run / MIRROR_ID, self._remote.read(MIRROR_ID)
        ours = self._owner or (file.read_bytes() if file.exists() else None)
        if copies and not takes_over and not (ours and ours == theirs):
            shared = (copies.get(name) == found for name, found in self._local_manifests().items())
            if not any(shared):
                raise AnotherRun(
                    f"It holds another run than {self._run}, with saves up to step "
                    f"{max(map(_step, copies))}. To go on with that run, use an empty output_dir "
                    "and `resume: auto`; to copy this one, choose another URL."
                )
        self._owner = (theirs if copies else ours) or secrets.token_hex(8).encode()
        if self._owner != theirs:
            self._remote.write(MIRROR_ID, self._owner)
        if self._run.is_dir():
            with writing(file):
                file.write_bytes(self._owner)


def _joined(copied: bytes, own: bytes) -> bytes:
    """Two logs that may have begun as one."""
    known = set(copied.splitlines())
    return copied + b"".join(line + b"\n" for line in own.splitlines() if line not in known)


def has_resumable(run: Path) -> bool:
    return bool(saved_folders(run, "checkpoint") or saved_folders(run, "snapshot"))


def _verifies(folder: Path) -> bool:
    try:
        verify(folder)
    except DamagedCheckpoint:
        return False
    return True


def _step(name: str) -> int:
    return int(name.rpartition("-")[2])


def _resumable(saved: Mapping[str, Manifest]) -> list[str]:
    """Checkpoints and snapshots as a resume prefers them: finite ones first, and newest first."""
    names = [name for name, found in saved.items() if found.kind != "export"]
    return sorted(names, key=lambda n: (saved[n].finite is False, -saved[n].step, saved[n].kind))


def _outdated(saved: Mapping[str, Manifest], wanted: Wanted, spared: list[str]) -> list[str]:
    names = []
    for kind in FOLDERS:
        keep = 1 if kind == "snapshot" else wanted.keep_last
        ours = {n: m for n, m in saved.items() if m.kind == kind and m.step <= wanted.step}
        if keep is not None:
            names += [name for name in outdated(ours, keep) if name not in spared]
    return names
