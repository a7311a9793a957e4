"""The best score of a run, and the schedulers that follow the same metric."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ..config.errors import ConfigError
from ..config.schema import TrainerConfig
from ..data.fingerprint import difference
from ..data.splits import Splits
from ..distributed.comm import Ranks
from ..metrics.best import Criterion, criterion_by_name
from ..optimization.optimizers import Optimizers
from ..run.notices import Notices
from .state import TrainerState


class BestScore:
    """Ranks the loop's own evaluations. Scores compare only on one metric and the same data."""

    def __init__(
        self,
        config: TrainerConfig,
        state: TrainerState,
        data: Splits,
        optimizers: Optimizers,
        ranks: Ranks,
        notices: Notices,
    ) -> None:
        self._config, self._state, self._data = config, state, data
        self._optimizers, self._ranks, self._notices = optimizers, ranks, notices
        self.scored_weights: dict[str, Tensor] = {}
        """The weights as the best evaluation saw them, where those may not be training's."""
        self.yardstick: dict[str, Any] | None = None
        """The metric, its direction and the data's fingerprints, of the scores so far."""

    def criterion(self, name: str | None = None, greater: bool | None = None) -> Criterion:
        """By default, that of `metric_for_best`, else of the evaluation's loss."""
        main = self._config.metric_for_best or "eval_loss"
        name = name or main
        if greater is None and name.removeprefix("eval_") == main.removeprefix("eval_"):
            greater = self._config.greater_is_better
        if greater is None:
            return criterion_by_name(name, self._data.evaluation)
        return Criterion(name, greater)

    def needs_weights(self, may_be_swapped: bool) -> bool:
        """Whether an evaluation must keep a copy of the weights that it scores."""
        may_differ = may_be_swapped or self._optimizers.have_modes()
        is_ranked = self._config.metric_for_best is not None
        return self._config.load_best_at_end or (is_ranked and may_differ)

    def prepare(self) -> None:
        """Before training: say which way the metric counts, and turn plateau schedulers so."""
        config, criterion = self._config, self.criterion()
        if config.metric_for_best and config.greater_is_better is None:
            self._notices.say_routine(f"For the best checkpoint, {criterion}.")
        for scheduler in self._optimizers.plateau_schedulers():
            if not criterion.greater and scheduler.mode == "max":
                raise ConfigError(
                    f"ReduceLROnPlateau has mode='max', but it follows {criterion.name}, of which "
                    "lower is better. Set metric_for_best to the metric that you mean."
                )
            if criterion.greater and scheduler.mode == "min":  # its default, so maybe not meant
                scheduler.mode, scheduler.mode_worse, scheduler.best = "max", -math.inf, -math.inf
                self._notices.say(f"For ReduceLROnPlateau, {criterion}.")

    def start_again_if_changed(self) -> None:
        """Forget the scores so far if the next would not compare with them. A collective."""
        config, before = self._config, self.yardstick
        sets = {name: source.fingerprint() for name, source in self._data.evaluation.items()}
        metric = config.metric_for_best and config.metric_for_best.removeprefix("eval_")
        now = {"metric": metric, "greater": self.criterion().greater, "sets": sets}
        self.yardstick = now
        if before is None:
            return
        has_other_data = before["sets"] is not None and self._ranks.on_main(
            "evaluation data", lambda: sets_difference(before["sets"], sets)
        )
        if has_other_data:
            self._state.scores_since = self._state.global_step
        if has_other_data or (before["metric"], before["greater"]) != (metric, now["greater"]):
            self._start_again()

    def _start_again(self) -> None:
        if self._state.best_step is not None:
            self._notices.say("The metric or its data has changed, so the best score starts again.")
        self._state.best_metric = self._state.best_step = None
        self.scored_weights = {}
        for scheduler in self._optimizers.plateau_schedulers():
            scheduler.best, scheduler.num_bad_epochs = scheduler.mode_worse, 0

    def count(self, metrics: Mapping[str, Any]) -> bool:
        """Let an evaluation count for plateaus and the best. Returns whether it is a new best."""
        plateaus, state = self._optimizers.plateau_schedulers(), self._state
        if not (self._config.metric_for_best or plateaus):
            return False
        criterion = self.criterion()
        # A callback may have added the metric on one rank only, or with its own value on each.
        score = self._ranks.on_main("the best metric", lambda: criterion.score(metrics))
        for scheduler in plateaus:
            scheduler.step(score)
        if self._config.metric_for_best and criterion.is_better(score, state.best_metric):
            state.best_metric, state.best_step = score, state.global_step
            return True
        self.scored_weights = {}
        return False


def sets_difference(then: Mapping[str, Any], now: Mapping[str, Any]) -> str | None:
    """How evaluation sets differ, by their fingerprints. The words follow "The data"."""
    if then.keys() != now.keys():
        return "has other sets" if then and now else f"has been {'added' if now else 'removed'}"
    return next(filter(None, (difference(then[name], now[name]) for name in then)), None)
