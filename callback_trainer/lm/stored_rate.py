"""A stored run that never set its learning rate goes on at the one that it has had."""

from pathlib import Path
from typing import Any

from ..checkpoint.errors import CheckpointError
from ..checkpoint.stored import stored_checkpoint
from ..config.choices import is_chosen
from ..training.checkpointer.upgrade import upgraded
from .config import LMConfig

_SHARED_DEFAULT: float = LMConfig.model_fields["learning_rate"].default


class KeepStoredRate:
    """For a task with a default rate of its own, whose stored runs may have that of `LMConfig`."""

    _missed: Path | None = None

    def pre_create_model_callback(self, trainer: Any) -> None:
        if _would_change_rate(trainer, trainer.config.resume):
            trainer.config.learning_rate = _SHARED_DEFAULT

    def post_load_callback(self, trainer: Any, result: None, path: Path) -> None:
        # The optimizer is made before a checkpoint is fetched from a mirror or named to `load`.
        self._missed = path if _would_change_rate(trainer, path) else None

    def pre_epoch_callback(self, trainer: Any) -> None:
        if self._missed is not None:
            raise CheckpointError(
                f"{self._missed} was trained at another rate than this task's default. To go on "
                f"at that rate, set `learning_rate: {_SHARED_DEFAULT}`."
            )


def _would_change_rate(trainer: Any, resume: Any) -> bool:
    config = trainer.config
    if is_chosen(config, "learning_rate") or config.learning_rate == _SHARED_DEFAULT:
        return False
    checkpoint = stored_checkpoint(trainer.run_folder, resume)
    if checkpoint is None or checkpoint.shared["config"]["learning_rate"] != _SHARED_DEFAULT:
        return False
    # An optimizer that the program makes itself may not have read the key.
    optimizers = upgraded(checkpoint.shared)["optimizers"].values()
    return any(
        group["lr"] == _SHARED_DEFAULT for each in optimizers for group in each["built_with"]
    )
