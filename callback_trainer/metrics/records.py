"""Log records, as JSON can hold them."""

import json
from collections.abc import Mapping
from typing import Any

from ..errors import TrainingError


def plain_values(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """With tensors and NumPy values as Python's own."""
    return {k: v.tolist() if hasattr(v, "tolist") else v for k, v in metrics.items()}


def plain_record(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """As JSON can hold it."""
    for key, value in metrics.items():
        if getattr(value, "ndim", 0) > 2:
            raise TrainingError(
                f"The metric {key!r} has the shape {tuple(value.shape)}. Log it as Image(...) or "
                "Histogram(...), or take its mean."
            )
    record = {str(key): value for key, value in plain_values(metrics).items()}
    for key, value in record.items():
        if type(value) not in (float, int, str):
            try:
                json.dumps(value)
            except (TypeError, ValueError):
                raise TrainingError(
                    f"The metric {key!r} is a {type(value).__name__}. Log numbers or text, or an "
                    "Image, a Histogram, a Text or a Table."
                ) from None
    return record
