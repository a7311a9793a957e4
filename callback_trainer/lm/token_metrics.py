"""Tokens per second and perplexity."""

import math
from collections.abc import Mapping
from typing import Any

from ..core.markers import only_watches, priority
from ..training.trainer import Trainer


class TokenMetrics:
    """Adds tokens per second and perplexity to the log."""

    def __init__(self) -> None:
        self._tokens = self._examples = 0
        self._sets: set[str] = set()

    @priority(-100)  # while the mask is still the one that the host has a copy of
    @only_watches
    def pre_step_callback(self, trainer: Trainer, batch: Any) -> None:
        if isinstance(batch, Mapping) and "attention_mask" in batch:
            self._tokens += int(trainer.on_host(batch["attention_mask"]).sum())
            self._examples += len(batch["attention_mask"])
        elif isinstance(batch, Mapping) and "position_ids" in batch:
            # Padding has the position 0, and so has the token before each position 1.
            positions = trainer.on_host(batch["position_ids"])
            self._tokens += int((positions > 0).sum() + (positions == 1).sum())
            self._examples += len(positions)

    @priority(-100)  # before a callback can skip it on some ranks
    def pre_log_callback(self, trainer: Trainer, metrics: dict[str, Any]) -> dict[str, Any] | None:
        if "samples_per_second" not in metrics or "loss" not in metrics:
            return None
        tokens, examples = Trainer.sum_over_processes(trainer, self._tokens, self._examples)
        self._tokens = self._examples = 0
        rate = metrics["samples_per_second"] * tokens / max(1, examples)
        return metrics | _perplexity(trainer, metrics, "") | {"tokens_per_second": rate}

    @priority(-100)
    def post_evaluate_callback(
        self, trainer: Trainer, metrics: dict[str, float]
    ) -> dict[str, float]:
        sets, self._sets = self._sets, set()
        # A process may have had no batch of a set.
        names = sorted({name for own in trainer.gather(sets or None) for name in own or ()})
        for prefix in ("eval_", *(f"eval_{name}_" for name in names)):
            metrics = metrics | _perplexity(trainer, metrics, prefix)
        return metrics

    @priority(-100)
    @only_watches
    def pre_eval_step_callback(self, trainer: Trainer) -> None:
        if trainer.state.eval_set is not None:
            self._sets.add(trainer.state.eval_set)


def _perplexity(trainer: Trainer, metrics: Mapping[str, Any], prefix: str) -> dict[str, float]:
    if f"{prefix}loss" not in metrics or not getattr(trainer, "loss_is_per_token", False):
        return {}
    loss = metrics.get(f"{prefix}cross_entropy", metrics[f"{prefix}loss"])
    return {f"{prefix}perplexity": math.inf if loss > 700 else math.exp(loss)}
