"""Passes over data without training, to score it or to predict, and what a score leads to."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader, RandomSampler

from ..config.errors import ConfigError
from ..core.markers import SkipBody
from ..data.source import END, DataSource
from ..data.splits import ONLY_SET
from ..distributed.collectives import finish_gathering
from ..errors import TrainingError
from ..metrics import best
from ..metrics.outputs import Outputs
from ..metrics.records import plain_values
from ..metrics.scores import Scores
from .defaults import checked_weight
from .parts import Parts
from .stages import Call, Stages, first_argument, is_customised

_NOT_BY_EXAMPLE = (
    "predict_step() gave another number of items than its batch has examples, so the joined "
    "outputs do not line up with the data. Put the examples on the first axis, and give several "
    "outputs as a tuple or a dict."
)


class CutShort(BaseException):
    """A signal has come during one of the loop's evaluations, which the resumed run will make."""


@contextlib.contextmanager
def evaluating(trainer: Stages) -> Iterator[None]:
    """The model, and optimizers that keep weights of their own for it, are in eval mode."""
    parts, was_training = trainer._loop_parts, trainer.training
    with parts.aside.stepping_aside(parts.model.module), parts.optimizers.evaluating():
        trainer.training = False
        parts.model.module.eval()
        try:
            yield
        finally:
            trainer.training = was_training


def evaluate(trainer: Stages, sources: Mapping[str, DataSource]) -> dict[str, float]:
    parts = trainer._loop_parts
    if not sources:
        raise ConfigError(
            "There is nothing to evaluate. Pass eval_data, or return it from create_data."
        )
    if parts.agenda.serving == "evaluate" and _must_keep_scored_weights(trainer):
        parts.model.remember_as_scored()
    result: dict[str, float] = {}
    outer_set = parts.state.eval_set
    try:
        for name, source in sources.items():
            parts.state.note_eval_set(None if name == ONLY_SET else name)
            result |= _with_prefix(_score(trainer, source), name)
    finally:
        parts.state.note_eval_set(outer_set)
    return result


def _must_keep_scored_weights(trainer: Stages) -> bool:
    """A callback or an optimizer may have put other weights than training's in place."""
    parts = trainer._loop_parts
    may_differ = (
        is_customised(trainer, "evaluate", "pre", "around") or parts.optimizers.have_modes()
    )
    is_ranked = parts.config.metric_for_best is not None
    return parts.config.load_best_at_end or (is_ranked and may_differ)


def _with_prefix(values: Mapping[str, Any], set_name: str) -> dict[str, Any]:
    prefix = "eval_" if set_name == ONLY_SET else f"eval_{set_name}_"
    return {prefix + str(name).removeprefix("eval_"): value for name, value in values.items()}


def _score(trainer: Stages, source: DataSource) -> dict[str, Any]:
    parts = trainer._loop_parts
    with parts.recorder.diverted_to(Scores()) as scores, contextlib.ExitStack() as cleanup:
        scores.objects.note_those_in_use(vars(trainer).values())
        cleanup.callback(scores.objects.reset)
        # Ranks sum on their own and meet at the end, so they need not have equally many batches.
        for batch in cleanup.enter_context(_one_pass(parts, source, "eval_data")):
            scores.begin_batch()
            means = trainer.eval_step(batch)
            if scores.weight is None and means is not None:  # skipped, with a result
                scores.weigh(checked_weight(trainer.batch_weight(batch)))
            scores.end_batch(means)
        computed = scores.objects.compute(parts.ranks)
        if collected := scores.collected(parts.ranks):
            computed |= _compute_metrics(trainer, collected)
        return (scores.means(parts.ranks) | plain_values(computed)) or {"loss": math.nan}


def _compute_metrics(trainer: Stages, collected: dict[str, Any]) -> Mapping[str, Any]:
    if not is_customised(trainer, "compute_metrics", "pre", "around", "post"):
        raise TrainingError(
            f"eval_step() collected {', '.join(collected)}, but nothing uses that. Define "
            "compute_metrics(self, collected), which returns a dict of numbers."
        )
    metrics = trainer.compute_metrics(collected)
    if not isinstance(metrics, Mapping):
        raise TrainingError(f"compute_metrics() must return a dict of numbers, not {metrics!r}.")
    return metrics


def weigh_eval_batch(body: Call, trainer: Stages, /, *args: Any, **kwargs: Any) -> Any:
    scores = trainer._loop_parts.recorder.scores
    if trainer._loop_parts.strategy.share_skip(False):
        raise SkipBody
    if scores is not None and scores.weight is None:  # else an override has split its batch
        scores.weigh(checked_weight(trainer.batch_weight(first_argument(args, kwargs, "batch"))))
    return body(trainer, *args, **kwargs)


