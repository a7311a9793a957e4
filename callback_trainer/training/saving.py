"""Saving now or in the background, and what follows once a folder is durable."""

from __future__ import annotations

from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ..checkpoint.folders import retain, set_aside_if_foreign, usual_folder
from ..checkpoint.manifest import Manifest
from ..checkpoint.store import Staging, write_checkpoint
from ..checkpoint.weights import write_export
from ..distributed.ranks import Ranks
from .capture import capture, relative_to_run

if TYPE_CHECKING:
    from .trainer import Trainer


class Written(NamedTuple):
    path: Path
    step: int
    kind: str
    is_best: bool


class Saver:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._staging = Staging()
        self.pending: tuple[Future[None], Written] | None = None

    def save(self, trainer: Trainer, kind: str, destination: Any) -> Path:
        self.finish(trainer)  # one at a time, so that there is never a second copy in memory
        state, step = trainer.state, trainer.global_step
        path = self._agree_on_folder(trainer, kind, destination)
        latest = state.log_history[-1] if state.log_history else {}
        scores = {
            k: v for k, v in latest.items() if k.startswith("eval_") and latest["step"] == step
        }
        label = Manifest(kind, step, scores, {})
        written = Written(path, step, kind, kind == "checkpoint" and state.best_step == step)
        if kind == "export":
            write_export(path, label, trainer.unwrapped_model, trainer.tokenizer, self._ranks)
        else:
            contents = capture(trainer, path if written.is_best else state.best_checkpoint)
            if trainer.config.async_save and trainer._engine.running is not None:
                # A group of its own: collectives of two threads on one group would cross.
                job = (path, label, self._staging.copy(contents), Ranks("background save"))
                pool = ThreadPoolExecutor(1, "callback-trainer-save")
                self.pending = pool.submit(write_checkpoint, *job), written
                pool.shutdown(wait=False)
                return path
            write_checkpoint(path, label, contents, self._ranks)
        self._commit(trainer, written)
        return path

    def _agree_on_folder(self, trainer: Trainer, kind: str, destination: Any) -> Path:
        """A callback on any one rank can redirect a save."""
        run = trainer._engine.run_folder
        usual = usual_folder(run, kind, trainer.global_step)
        wishes = self._ranks.gather(
            "a destination", Path(destination or usual).expanduser().absolute()
        )
        path = next((wish for wish in wishes if wish != usual), usual)
        if path == usual and self._ranks.is_main and (moved := set_aside_if_foreign(run, path)):
            trainer.report(f"{path} was in the way, and is now {moved}.", "WARNING")
        return path

    def is_writing(self) -> bool:
        return self.pending is not None and not self.pending[0].done()

    def finish(self, trainer: Trainer) -> None:
        """Wait for a save in the background, and commit it."""
        if self.pending is not None:
            (future, written), self.pending = self.pending, None
            future.result()
            self._commit(trainer, written)

    def abandon(self) -> None:
        """After an error: let a save in the background end, since it may be the last."""
        if self.pending is not None:
            (future, _), self.pending = self.pending, None
            future.exception()
        self._staging = Staging()

    def _commit(self, trainer: Trainer, written: Written) -> None:
        if written.is_best:
            trainer.state.best_checkpoint = written.path
        trainer.commit(written.path, written.step, written.kind)

    def record_and_retain(self, trainer: Trainer, path: Path, step: int, kind: str) -> None:
        if not self._ranks.is_main:
            return
        engine = trainer._engine
        keep = 1 if kind == "snapshot" else trainer.config.keep_last
        if keep is not None:
            best = trainer.state.best_checkpoint
            retain(
                engine.run_folder,
                kind,
                step,
                keep,
                best,
                lambda text: trainer.report(text, "WARNING"),
            )
        engine.console.say(f"Saved {relative_to_run(path, engine.run_folder)}", routine=True)
        if engine.running is not None:
            engine.running.note_saved(path, kind)
