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
    record = {str(key): value for key, value in plain_values(metrics).items()}
    for key, value in record.items():
        if type(value) not in (float, int, str):
            try:
                json.dumps(value)
            except (TypeError, ValueError):
                raise TrainingError(
                    f"The metric {key!r} is a {type(value).__name__}. Log numbers or text."
                ) from None
    return record
