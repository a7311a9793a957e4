"""Writing checkpoints and exports, and going on from a checkpoint."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch

from ...checkpoint.errors import CheckpointError
from ...checkpoint.folders import own_manifest, retain, set_aside_if_foreign, usual_folder
from ...checkpoint.format import Checkpoint, Contents
from ...checkpoint.manifest import Manifest, verify
from ...checkpoint.serialization import Encoder
from ...config.credentials import hide
from ...config.run_files import refuse_url
from ...config.schema import TrainerConfig
from ...distributed.comm import Ranks
from ...errors import TrainingError
from ...export.read import load_exported_weights
from ...run.checkpoints import relative_to_run, verify_checkpoint
from ...run.notices import Notices
from ..model import ModelSlot, in_training_mode
from ..state import TrainerState
from ..triggers import Triggers
from .entries import Entry, run_that_saved
from .settings import stored_settings
from .upgrade import upgraded
from .user_state import StateOwner, UserEntry
from .writer import CheckpointWriter, SavedFolder

_STAGE_FOR = {"checkpoint": "save", "snapshot": "snapshot"}


class CheckpointStages(StateOwner, Protocol):
    """What the checkpointer calls on the trainer."""

    def commit(self, path: Path, step: int, kind: str) -> Path: ...
    def load(self, path: Path) -> None: ...
    def load_weights(self, path: Path) -> None: ...


class Checkpointer:
    """Saves the entries that it is handed, restores them, and knows where the state came from.

    `random` is restored last, since a user's `load_state_dict` may draw numbers.
    """

    def __init__(
        self,
        entries: Sequence[Entry],
        random: Entry,
        *,
        config: TrainerConfig,
        state: TrainerState,
        triggers: Triggers,
        slot: ModelSlot,
        ranks: Ranks,
        device: torch.device,
        notices: Notices,
    ) -> None:
        self._entries, self._random = entries, random
        self._config, self._state, self._triggers, self._slot = config, state, triggers, slot
        self._ranks, self._device, self._notices = ranks, device, notices
        self.writer = CheckpointWriter(ranks)
        self.is_blank = True
        """Nothing has been trained or loaded."""
        self._goes_on_from_memory = self._has_best_weights = False
        self._started_from: str | None = None
        """The checkpoint that `resume` named when this history began."""
        self._verified: Path | None = None

    @property
    def run_folder(self) -> Path:
        assert self._config.output_dir is not None
        return self._config.output_dir

    # Saving

    def save(self, trainer: CheckpointStages, kind: str, destination: Any) -> Path:
        self.finish(trainer)  # one at a time, so that there is never a second copy in memory
        state, path = self._state, self._agree_on_folder(kind, destination)
        if self._has_best_weights and path.is_relative_to(self.run_folder / f"{kind}s"):
            raise CheckpointError(
                f"The model has the best weights by now, which would replace those of step "
                f"{state.global_step} in {path}. Call export(), or give another destination."
            )
        is_best = kind == "checkpoint" and state.best_step == state.global_step
        folder = SavedFolder(path, Manifest(kind, state.global_step, self._scores(), {}), is_best)
        shared, own = self._capture(trainer, path if is_best else state.best_checkpoint, is_best)
        contents, exempt = (
            Contents.of(shared, own, self._ranks.rank),
            self._slot.current.never_finite,
        )
        if kind == "checkpoint":
            self._triggers.note_checkpoint()
        if self._config.async_save and self._triggers.is_running:
            self.writer.start_writing(folder, contents, exempt)
        else:
            self._commit(trainer, self.writer.write(folder, contents, exempt))
        return path

    def _capture(
        self, trainer: CheckpointStages, best: Path | None, is_best: bool
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        own: dict[str, Any] = {}
        shared = {
            "world_size": self._ranks.size,
            "tensor_size": self._ranks.ranks_per_batch,
            "config": stored_settings(self._config),
            "run": str(self.run_folder.absolute()),
            "started_from": self._started_from,
            "best_checkpoint": best and relative_to_run(best, self.run_folder),
        }
        for entry in (self._random, *self._entries, UserEntry(trainer, self._device)):
            captured = entry.capture(is_best)
            shared.update(captured.shared)
            own.update(captured.own)
        return shared, own

    def check_storable(self, trainer: CheckpointStages) -> None:
        """Fail before training, not at the first save."""
        shared, own = self._capture(trainer, None, is_best=False)

        def encode() -> None:
            for key, value in (shared | own).items():
                Encoder().encode(value, key)

        self._ranks.on_each("storable state", encode)

    def export(
        self, trainer: CheckpointStages, destination: Any, write: Callable[[Path, Manifest], None]
    ) -> Path:
        self.finish(trainer)
        path = self._agree_on_folder("export", destination)
        if self._ranks.any("finite values", not self._slot.current.is_finite()):
            raise TrainingError(
                f"The weights of step {self._state.global_step} are not finite, so they are not "
                "exported. Export an earlier checkpoint, after load_weights()."
            )
        label = Manifest("export", self._state.global_step, self._scores(), {}, finite=True)
        write(path, label)
        self._commit(trainer, SavedFolder(path, label))
        return path

    def has_export(self) -> bool:
        """Whether the run folder has an export of the weights that the model has now."""
        folder = usual_folder(self.run_folder, "export", self._state.global_step)
        found = self._ranks.on_main("exports", lambda: folder.is_dir() and own_manifest(folder))
        return bool(found and (found.metrics == self._scores() or not self._has_best_weights))

    def _scores(self) -> dict[str, Any]:
        """The evaluation of the weights that the model has now, if there was one."""
        state, record = self._state, self._state.history.last()
        step = state.best_step if self._has_best_weights else state.global_step
        if step != state.global_step:
            record = next((r for r in reversed(state.log_history) if r["step"] == step), None)
        if record is None or record["step"] != step:
            return {}
        return {key: value for key, value in record.items() if key.startswith("eval_")}

    def _agree_on_folder(self, kind: str, destination: Any) -> Path:
        """A callback on any one rank can redirect a save."""
        usual = usual_folder(self.run_folder, kind, self._state.global_step).absolute()
        wish = Path(destination or usual).expanduser()
        refuse_url(wish)
        wishes = self._ranks.gather("a destination", None if wish == usual else wish.absolute())
        path = next(filter(None, wishes), usual)
        may_be_in_the_way = path == usual and self._ranks.is_main
        if may_be_in_the_way and (moved := set_aside_if_foreign(self.run_folder, path)):
            self._notices.warn(f"{path} was in the way, and is now {moved}.")
        return path

    def finish(self, trainer: CheckpointStages) -> None:
        """Wait for a save in the background, and commit it."""
        if (pending := self.writer.pending) is None:
            return
        try:
            written = self.writer.wait()
        except BaseException:
            self._triggers.request_again(_STAGE_FOR[pending.label.kind])
            if pending.is_best and self._state.best_step != self._state.global_step:
                self._state.best_checkpoint = None  # the earlier best must not pass for this one
            raise
        self._commit(trainer, written)

    def _commit(self, trainer: CheckpointStages, written: SavedFolder) -> None:
        if written.is_best:
            self._state.best_checkpoint = written.path
        if written.label.finite is False:
            self._notices.warn(
                f"{relative_to_run(written.path, self.run_folder)} holds values that are not "
                "finite. The last finite state is kept, if there is one, and a resume goes on "
                "from that."
            )
        trainer.commit(written.path, written.label.step, written.label.kind)

    def remove_outdated(self, path: Path, step: int, kind: str) -> None:
        if not self._ranks.is_main:
            return
        keep = 1 if kind == "snapshot" else self._config.keep_last
        if keep is not None:
            best = self._state.best_checkpoint
            retain(self.run_folder, kind, step, keep, best, self._notices.warn)
        self._notices.say_routine(f"Saved {relative_to_run(path, self.run_folder)}")

    # Resuming

    def resume_setting(self) -> Any:
        """`resume` as the next run is to take it; `None` to go on from memory."""
        if self._has_best_weights:  # the optimizer's state does not belong to them
            return "auto"
        return None if self._goes_on_from_memory else self._config.resume

    def resume_from(self, trainer: CheckpointStages, verified: Path, setting: Any) -> None:
        self._verified = verified
        trainer.load(verified)
        if isinstance(setting, Path):
            self._started_from = relative_to_run(setting, self.run_folder)

    def begin_training(self) -> None:
        self._goes_on_from_memory, self._has_best_weights, self.is_blank = True, False, False
        self.writer.has_failed = False  # that ended the last run, and may have been mended since

    def load_for_use(self, trainer: CheckpointStages, path: Path) -> None:
        """For an evaluation of the checkpoint that `resume` names. Training chooses anew."""
        trainer.load(path)
        self._goes_on_from_memory = False

    def load(self, trainer: CheckpointStages, path: Path) -> None:
        self.finish(trainer)
        is_resume, self._verified = self._verified == path, None
        if not is_resume:
            self._ranks.on_main("verify", lambda: verify_checkpoint(path))
        checkpoint = self._open(path)
        entries = (*self._entries, UserEntry(trainer, self._device), self._random)
        for entry in entries:
            entry.check(checkpoint)
        self._notices.say(f"{'Resuming from' if is_resume else 'Loading'} {path}")
        self._report_changes(checkpoint)
        for entry in entries:
            entry.restore(checkpoint)
        shared = checkpoint.shared
        runs = (Path(shared["run"]), self.run_folder) if shared["best_checkpoint"] else ()
        places = (run / shared["best_checkpoint"] for run in runs)
        self._state.best_checkpoint = next(filter(Path.exists, places), None)
        self._started_from = shared["started_from"]
        self.writer.durable_step = self._state.global_step
        self.begin_training()

    def _open(self, path: Path) -> Checkpoint:
        """With the state of the rank that had this one's share of the data."""
        checkpoint = Checkpoint(path, self._ranks.rank)
        tensor_size = checkpoint.shared.get("tensor_size", 1)
        if tensor_size != self._ranks.ranks_per_batch:
            checkpoint = Checkpoint(path, self._ranks.data_rank * tensor_size)
        checkpoint.shared = upgraded(checkpoint.shared)
        checkpoint.shared["run"] = str(run_that_saved(checkpoint) or self.run_folder)
        return checkpoint

    def _report_changes(self, checkpoint: Checkpoint) -> None:
        # Formats 1 and 2 may hold a key or a token.
        before = hide(checkpoint.load(checkpoint.shared["config"], self._device))
        before["processes"] = checkpoint.world_size
        for key, value in (stored_settings(self._config) | {"processes": self._ranks.size}).items():
            # Earlier formats hold the direction that was taken, also where the key was not set.
            is_unset = key == "greater_is_better" and value is None
            if key in before and before[key] != value and not is_unset:
                self._notices.say(f"{key} changed: {before[key]} -> {value}")

    # Weights alone

    def load_weights(self, trainer: CheckpointStages, path: Path) -> None:
        if not path.exists():
            raise CheckpointError(f"There is no {path}. Name a checkpoint's or an export's folder.")
        self.finish(trainer)
        model = self._slot.current
        is_ours = path.is_dir() and (own_manifest(path) or (path / "state.json").exists())
        kind = self._ranks.on_main("verify", lambda: verify(path).kind if is_ours else "export")
        if kind == "export":
            with in_training_mode(model.unwrapped):
                load_exported_weights(model.unwrapped, path)
        else:
            checkpoint = Checkpoint(path, self._ranks.rank)
            checkpoint.shared["model"] |= checkpoint.shared.get("scored", {})
            model.weights.check_fits(checkpoint)
            with in_training_mode(model.unwrapped):
                model.weights.load(checkpoint, self._device)
        self.is_blank = self._has_best_weights = False

    def load_best_weights(self, trainer: CheckpointStages) -> None:
        state = self._state
        if state.best_step is None or state.best_checkpoint is None:
            raise TrainingError(
                "load_best_at_end is set, but there is no best checkpoint: no evaluation gave a "
                f"finite {self._config.metric_for_best}, or its checkpoint is gone. Unset the key "
                "to end with the last weights."
            )
        trainer.load_weights(state.best_checkpoint)
        self._has_best_weights = True
        self._notices.say(
            f"Ending with the weights of step {state.best_step}, whose "
            f"{self._config.metric_for_best} was {state.best_metric:.5g}."
        )
