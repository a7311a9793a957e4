"""Passes over data without training, to score it or to predict."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from ..data.source import END, DataSource
from ..data.splits import ONLY_SET, Fetcher
from ..distributed.collectives import finish_gathering
from ..distributed.comm import Ranks
from ..distributed.strategy import Strategy
from ..errors import TrainingError
from ..metrics.outputs import Outputs
from ..metrics.recorder import Recorder
from ..metrics.records import plain_values
from ..metrics.scores import Scores
from ..optimization.optimizers import Optimizers
from ..optimization.precision import Precision
from ..randomness import derive_seed, seed_everything
from .best_score import BestScore
from .defaults import checked_weight
from .isolation import Isolation
from .model import ModelSlot
from .overrides import Overrides
from .splitting import PartSize, free_memory
from .state import TrainerState

Progress = Callable[[Iterator[Any], int | None], Iterable[Any]]
"""Shows how far a pass over so many batches has come."""


class EvaluationStages(Protocol):
    """What the evaluator calls on the trainer."""

    training: bool

    def batch_weight(self, batch: Any) -> float | Tensor: ...
    def split_batch(self, batch: Any, size: int) -> list[Any]: ...
    def eval_step(self, batch: Any) -> dict[str, Any]: ...
    def compute_metrics(self, collected: dict[str, Any]) -> dict[str, Any]: ...
    def predict_step(self, batch: Any) -> Any: ...


class CutShort(BaseException):
    """A signal has come during one of the loop's evaluations, which the resumed run will make."""


@dataclass(kw_only=True, eq=False)
class Evaluator:
    """Evaluates and predicts, and owns the best score."""

    state: TrainerState
    best: BestScore
    part_size: PartSize
    slot: ModelSlot
    optimizers: Optimizers
    fetcher: Fetcher
    recorder: Recorder
    isolation: Isolation
    precision: Precision
    strategy: Strategy
    ranks: Ranks

    def __post_init__(self) -> None:
        self._has_collected = False
        self.has_several_batches = False
        """Of the set that is being scored."""
        self._predicted_at, self._predictions = 0, 0
        """The step of the latest call of `predict`, and the number of calls at that step."""

    @contextlib.contextmanager
    def eval_mode(self, trainer: EvaluationStages) -> Iterator[None]:
        """The model, and optimizers that keep weights of their own for it, are in eval mode."""
        module, was_training = self.slot.current.module, trainer.training
        with self.isolation.isolating(module), self.optimizers.evaluating():
            trainer.training = False
            module.eval()
            try:
                yield
            finally:
                trainer.training = was_training

    # Evaluating

    def evaluate(
        self,
        trainer: EvaluationStages,
        sources: Mapping[str, DataSource],
        overrides: Overrides,
        interrupted: Callable[[], bool] | None,
    ) -> dict[str, float]:
        """`interrupted` is given for the loop's own evaluations, which a signal may cut short."""
        if interrupted is not None and self.best.needs_weights(overrides.prepares_evaluations):
            self.best.scored_weights = self.slot.current.copy_of_weights()
        result: dict[str, float] = {}
        outer_set = self.state.eval_set
        try:
            for name, source in sources.items():
                self.state.eval_set = None if name == ONLY_SET else name
                result |= _with_prefix(self._score(trainer, source, overrides, interrupted), name)
        finally:
            self.state.eval_set = outer_set
        if "compute_metrics" in overrides.stages and not self._has_collected:
            raise TrainingError(
                "compute_metrics() is never called, because nothing was collected for it. Call "
                "self.collect(name=values) in eval_step(), as in self.collect(logits=logits, "
                "labels=labels)."
            )
        return result

    def _score(
        self,
        trainer: EvaluationStages,
        source: DataSource,
        overrides: Overrides,
        interrupted: Callable[[], bool] | None,
    ) -> dict[str, Any]:
        self.has_several_batches = source.batches_per_epoch() != 1
        with self.recorder.diverted_to(Scores()) as scores, contextlib.ExitStack() as cleanup:
            scores.objects.note_those_in_use(vars(trainer).values())
            cleanup.callback(scores.objects.reset)
            # Ranks sum on their own until the end, so they need not have equally many batches.
            for batch in cleanup.enter_context(self._one_pass(source, "eval_data", interrupted)):
                scores.next_batch()
                self._in_parts(trainer, batch, functools.partial(_eval_step, trainer, scores))
            computed = scores.objects.compute(self.ranks)
            if collected := scores.collected(self.ranks):
                self._has_collected = True
                computed |= _compute_metrics(trainer, collected, overrides)
            return (scores.means(self.ranks) | plain_values(computed)) or {"loss": math.nan}

    def weigh(self, trainer: EvaluationStages, batch: Any) -> None:
        """At the start of `eval_step`, once its pre-callbacks have had the batch."""
        scores = self.recorder.scores
        if scores is not None and scores.weight is None:  # else an override has split its batch
            scores.weigh(checked_weight(trainer.batch_weight(batch)))

    def collect(self, values: Mapping[str, Any]) -> None:
        scores = self.recorder.scores
        if scores is None or not scores.is_in_batch:
            raise TrainingError(
                "collect() keeps values for compute_metrics(), so call it in eval_step(). In a "
                "loss that training uses too, call it only `if not self.training`."
            )
        for name, value in values.items():
            scores.collect(name, value)

    # Predicting

    def predict(self, trainer: EvaluationStages, source: DataSource, progress: Progress) -> Any:
        outputs, total = Outputs("predict_step()"), source.batches_per_epoch()
        with (
            self.eval_mode(trainer),
            torch.no_grad(),
            self.recorder.diverted_to(Scores()),
            self._one_pass(source, "The data to predict on", None) as batches,
        ):
            self._draw_anew(source)
            share = total and math.ceil(total / self.ranks.data_size)
            for number, batch in enumerate(progress(batches, share)):
                step = functools.partial(self._predict_step, trainer, outputs, number)
                self._in_parts(trainer, batch, step)
        return outputs.joined(self.ranks)

    def _predict_step(
        self, trainer: EvaluationStages, outputs: Outputs, number: int, batch: Any
    ) -> None:
        self.strategy.share_skip(False)  # a rank that skipped a batch waits for its group
        with self.precision.autocast(enabled=self.precision.dtype is not None):
            output = trainer.predict_step(batch)
        if output is not None:  # it may have been skipped
            _check_lengths(outputs.add(number, output), self.fetcher.examples_in(batch))

    def _draw_anew(self, source: DataSource) -> None:
        """Training's generators are put back after each call, so the next would repeat this one."""
        step = self.state.global_step
        earlier = self._predictions if step == self._predicted_at else 0
        self._predicted_at, self._predictions = step, earlier + 1
        if earlier:
            seed_everything(derive_seed(int(torch.randint(2**31, (), device="cpu")), earlier))
        if earlier or step:
            source.reseed(derive_seed(source.seed, step, earlier))

    # Passes

    def _in_parts(self, trainer: EvaluationStages, batch: Any, step: Callable[[Any], None]) -> None:
        """`step` on the batch, or under `micro_batch_size` on each of its parts."""
        if self.part_size.size is None and not self.part_size.is_auto:
            return step(batch)
        examples = self.fetcher.examples_in(batch)
        if examples <= (self.part_size.size or examples):
            try:
                return step(batch)
            except RuntimeError as error:
                if not self.part_size.shrink(error, examples):
                    raise
            free_memory()
        parts = trainer.split_batch(batch, self.part_size.size or examples)
        if len(parts) == 1:  # an override cannot make it smaller
            return step(parts[0])
        for part in parts:
            self._in_parts(trainer, part, step)

    @contextlib.contextmanager
    def _one_pass(
        self, source: DataSource, what: str, interrupted: Callable[[], bool] | None
    ) -> Iterator[Iterator[Any]]:
        def batches() -> Iterator[Any]:
            source.open(0)
            count, is_cut_short = 0, False
            while not is_cut_short and (batch := self.fetcher.fetch(source)) is not END:
                count += 1
                yield batch
                is_cut_short = interrupted is not None and interrupted()
            finish_gathering(self.ranks)
            counts, cuts = self.ranks.tally("the end of an evaluation", count, is_cut_short)
            if cuts.max:
                raise CutShort
            source.at_end(look_ahead=True)
            source.end_epoch()
            if not counts.max:
                raise TrainingError(
                    f"{what} gave no example. An iterator runs dry; pass a list or a dataset."
                )

        with self.fetcher.set_aside(), contextlib.closing(source):
            yield batches()


