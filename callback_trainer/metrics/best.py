"""Which value of a metric is better: for the best checkpoint, early stopping and plateaus."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from ..config.errors import ConfigError
from ..config.schema import TrainerConfig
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


# Until their callers use Criterion.
_OLD_LOWER = re.compile(r"ppl|nll|mse|rmse|mae|mape|wer|cer|fid|kl|ece|bpc|bpb|distance")
_OLD_HIGHER = re.compile(
    r"accuracy|acc|auroc|auc|auprc|ap|map|f1|f1score|fbeta|precision|recall|specificity|iou|miou"
    r"|dice|jaccard|bleu|chrf|rouge\w*|meteor|psnr|ssim|ndcg|mrr|r2|mcc|matthews|kappa|pearson"
    r"|spearman|em|match|reward|preferred|top\d+"
)
_ENDINGS_OF_HIGHER = ("accuracy", "auroc", "f1score", "precision", "recall")


def metric_named(name: str, metrics: Mapping[str, Any]) -> float:
    """`accuracy` and `eval_accuracy` are the same metric."""
    for key in (name, f"eval_{name}"):
        if key in metrics:
            return float(metrics[key])
    raise ConfigError(f"The evaluation has no metric {name!r}. {suggest(name, metrics)}")


def main_metric(config: TrainerConfig) -> str:
    return config.metric_for_best or "eval_loss"


def is_main_metric(name: str, config: TrainerConfig) -> bool:
    return name.removeprefix("eval_") == main_metric(config).removeprefix("eval_")


def known_direction(name: str, config: TrainerConfig) -> bool | None:
    """Whether greater is better: as the config says, else by the name. `None` if neither tells."""
    if is_main_metric(name, config) and config.greater_is_better is not None:
        return config.greater_is_better
    words = re.findall(r"[a-z0-9]+", name.lower())
    if any(word.endswith(("loss", "error")) or word == "err" for word in words):
        return False  # as in `dice_loss` and `error_top1`
    is_lower = any(_OLD_LOWER.fullmatch(word) or word.endswith("perplexity") for word in words)
    is_higher = any(
        _OLD_HIGHER.fullmatch(word) or word.endswith(_ENDINGS_OF_HIGHER) for word in words
    )
    return None if is_lower == is_higher else is_higher


def greater_is_better(config: TrainerConfig) -> bool:
    """For the run's main metric. One whose name tells nothing counts downwards."""
    return bool(known_direction(main_metric(config), config))


def describe_direction(name: str, greater: bool) -> str:
    return f"{'higher' if greater else 'lower'} {name} is better"


def is_better(score: float, best: float | None, greater: bool, margin: float = 0.0) -> bool:
    if not abs(score) < float("inf"):
        return False
    return best is None or (score - best if greater else best - score) > margin
