"""A table of a model's layers."""

from collections.abc import Iterable

from torch import nn

from ...checkpoint.names import plain_name
from ...core.table import format_table


def summary(model: nn.Module, depth: int) -> str:
    layers = {plain_name(name): module for name, module in model.named_modules()}
    rows = [
        [name, type(module).__name__, *_counts(module.parameters()), _mode(module)]
        for name, module in layers.items()
        if name and name.count(".") < depth
    ]
    whole = ["(all)", type(model).__name__, *_counts(model.parameters()), _mode(model)]
    return format_table(("layer", "type", "parameters", "trainable", "mode"), [*rows, whole])


def _counts(parameters: Iterable[nn.Parameter]) -> list[str]:
    sizes = [(parameter.numel(), parameter.requires_grad) for parameter in parameters]
    trainable = sum(size for size, is_trained in sizes if is_trained)
    return [f"{sum(size for size, _ in sizes):,}", f"{trainable:,}"]


def _mode(module: nn.Module) -> str:
    return "train" if module.training else "eval"
