"""Which value of a metric is better: for the best checkpoint, early stopping and plateaus."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from ..config.errors import ConfigError
from ..core.errors import suggest

# docs/evaluation.md lists these.
_LOWER = frozenset(
    {"loss", "error", "perplexity", "ppl", "nll", "mse", "rmse", "mae", "mape", "wer", "cer", "fid"}
)
_HIGHER = frozenset(
    {"accuracy", "acc", "auroc", "auc", "map", "f1", "precision", "recall", "iou", "miou", "dice"}
    | {"bleu", "chrf", "rouge1", "rouge2", "rougel", "exact_match", "psnr", "ssim", "ndcg", "mrr"}
    | {"r2", "mcc", "pearson", "spearman", "reward", "preferred"}
)


@dataclass(frozen=True)
class Criterion:
    """A metric, with the way in which it improves."""

    name: str
    """The metric's name, in which `eval_` is optional."""
    greater: bool
    """Whether a higher value is better."""

    def score(self, metrics: Mapping[str, Any]) -> float:
        """This metric's value in an evaluation's result."""
        for key in (self.name, f"eval_{self.name}"):
            if key in metrics:
                return float(metrics[key])
        advice = suggest(self.name, metrics)
        raise ConfigError(f"The evaluation has no metric {self.name!r}. {advice}")

    def is_better(self, score: float, best: float | None, margin: float = 0.0) -> bool:
        """Whether `score` is finite, and beats `best` by more than `margin`."""
        if not math.isfinite(score):
            return False
        return best is None or (score - best if self.greater else best - score) > margin

    def __str__(self) -> str:
        return f"{'higher' if self.greater else 'lower'} {self.name} is better"


def criterion_by_name(name: str, sets: Collection[str]) -> Criterion:
    """For a metric whose whole name is well known, after `eval_` and the name of one of `sets`."""
    short = name.removeprefix("eval_")
    for candidate in (short, *(short.removeprefix(f"{each}_") for each in sets)):
        if candidate.lower() in _LOWER | _HIGHER:
            return Criterion(name, greater=candidate.lower() in _HIGHER)
    raise ConfigError(
        f"It is not known whether a higher or a lower {name} is better. Check its name, or set "
        "greater_is_better to true or false."
    )
