"""The saved folders of a run: making one appear whole, finding them, and removing old ones."""

import contextlib
import itertools
import json
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TypeVar

from ..config.run_files import PINNED, refuse_url, replace_text
from .errors import CheckpointError, DamagedCheckpoint, reading, writing
from .manifest import MANIFEST, Manifest, read_manifest, sync

FOLDERS = {"checkpoint": "checkpoints", "snapshot": "snapshots", "export": "exports"}
_STEP = re.compile(r"step-(0|[1-9][0-9]*)")
_LEFTOVER = re.compile(r"\.(step-[0-9]+)\.(partial|replaced|deleted)")
K = TypeVar("K")


def usual_folder(run: Path, kind: str, step: int) -> Path:
    return run / FOLDERS[kind] / f"step-{step}"


def step_of(name: str) -> int | None:
    """The step in a name such as `checkpoints/step-5`, if it is a saved folder's."""
    match = _STEP.fullmatch(name.rpartition("/")[2])
    return int(match[1]) if match else None


def saved_folders(run: Path, kind: str) -> list[tuple[int, Path]]:
    """Steps and folders of one kind, oldest first, whether they verify or not."""
    parent = run / FOLDERS[kind]
    named = [(step_of(path.name), path) for path in parent.iterdir()] if parent.is_dir() else []
    return sorted((step, path) for step, path in named if step is not None and path.is_dir())


def looks_saved(folder: Path) -> bool:
    """Whether the trainer wrote this folder, even if parts of it have since been lost."""
    patterns = (MANIFEST, "state.json", "tensors-*.safetensors")
    return any(next(folder.glob(pattern), None) for pattern in patterns)


def own_manifest(folder: Path) -> Manifest | None:
    try:
        return None if folder.is_symlink() else read_manifest(folder)
    except DamagedCheckpoint:
        return None


def _beside(folder: Path, state: str) -> Path:
    return folder.with_name(f".{folder.name}.{state}")


def begin_folder(destination: Path) -> Path:
    """An empty folder to fill, which `publish_folder` will turn into `destination`."""
    refuse_url(destination)
    partial = _beside(destination, "partial")
    with writing(destination):
        if destination.exists() and not _may_replace(destination):
            raise CheckpointError(
                f"{destination} exists and the trainer did not write it, so it will not be "
                "replaced. Move it away, or save to a new folder."
            )
        shutil.rmtree(partial, ignore_errors=True)
        missing = [parent for parent in partial.parents if not parent.exists()]
        partial.mkdir(parents=True)
        for parent in missing:
            sync(parent.parent)
    return partial


def _may_replace(folder: Path) -> bool:
    return folder.is_dir() and (not any(folder.iterdir()) or own_manifest(folder) is not None)


def publish_folder(partial: Path, destination: Path, manifest: Manifest | None = None) -> None:
    """Without `manifest`, the folder has its own already."""
    replaced = _beside(destination, "replaced")
    with writing(destination):
        if manifest is not None:
            manifest.write(partial)
        sync(partial)
        if destination.exists():
            shutil.rmtree(replaced, ignore_errors=True)
            os.rename(destination, replaced)
        try:
            os.rename(partial, destination)
        except OSError:
            if replaced.exists():
                os.rename(replaced, destination)
            raise
        sync(destination.parent)
    shutil.rmtree(replaced, ignore_errors=True)


@contextlib.contextmanager
def discarded_on_error(partial: Path) -> Iterator[None]:
    try:
        yield
    except BaseException:
        shutil.rmtree(partial, ignore_errors=True)
        raise


def tidy(run: Path) -> None:
    """Finish or undo whatever a killed process left half done."""
    for parent in (run / name for name in FOLDERS.values()):
        for path in sorted(parent.glob(".step-*")):
            if match := _LEFTOVER.fullmatch(path.name):
                if match[2] == "replaced" and not (parent / match[1]).exists():
                    os.rename(path, parent / match[1])
                else:
                    shutil.rmtree(path, ignore_errors=True)


def pin(run: Path, folders: Iterable[str]) -> None:
    """Have retention spare these folders, named from the run folder, in place of earlier ones."""
    with writing(run / PINNED):
        run.mkdir(parents=True, exist_ok=True)  # a save survives the removal of the run folder
        replace_text(run / PINNED, json.dumps(list(folders)))


def pinned(run: Path) -> list[str]:
    damage = FileNotFoundError, ValueError, TypeError, RecursionError
    with reading(run / PINNED), contextlib.suppress(*damage):
        return [str(name) for name in json.loads((run / PINNED).read_bytes())]
    return []


def outdated(saved: Mapping[K, Manifest], keep: int) -> list[K]:
    """Of the folders of one kind, all but the newest `keep` and the newest that is finite."""
    by_age = sorted(saved, key=lambda folder: saved[folder].step)
    finite = [folder for folder in by_age if saved[folder].finite is not False]
    return [folder for folder in by_age[:-keep] if folder not in finite[-1:]]


def retain(
    run: Path, kind: str, up_to: int, keep: int, spare: Path | None, warn: Callable[[str], None]
) -> None:
    """Delete folders up to step `up_to`, but `spare`, the pinned, and those not `outdated`."""
    ours = {
        path: found
        for step, path in saved_folders(run, kind)
        if step <= up_to
        and (found := own_manifest(path))
        and (found.kind, found.step) == (kind, step)
    }
    spared = {(run / name).resolve() for name in [*pinned(run), spare] if name is not None}
    for path in outdated(ours, keep):
        if path.resolve() not in spared:
            try:
                # Renamed first, so that no folder is ever seen half deleted.
                shutil.rmtree(path.rename(_beside(path, "deleted")))
            except OSError as error:
                warn(f"Could not remove {path}: {error.strerror}.")


def set_aside(run: Path, path: Path) -> Path:
    """Move something out of the run's way without destroying it."""
    name = "-".join(path.relative_to(run).parts)
    names = (f"{number}-{name}" for number in itertools.count(1))
    target = next(p for p in (run / "set-aside" / n for n in names) if not p.exists())
    with writing(target):
        target.parent.mkdir(exist_ok=True)
        return path.rename(target)


def set_aside_if_foreign(run: Path, folder: Path) -> Path | None:
    """Clear the way for a save, which must not fail for the sake of a stray folder."""
    return set_aside(run, folder) if folder.exists() and not _may_replace(folder) else None