def predict(trainer: Stages, source: DataSource) -> Any:
    parts, outputs = trainer._loop_parts, Outputs("predict_step()")
    total = source.batches_per_epoch()
    _warn_unless_whole_and_in_order(parts, source.loader)
    with (
        evaluating(trainer),
        torch.no_grad(),
        parts.recorder.diverted_to(Scores()),
        _one_pass(parts, source, "The data to predict on") as batches,
    ):
        share = total and math.ceil(total / parts.ranks.data_size)
        for number, batch in enumerate(parts.console.counting(batches, share)):
            parts.strategy.share_skip(False)  # one that skipped the last batch waits for its group
            with parts.precision.autocast(enabled=parts.precision.dtype is not None):
                output = trainer.predict_step(batch)
            if output is not None:  # it may have been skipped
                lengths = outputs.add(number, output)
                if lengths - {parts.fetcher.examples_in(batch)}:
                    parts.notices.warn_once(_NOT_BY_EXAMPLE)
    return outputs.joined(parts.ranks)


def _warn_unless_whole_and_in_order(parts: Parts, loader: DataLoader[Any]) -> None:
    if loader.drop_last or isinstance(loader.sampler, RandomSampler):
        parts.notices.warn_once(
            "predict() got a DataLoader that shuffles or drops its last batch, so the outputs do "
            "not line up with its dataset. Pass the dataset itself."
        )


@contextlib.contextmanager
def _one_pass(parts: Parts, source: DataSource, what: str) -> Iterator[Iterator[Any]]:
    may_be_cut_short = parts.agenda.serving == "evaluate"

    def batches() -> Iterator[Any]:
        source.open(0)
        count, is_cut_short = 0, False
        while not is_cut_short and (batch := parts.fetcher.fetch(source)) is not END:
            count += 1
            yield batch
            is_cut_short = may_be_cut_short and parts.inbox.interrupts_evaluation()
        finish_gathering(parts.ranks)
        counts, cuts = parts.ranks.tally("the end of an evaluation", count, is_cut_short)
        if cuts.max:
            raise CutShort
        source.at_end(look_ahead=True)
        source.end_epoch()
        if not counts.max:
            raise TrainingError(
                f"{what} gave no example. An iterator runs dry; pass a list or a dataset."
            )

    with parts.fetcher.set_aside(), contextlib.closing(source):
        yield batches()


def checked_result(result: Any) -> dict[str, Any]:
    if not isinstance(result, Mapping):
        raise TrainingError(f"evaluate() must return a dict of numbers, not {result!r}.")
    return dict(result)


def count_result(parts: Parts, metrics: Mapping[str, Any]) -> None:
    """Let one of the loop's own evaluations count for plateaus and the best."""
    config, plateaus = parts.config, parts.optimizers.plateau_schedulers()
    if not (config.metric_for_best or plateaus):
        return
    # A callback may have added the metric on one rank only, or with a value of its own on each.
    name = best.main_metric(config)
    score = parts.ranks.on_main("the best metric", lambda: best.metric_named(name, metrics))
    for scheduler in plateaus:
        scheduler.step(score)
    greater = best.greater_is_better(config)
    if config.metric_for_best and best.is_better(score, parts.state.best_metric, greater):
        parts.state.note_best(score)
        parts.agenda.request_again("save")
    else:
        parts.model.set_scored({})


def settle_direction(parts: Parts) -> None:
    """Say which way the main metric counts, and make plateau schedulers follow it."""
    config, plateaus = parts.config, parts.optimizers.plateau_schedulers()
    name = best.main_metric(config)
    known = best.known_direction(name, config)
    if config.metric_for_best and config.greater_is_better is None:
        message = f"For the best checkpoint, {best.describe_direction(name, bool(known))}"
        if known is None:
            parts.notices.warn_once(f"{message}, as its name does not tell. Set greater_is_better.")
        else:
            parts.console.say(f"{message}.", routine=True)
    for scheduler in plateaus:
        if known is False and scheduler.mode == "max":
            raise ConfigError(
                f"ReduceLROnPlateau has mode='max', but it follows {name}, of which lower is "
                "better. Set metric_for_best to the metric that you mean."
            )
        if known and scheduler.mode == "min":  # its default, which need not have been meant
            scheduler.mode, scheduler.mode_worse, scheduler.best = "max", -math.inf, -math.inf
            parts.notices.say(f"For ReduceLROnPlateau, {best.describe_direction(name, True)}.")