def _eval_step(trainer: EvaluationStages, scores: Scores, batch: Any) -> None:
    scores.begin_step()
    means = trainer.eval_step(batch)
    if scores.weight is None and means is not None:  # skipped, with a result
        scores.weigh(checked_weight(trainer.batch_weight(batch)))
    scores.end_step(means)


def checked_result(result: Any) -> dict[str, Any]:
    if not isinstance(result, Mapping):
        raise TrainingError(f"evaluate() must return a dict of numbers, not {result!r}.")
    return dict(result)


def _with_prefix(values: Mapping[str, Any], set_name: str) -> dict[str, Any]:
    prefix = "eval_" if set_name == ONLY_SET else f"eval_{set_name}_"
    return {prefix + str(name).removeprefix("eval_"): value for name, value in values.items()}


def _compute_metrics(
    trainer: EvaluationStages, collected: dict[str, Any], overrides: Overrides
) -> Mapping[str, Any]:
    if not overrides.uses_collected:
        raise TrainingError(
            f"eval_step() collected {', '.join(collected)}, but nothing uses that. Define "
            "compute_metrics(self, collected), which returns a dict of numbers."
        )
    metrics = trainer.compute_metrics(collected)
    if not isinstance(metrics, Mapping):
        raise TrainingError(f"compute_metrics() must return a dict of numbers, not {metrics!r}.")
    return metrics


def _check_lengths(lengths: set[int], examples: int) -> None:
    if wrong := lengths - {examples}:
        raise TrainingError(
            f"predict_step() gave {min(wrong)} items for a batch of {examples} examples, so the "
            "outputs would not line up with the data. Put the examples on the first axis, and give "
            "several outputs as a tuple or a dict."
        )
