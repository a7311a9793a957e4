"""What transformers' callbacks expect of their Trainer: arguments, state, control and events."""

import math
import os
import sys
import weakref
from typing import Any

import transformers

from ...core.mixin import callback_objects
from ...metrics.best import Criterion
from ...metrics.media import split_media
from ...metrics.records import plain_values
from ...randomness import random_state, set_random_state
from ...training.model import modes_of, set_modes
from ...training.trainer import Trainer
from .arguments import training_arguments

_FLAGS = {
    "should_log": "should_log",
    "should_evaluate": "should_evaluate",
    "should_save": "should_save",
    "should_epoch_stop": "should_end_epoch",
    "should_training_stop": "should_stop",
}
_SAVED = ("best_metric", "best_global_step", "log_history", "epoch")


def their_callbacks(trainer: Trainer) -> list[Any]:
    theirs = transformers.TrainerCallback
    return [given for given in callback_objects(trainer) if isinstance(given, theirs)]


class Bridge:
    """The arguments, state and control that a trainer's transformers callbacks share."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer: Any = weakref.proxy(trainer)
        own = getattr(trainer, "args", None)
        is_theirs = isinstance(own, transformers.TrainingArguments)
        self.args: Any = own if is_theirs else training_arguments(trainer)
        self.state = transformers.TrainerState(
            is_world_process_zero=trainer.rank == 0,
            is_local_process_zero=int(os.environ.get("LOCAL_RANK", 0)) == 0,
            train_batch_size=trainer.config.batch_size,
        )
        self.control = transformers.TrainerControl()
        self.has_begun = self.epoch_is_open = False
        self.window = -1
        """The accumulation window for which `on_step_begin` has fired."""
        self.due: set[str] = set()
        """Which of "log", "evaluate" and "save" are still to follow the latest update."""
        self.cancelled: set[str] = set()
        """Those that were due, and whose flag a callback has cleared."""
        self.summary: dict[str, float] = {}
        """The last record of a run, if the trainer has more to say than the mean loss."""

    def fire(self, event: str, **more: Any) -> None:
        trainer = self._trainer
        for theirs, ours in _FLAGS.items():
            wanted = getattr(trainer.control, ours) or theirs.removeprefix("should_") in self.due
            setattr(self.control, theirs, wanted)
        best = trainer.state.best_checkpoint
        best = best and getattr(trainer.state, "best_model_checkpoint", best)
        self.state.best_model_checkpoint = best and str(best)
        parts = {
            "model": trainer.unwrapped_model,
            "processing_class": trainer.tokenizer,
            "optimizer": trainer.optimizer,
            "lr_scheduler": trainer.scheduler,
            "train_dataloader": trainer.train_dataloader,
            "eval_dataloader": trainer.eval_dataloader,
        }
        for callback in their_callbacks(trainer):
            changed = getattr(callback, event)(self.args, self.state, self.control, **parts, **more)
            self.control = self.control if changed is None else changed
        if not trainer.is_running:  # a flag would wait for the next run
            return
        for theirs, ours in _FLAGS.items():
            action, wanted = theirs.removeprefix("should_"), getattr(self.control, theirs)
            if action not in self.due:
                setattr(trainer.control, ours, wanted)
            elif not wanted:
                self.due.remove(action)
                self.cancelled.add(action)

    def fire_between_updates(self, event: str) -> None:
        """Callbacks sample here, and count on transformers to put the model back in train mode."""
        trainer = self._trainer
        modes = modes_of(trainer.unwrapped_model)
        generators = random_state(trainer.device)
        self.fire(event)
        set_modes(modes)
        if event != "on_step_end" or self.control.should_save or self.control.should_evaluate:
            set_random_state(generators, trainer.device)

    def begin(self) -> None:
        """On the first event after a resume, so that `on_train_begin` sees the restored step."""
        if self.has_begun:
            return
        trainer, state = self._trainer, self.state
        self.has_begun, state.global_step = True, trainer.global_step
        state.max_steps = trainer.total_steps or sys.maxsize
        per_epoch = trainer.steps_per_epoch or state.max_steps
        state.num_train_epochs = trainer.config.epoch_limit or math.ceil(
            state.max_steps / per_epoch
        )
        state.compute_steps(self.args, state.max_steps)
        self.fire_between_updates("on_train_begin")

    def count_update(self) -> None:
        trainer = self._trainer
        self.state.global_step = trainer.global_step
        done = trainer.global_step - trainer.state.epoch_start_step
        batches = _length(trainer.train_dataloader)
        per_process = math.ceil(batches / trainer.data_size) if batches else None
        share = done / self.state.max_steps
        if per_process:
            share = done * trainer.config.gradient_accumulation_steps / per_process
        self.state.epoch = trainer.data_position[0] + min(1.0, share)

    def end_epoch(self) -> None:
        if self.epoch_is_open:
            self.epoch_is_open = False
            self.fire_between_updates("on_epoch_end")

    def log(self, metrics: dict[str, Any]) -> None:
        if self._trainer.is_running:
            self.begin()
        numbers, media = split_media(metrics)  # their callbacks write logs as JSON
        if media and not numbers:
            return
        # Their TensorBoard callback drops whatever is not a Python number.
        logs = plain_values(numbers) | {"epoch": self.state.epoch}
        logs.pop("step", None)
        record = logs | {"step": self.state.global_step}
        # An evaluation is logged here in any case, and its caller may log it too.
        if [record] != self.state.log_history[-1:]:
            self.state.log_history.append(record)
            self.fire("on_log", logs=logs)

    def mean_loss(self) -> float:
        """Over the run's updates. Each logged loss stands for those since the one before."""
        total, step = 0.0, 0
        for record in self.state.log_history:
            if "loss" in record:
                total, step = total + record["loss"] * (record["step"] - step), record["step"]
        return total / step if step else math.nan

    def evaluated(self, metrics: dict[str, Any]) -> None:
        self.fire("on_evaluate", metrics=split_media(metrics)[0])

    def note_best(self, metrics: dict[str, float]) -> None:
        """After `on_evaluate`: any earlier, and early stopping would never see an improvement."""
        name = self.args.metric_for_best_model
        if name in metrics or f"eval_{name}" in metrics:
            criterion = Criterion(name, self.args.greater_is_better)
            score = criterion.score(metrics)
            if criterion.is_better(score, self.state.best_metric):
                self.state.best_metric, self.state.best_global_step = score, self.state.global_step

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self.state, name) for name in _SAVED}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self.state).update(state)


def _length(loader: Any) -> int | None:
    try:
        return len(loader)
    except TypeError:  # of iterable data
        return None
