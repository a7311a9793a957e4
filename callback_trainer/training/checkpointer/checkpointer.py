"""Saving and exporting, and what follows once a folder is durable."""

from pathlib import Path
from typing import Any

from ...checkpoint.errors import CheckpointError
from ...checkpoint.folders import retain, set_aside_if_foreign, usual_folder
from ...checkpoint.manifest import Manifest
from ...config.run_files import refuse_url
from ...export.write import write_export
from ...run.checkpoints import relative_to_run
from ..parts import Parts
from ..stages import Stages
from .user_state import capture
from .writer import Folder

_ACTIONS = {"checkpoint": "save", "snapshot": "snapshot"}


def save(trainer: Stages, kind: str, destination: Any) -> Path:
    finish(trainer)  # one at a time, so that there is never a second copy in memory
    parts, state = trainer._loop_parts, trainer._loop_parts.state
    path = _agree_on_folder(parts, kind, destination)
    if parts.origin.has_best_weights and path.is_relative_to(parts.run_folder / f"{kind}s"):
        raise CheckpointError(
            f"The model has the best weights by now, which would replace those of step "
            f"{state.global_step} in {path}. Call export(), or give another destination."
        )
    is_best = kind == "checkpoint" and state.best_step == state.global_step
    folder = Folder(path, Manifest(kind, state.global_step, _scores(parts), {}), is_best)
    contents = capture(trainer, path if is_best else state.best_checkpoint, is_best)
    parts.inbox.note_saved()
    if kind == "checkpoint":
        parts.agenda.note_checkpoint()
    if parts.config.async_save and parts.agenda.is_running:
        parts.saver.start_writing(folder, contents, parts.model.never_finite)
    else:
        _commit(trainer, parts.saver.write(folder, contents, parts.model.never_finite))
    return path


def export(trainer: Stages, destination: Any) -> Path:
    finish(trainer)
    parts = trainer._loop_parts
    path = _agree_on_folder(parts, "export", destination)
    finite = not parts.ranks.any("finite values", not parts.model.is_finite())
    label = Manifest("export", parts.state.global_step, _scores(parts), {}, finite)
    write_export(path, label, parts.model.unwrapped, trainer.tokenizer, parts.ranks)
    _commit(trainer, Folder(path, label))
    return path


def _scores(parts: Parts) -> dict[str, Any]:
    """The evaluation of the weights that the model has now, if there was one."""
    state, record = parts.state, parts.state.history.last()
    step = state.best_step if parts.origin.has_best_weights else state.global_step
    if step != state.global_step:
        record = next((r for r in reversed(state.log_history) if r["step"] == step), None)
    if record is None or record["step"] != step:
        return {}
    return {key: value for key, value in record.items() if key.startswith("eval_")}


def _agree_on_folder(parts: Parts, kind: str, destination: Any) -> Path:
    """A callback on any one rank can redirect a save."""
    usual = usual_folder(parts.run_folder, kind, parts.state.global_step).absolute()
    wish = Path(destination or usual).expanduser()
    refuse_url(wish)
    wishes = parts.ranks.gather("a destination", None if wish == usual else wish.absolute())
    path = next(filter(None, wishes), usual)
    may_be_in_the_way = path == usual and parts.ranks.is_main
    if may_be_in_the_way and (moved := set_aside_if_foreign(parts.run_folder, path)):
        parts.notices.warn(f"{path} was in the way, and is now {moved}.")
    return path


def finish(trainer: Stages) -> None:
    """Wait for a save in the background, and commit it."""
    parts = trainer._loop_parts
    if (pending := parts.saver.pending) is None:
        return
    try:
        written = parts.saver.wait()
    except BaseException:
        parts.agenda.request_again(_ACTIONS[pending.label.kind])
        raise
    _commit(trainer, written)


def _commit(trainer: Stages, written: Folder) -> None:
    parts = trainer._loop_parts
    if written.is_best:
        parts.state.note_best_checkpoint(written.path)
    if written.label.finite is False:
        parts.notices.warn(
            f"{relative_to_run(written.path, parts.run_folder)} holds values that are not finite. "
            "The last finite state is kept, if there is one, and a resume goes on from that."
        )
    trainer.commit(written.path, written.label.step, written.label.kind)


def remove_outdated(parts: Parts, path: Path, step: int, kind: str) -> None:
    if not parts.ranks.is_main:
        return
    keep = 1 if kind == "snapshot" else parts.config.keep_last
    if keep is not None:
        retain(parts.run_folder, kind, step, keep, parts.state.best_checkpoint, parts.notices.warn)
    parts.console.say(f"Saved {relative_to_run(path, parts.run_folder)}", routine=True)
