"""`trainer.state` and `trainer.callback_handler`, as a transformers script reads them."""

import dataclasses
from pathlib import Path
from typing import Any

from ..training.state import TrainerState
from .folders import model_folder_of

_IN_THEIR_SENSE = ("epoch", "log_history")


class StateView:
    """Our state together with transformers'. `epoch` and `log_history` have their meaning."""

    _ours: TrainerState
    _theirs: Any

    def __init__(self, ours: TrainerState, theirs: Any) -> None:
        vars(self).update(_ours=ours, _theirs=theirs)

    def _holder(self, name: str) -> Any:
        is_ours = name not in _IN_THEIR_SENSE and hasattr(self._ours, name)
        return self._ours if is_ours else self._theirs

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # as when it is copied
            raise AttributeError(name)
        return getattr(self._holder(name), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._holder(name), name, value)

    @property
    def best_model_checkpoint(self) -> str | None:
        """The folder from which `from_pretrained` loads the best model."""
        best = self._ours.best_checkpoint
        return None if best is None else str(model_folder_of(best))

    def _as_theirs(self) -> Any:
        return dataclasses.replace(
            self._theirs,
            global_step=self._ours.global_step,
            best_metric=self._ours.best_metric,
            best_global_step=self._ours.best_step,
            best_model_checkpoint=self.best_model_checkpoint,
        )

    def save_to_json(self, json_path: str | Path) -> None:
        """In the form of transformers' trainer_state.json."""
        self._as_theirs().save_to_json(json_path)

    def __repr__(self) -> str:
        return repr(self._as_theirs())


@dataclasses.dataclass(frozen=True)
class HandlerView:
    """What scripts use of transformers' `CallbackHandler`."""

    callbacks: tuple[Any, ...]

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: Any) -> Any:
        """For an override of `evaluate`. The event fires anyway when that returns."""
        return control
