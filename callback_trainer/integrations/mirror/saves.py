"""The saved folders of a run, here or in the store, by names such as `checkpoints/step-5`."""

import contextlib
from collections.abc import Iterable, Mapping
from pathlib import Path

from ...checkpoint.errors import CheckpointError, DamagedCheckpoint
from ...checkpoint.folders import FOLDERS, own_manifest, saved_folders
from ...checkpoint.manifest import Manifest, verify


def local_folders(run: Path) -> dict[str, Path]:
    return {
        f"{parent}/{path.name}": path
        for kind, parent in FOLDERS.items()
        for _, path in saved_folders(run, kind)
    }


def manifests_of(folders: Mapping[str, Path]) -> dict[str, Manifest]:
    found = {}
    for name, folder in folders.items():
        try:
            if manifest := own_manifest(folder):
                found[name] = manifest
        except CheckpointError:
            if folder.exists():  # otherwise retention has just removed it
                raise
    return found


def verifies(folder: Path) -> bool:
    with contextlib.suppress(DamagedCheckpoint):
        verify(folder)
        return True
    return False


def step_in(name: str) -> int:
    return int(name.rpartition("-")[2])


def without_exports(names: Iterable[str]) -> list[str]:
    return [name for name in names if not name.startswith(f"{FOLDERS['export']}/")]


def in_resume_order(saved: Mapping[str, Manifest]) -> list[str]:
    """Checkpoints and snapshots as a resume prefers them: finite ones first, and newest first."""
    return sorted(
        without_exports(saved),
        key=lambda name: (saved[name].finite is False, -saved[name].step, saved[name].kind),
    )
