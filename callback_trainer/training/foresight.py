"""Which of its coming passes a rank can foresee, so that ranks need not meet before them."""

from .stages import Stages

_KINDS = ("pre", "around", "post")
_WITHIN_A_BATCH = frozenset(f"{kind}-{stage}" for kind in _KINDS for stage in ("loss", "backward"))
_BETWEEN_BATCHES = frozenset(f"{kind}-step" for kind in _KINDS)


def offer_to_keep_step(trainer: Stages, weight: float) -> None:
    """At the start of a step. A callback or an override could call the model, or skip a batch."""
    parts, events = trainer._loop_parts, trainer._callback_plan.events_that_may_act
    overridden, accumulator = parts.blueprint.overridden, parts.accumulator
    if (
        not parts.strategy.is_sharded
        or {"step", "backward"} & overridden
        or events & _WITHIN_A_BATCH
    ):
        return
    calls = _model_calls(trainer)
    if calls is None:
        return
    batches = 1
    # Else the step was called by hand, or is being run again.
    comes_from_data = (
        accumulator.batches == accumulator.window.steps and parts.recorder.scores is None
    )
    if comes_from_data and not ({"train", "epoch"} & overridden or events & _BETWEEN_BATCHES):
        assert parts.data.train is not None
        batches += min(
            accumulator.size - accumulator.window.steps, parts.data.train.batches_ahead()
        )
    parts.strategy.offer(weight, batches, calls)


def _model_calls(trainer: Stages) -> int | None:
    """A class that changes `loss` must say it anew."""
    for cls in type(trainer).__mro__:
        if callable(vars(cls).get("model_calls_per_batch")):
            return trainer.model_calls_per_batch()
        if "loss" in vars(cls):
            break
    return None
