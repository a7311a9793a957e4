"""The default `batch_weight`: when the model's loss is measured, and when a doubt ends the run."""

from typing import Any

from torch import Tensor

from ...data.batches import MAPPINGS
from ..parts import Parts
from ..stages import Stages, overrides_of


def default_weight(trainer: Stages, batch: Any) -> float:
    parts = trainer._loop_parts
    weigher = parts.weigher
    if not isinstance(batch, MAPPINGS):
        return parts.fetcher.examples_in(batch)
    # A loss of the user's on rows of labels usually divides by what the model's own does.
    if weigher.fit is None and (_uses_own_loss(trainer) or _has_rows_of_labels(batch)):
        weigher.measure(parts.model.unwrapped, batch)
    if weigher.fit and weigher.fit.doubt and _uses_own_loss(trainer):
        is_overridden = "batch_weight" in overrides_of(trainer).stages
        if not is_overridden and (joined_by := _what_joins_batches(parts, trainer.training)):
            weigher.refuse(parts.model.unwrapped, batch, joined_by)
    return weigher.weigh(batch)


def _uses_own_loss(trainer: Stages) -> bool:
    """Whether the batch is known to go to `model(**batch)` as it is."""
    overrides = overrides_of(trainer)
    callers = {"loss", "step" if trainer.training else "eval_step"}
    may_rewrite = {"pre-loss", "around-loss"} & {*overrides.plan.events_that_may_act}
    return callers.isdisjoint(overrides.stages) and not may_rewrite


def _has_rows_of_labels(batch: Any) -> bool:
    labels = batch.get("labels")
    return isinstance(labels, Tensor) and labels.dim() > 1 and not labels.is_floating_point()


def _what_joins_batches(parts: Parts, is_training: bool) -> str | None:
    """In words; `None` if no update and no score depends on the weights of batches."""
    size = (parts.training_size if is_training else parts.evaluator.part_size).size
    if size is not None and parts.fetcher.latest and parts.fetcher.latest.examples > size:
        return "under micro_batch_size"
    if not is_training:
        return "in an evaluation" if parts.evaluator.has_several_batches else None
    if parts.accumulator.size > 1:
        return "under gradient accumulation"
    if parts.ranks.data_size > 1:
        return "over the processes"
    # Better now than after the first epoch.
    evaluates = parts.config.eval_every is not None and "eval_step" not in parts.overrides.stages
    if evaluates and any(each.batches_per_epoch() != 1 for each in parts.data.evaluation.values()):
        return "in each evaluation"
    return None
