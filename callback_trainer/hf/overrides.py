"""A subclass's overrides of transformers' methods: they take effect, or are refused."""

import inspect
from typing import Any

import transformers

from ..config.errors import ConfigError

_SAMPLER = "Override get_train_dataloader(), and return a plain DataLoader."
_SAVE = "Override save_model(), or add a post-save callback."
_REMEDIES = {
    "training_step": "Override compute_loss(), or step(self, batch).",
    "create_optimizer_and_scheduler": "Override create_optimizer() and create_scheduler().",
    "_get_train_sampler": _SAMPLER,
    "_get_eval_sampler": "Override get_eval_dataloader().",
    "_prepare_inputs": "Change the batch in a pre_step_callback and a pre_eval_step_callback.",
    "_maybe_log_save_evaluate": "Set flags of self.control in a post_optimizer_step_callback.",
    "_save": _SAVE,
    "_save_checkpoint": _SAVE,
}


def refuse_dead_overrides(cls: type, ours: type) -> None:
    """Methods of transformers' Trainer that `ours` lacks are called by nothing here."""
    for name, _ in inspect.getmembers(transformers.Seq2SeqTrainer, inspect.isfunction):
        if hasattr(cls, name) and not hasattr(ours, name):
            remedy = _REMEDIES.get(name, "Use a stage or a callback; see docs/other-trainers.md.")
            raise ConfigError(f"{cls.__name__}.{name}() would never be called. {remedy}")
    _, *parameters = inspect.signature(cls.create_scheduler).parameters.values()  # type: ignore[attr-defined]
    if any(p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters):
        raise ConfigError(
            f"{cls.__name__}.create_scheduler() is called without arguments. Give them defaults, "
            "and take the run's length from self.total_steps."
        )


def _optimizer_as_assigned(trainer: Any, result: Any) -> Any:
    return trainer.optimizer if result is None else None


def _scheduler_as_assigned(trainer: Any, result: Any) -> Any:
    return trainer.scheduler if result is None else None


def _record_as_given(trainer: Any, result: Any, metrics: Any) -> Any:
    return metrics if result is None else None


RESULTS_OF_OVERRIDES = [
    ("post-create-optimizer", _optimizer_as_assigned),
    ("post-create-scheduler", _scheduler_as_assigned),
    ("post-log", _record_as_given),
]
"""An override that was written for transformers may return nothing where our stage has a result."""
