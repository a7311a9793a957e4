"""Which value of a metric is better: for the best checkpoint, early stopping and plateaus."""

import re
from collections.abc import Mapping
from typing import Any

from ..config.errors import ConfigError
from ..config.schema import TrainerConfig
from ..core.errors import suggest

_LOWER = re.compile(r"ppl|nll|mse|rmse|mae|mape|wer|cer|fid|kl|ece|bpc|bpb|distance")
_HIGHER = re.compile(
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
    is_lower = any(_LOWER.fullmatch(word) or word.endswith("perplexity") for word in words)
    is_higher = any(_HIGHER.fullmatch(word) or word.endswith(_ENDINGS_OF_HIGHER) for word in words)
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
