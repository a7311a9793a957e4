"""A run's checkpoints: which of them to go on from, and which are in the way."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ..checkpoint.errors import CheckpointError, DamagedCheckpoint
from ..checkpoint.folders import looks_saved, own_manifest, saved_folders, set_aside, tidy
from ..checkpoint.format import holds_nan, read_shared
from ..checkpoint.manifest import Manifest, verify

Warn = Callable[[str], None]
_STEERING_KEYS = (
    *("optimizer", "learning_rate", "weight_decay", "scheduler", "warmup_steps", "warmup_ratio"),
    *("mixed_precision", "seed"),
)


def relative_to_run(path: Path, run: Path) -> str:
    path = path.absolute()
    return path.relative_to(run).as_posix() if path.is_relative_to(run) else str(path)


def resumable_folders(run: Path, redirected: Path | None = None) -> list[tuple[int, Path]]:
    """Checkpoints and snapshots with their steps, newest first."""
    found = [*saved_folders(run, "snapshot"), *saved_folders(run, "checkpoint")]
    if redirected and redirected.is_dir() and (manifest := own_manifest(redirected)):
        found.insert(0, (manifest.step, redirected))
    ours = [(step, path) for step, path in dict.fromkeys(found) if looks_saved(path)]
    return sorted(ours, key=lambda item: item[0])[::-1]


def candidates_for(
    run: Path, resume: Any, redirected: Path | None, settings: Mapping[str, Any]
) -> list[Path]:
    """The run's own checkpoints that `resume` allows, newest first. Refuses to overwrite a run."""
    existing = resumable_folders(run, redirected)
    if resume == "auto":
        return [path for _, path in existing]
    if resume is not False:
        name = relative_to_run(Path(resume), run)
        descendants = [
            path for _, path in existing if read_shared(path).get("started_from") == name
        ]
        if descendants and _is_same_experiment(read_shared(descendants[0])["config"], settings):
            return descendants
        if Path(resume).resolve().is_relative_to(run.resolve()):
            return []
    if existing:
        raise CheckpointError(
            f"{run} already holds checkpoints, the newest at step {existing[0][0]}. To go on with "
            "them set resume to auto; to start another run, choose another output_dir."
        )
    return []


def newest_shared_state(run: Path) -> tuple[Path | None, dict[str, Any]]:
    """The newest checkpoint whose state.json can be read, with what says whose run it is."""
    for _, path in resumable_folders(run):
        if shared := read_shared(path):
            return path, {key: shared.get(key) for key in ("run_id", "identity")}
    return None, {}


def _is_same_experiment(then: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    """If not, the user wants to go back to the named checkpoint and try something else."""
    return all(then.get(key) == now.get(key) for key in _STEERING_KEYS)


def choose_checkpoint(
    run: Path, resume: Any, redirected: Path | None, settings: Mapping[str, Any], warn: Warn
) -> Path | None:
    """The verified checkpoint that `resume` asks for, or `None` to start afresh."""
    tidy(run)
    if candidates := candidates_for(run, resume, redirected, settings):
        return _newest_usable(run, candidates, warn)
    if not isinstance(resume, Path):
        return None
    verify_checkpoint(resume.absolute())
    return resume.absolute()


def _newest_usable(run: Path, candidates: list[Path], warn: Warn) -> Path:
    damage, not_finite = [], []
    for path in candidates:
        name = f"{path.parent.name}/{path.name}"
        try:
            finite = verify_checkpoint(path).finite
        except DamagedCheckpoint as error:
            damage.append(str(error))
            warn(f"Cannot resume from {name}: {error}")
            continue
        if finite or (finite is None and not holds_nan(path)):
            return path
        not_finite.append(path)
        warn(f"{name} holds values that are not finite, so an earlier state is preferred.")
    if not_finite:
        return not_finite[0]
    raise CheckpointError(
        f"No checkpoint in {run} can be used: {' '.join(damage)} Restore one from a copy, or "
        "start again in another output_dir."
    )


def verify_checkpoint(path: Path) -> Manifest:
    manifest = verify(path)
    if manifest.kind == "export":
        raise CheckpointError(
            f"{path} is an export, which holds weights alone. Name a checkpoint, or pass this to "
            "load_weights()."
        )
    return manifest


def set_aside_later_saves(run: Path, step: int, warn: Warn) -> None:
    """They are damaged or belong to a history that has been left, and would pass for newest."""
    exports = [] if step else saved_folders(run, "export")  # of an earlier run that saved nothing
    for later_step, path in [*resumable_folders(run), *exports]:
        if later_step > step:
            warn(f"{path} is later than this run's step {step}, and is now {set_aside(run, path)}.")
