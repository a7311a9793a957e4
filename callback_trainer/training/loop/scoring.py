"""The body of `evaluate`: handing the evaluator its data, and a way to be cut short."""

from ...config.errors import ConfigError
from ...data.splits import Loaders
from ..stages import Stages, overrides_of


def score(trainer: Stages, loaders: Loaders | None) -> dict[str, float]:
    """The means of `eval_step` over these loaders, else over the trainer's own."""
    parts = trainer._loop_parts
    if loaders is None and not parts.data.evaluation:
        raise ConfigError(
            "There is nothing to evaluate. Pass eval_data, or return it from create_data."
        )
    sources = parts.data.evaluation if loaders is None else parts.data.sources_for(loaders)
    is_due = parts.triggers.serving == "evaluate"
    interrupted = parts.inbox.interrupts_evaluation if is_due else None
    return parts.evaluator.evaluate(trainer, sources, overrides_of(trainer), interrupted)
