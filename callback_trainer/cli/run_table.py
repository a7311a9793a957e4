"""The columns of `status` for several runs: the settings that differ, and the best score."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..config.credentials import hide
from ..config.run_files import CONFIG, METRICS
from ..config.yaml_files import read_yaml
from ..core.errors import UserError
from ..metrics.history import parse_lines

_MISSING = "-"


def differing_settings(runs: Sequence[Path]) -> dict[str, list[str]]:
    """For each setting in which the runs differ, every run's value."""
    every = [_settings_of(run) for run in runs]
    known = [settings for settings in every if settings]
    keys = dict.fromkeys(key for settings in known for key in settings)
    return {
        key: [settings.get(key, _MISSING) for settings in every]
        for key in keys
        if len({settings.get(key) for settings in known}) > 1
    }


def _settings_of(run: Path) -> dict[str, str]:
    try:
        recipe = read_yaml(run / CONFIG)[0]
    except UserError:  # the run was refused before it wrote one, or the file is damaged
        return {}
    settings = dict(_flattened(hide(recipe), "")) if isinstance(recipe, Mapping) else {}
    return {key: value for key, value in settings.items() if key != "output_dir"}


def _flattened(values: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            text = value if isinstance(value, str) else json.dumps(value, default=str)
            yield f"{prefix}{key}", text


def best_score(run: Path, result: Mapping[str, Any]) -> str:
    """That of `metric_for_best`; without one, the lowest evaluation loss, or else training loss."""
    if (name := result.get("metric_for_best")) and result.get("best_metric") is not None:
        name = f"eval_{name}" if f"eval_{name}" in result["metrics"] else name
        return f"{name} {result['best_metric']:.5g}"
    file = run / METRICS
    records = list(parse_lines(file.read_bytes())) if file.is_file() else []
    of_sets = [k for k in result["metrics"] if k.startswith("eval_") and k.endswith("_loss")]
    for name in ("eval_loss", *of_sets, "loss"):
        values = [record.get(name) for record in records]
        if finite := [v for v in values if isinstance(v, int | float) and math.isfinite(v)]:
            return f"{name} {min(finite):.5g}"
    return _MISSING
