"""Bringing the copy in the store up to date with the run folder."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ...checkpoint.folders import FOLDERS, outdated, pinned
from ...checkpoint.manifest import Manifest, read_manifest
from ...config.run_files import METRICS, RECORDS
from .claim import Claim
from .saves import in_resume_order, local_folders, manifests_of, step_in, verifies
from .store import Inventory, RemoteRun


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


class Uploader:
    """The only writer of copies. Each round can be cut short anywhere, and the next makes up."""

    def __init__(
        self, run: Path, remote: RemoteRun, claim: Claim, report: Callable[[str, str], None]
    ) -> None:
        self._run, self._remote, self._claim, self._report = run, remote, claim, report
        self._uploaded: set[str] = set()
        self._damaged_here: dict[str, Manifest] = {}

    def go_back(self, step: int) -> None:
        """Later copies belong to a history that the run has left, and would pass for newest."""
        later = [name for name in in_resume_order(self._inventory().whole) if step_in(name) > step]
        if set(later) - self._uploaded and METRICS in self._remote.entries():
            later.insert(0, METRICS)  # the run folder may never have had that history
        for name in later:
            self._report(f"The copy of {name} is now {self._remote.set_aside(name)}.", "INFO")

    def copy(self, wanted: Wanted) -> None:
        """One round: upload what is missing, and only then remove what is outdated."""
        copies = self._tidied(self._inventory())
        folders = local_folders(self._run) | dict(wanted.elsewhere)
        local = {n: m for n, m in manifests_of(folders).items() if m != self._damaged_here.get(n)}
        spared = [*pinned(self._run), *filter(None, [wanted.best])]
        unwanted = _outdated(copies | local, wanted, spared)
        missing = [n for n in local if copies.get(n) != local[n] and n not in unwanted]
        # What a resume needs goes first: the newest state, after those that it refers to.
        newest = in_resume_order(copies | local)[:1]
        missing.sort(key=lambda name: (name not in spared, name not in newest, step_in(name)))
        with self._held({name: folders[name] for name in missing}) as held:
            for name in RECORDS:
                if (self._run / name).exists():
                    self._remote.write(name, (self._run / name).read_bytes())
            for name, folder in held.items():
                manifest = read_manifest(folder)
                if verifies(folder):
                    self._upload(name, folder, manifest, spared, replaces=name in copies)
                    copies[name] = manifest
                elif name in newest:
                    raise OSError(f"{name} is damaged in the run folder")
                else:
                    self._damaged_here[name] = manifest
                    self._report(f"{name} is damaged in the run folder, and not copied.", "WARNING")
        for name in _outdated(copies, wanted, spared):
            self._remote.remove(name)

    def _inventory(self) -> Inventory:
        stored = self._remote.inventory()
        self._claim.renew(stored)
        return stored

    def _tidied(self, stored: Inventory) -> dict[str, Manifest]:
        for name in stored.unfinished:
            self._remote.remove(name)
        for name in stored.damaged:
            target = self._remote.set_aside(name)
            self._report(f"The copy of {name} is damaged, and is now {target}.", "WARNING")
        return stored.whole

    def _upload(
        self, name: str, folder: Path, manifest: Manifest, companions: list[str], replaces: bool
    ) -> None:
        earlier = self._remote.set_aside(name) if replaces else None
        self._remote.upload(name, folder, manifest, companions)
        if earlier and name in self._uploaded:  # the run has saved that step again
            self._remote.remove(earlier)
        elif earlier:
            self._report(f"The earlier copy of {name} differs, and is now {earlier}.", "INFO")
        self._uploaded.add(name)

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


def _outdated(saved: Mapping[str, Manifest], wanted: Wanted, spared: list[str]) -> list[str]:
    names = []
    for kind in FOLDERS:
        keep = 1 if kind == "snapshot" else wanted.keep_last
        ours = {n: m for n, m in saved.items() if m.kind == kind and m.step <= wanted.step}
        if keep is not None:
            names += [name for name in outdated(ours, keep) if name not in spared]
    return names
