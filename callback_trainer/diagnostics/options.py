"""The precision checker's options, and their string form."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError, field_validator, model_validator

from ..config.errors import ConfigError, explain
from ..config.settings import Settings

_LEVELS = {"0": "off", "1": "module", "2": "function"}


class CheckerOptions(Settings):
    """The settings of a `PrecisionChecker`."""

    level: Literal["off", "module", "function"] = "module"
    """`module` (1) records each module's inputs and outputs, their gradients, and the parameters'
    gradients. `function` (2) adds every operator's outputs, and `off` (0) records nothing."""
    format: Literal["simple", "md5"] = "simple"
    """`simple` keeps the minimum, maximum, mean, root mean square, first values, and counts of NaN
    and infinity. `md5` adds a hash."""
    md5_tolerance: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    """Round to multiples of this before hashing. Values on either side of a boundary differ."""
    save_tensors: bool = False
    """Also write `.npy` files, with half precision as float32."""
    keep_last: Annotated[int, Field(gt=0)] | None = None
    """Keep those files for only so many of the latest updates."""
    steps: list[tuple[int, float]] = [(1, 10)]
    """The updates to record, written as in `7`, `3-5,9`, `100-` or `all`."""
    modules: list[str] = ["*"]
    """Patterns of dotted names. The model itself is `(model)`."""
    stop_on_nonfinite: bool = False
    """Raise `NonFiniteError` at the first such value within `steps` and `modules`."""
    path: Path | None = None
    """By default `precision/` in the run folder; without a trainer, a new `precision-<time>`."""

    @classmethod
    def parse(cls, text: str, keywords: dict[str, Any]) -> "CheckerOptions":
        """`key=value,key=value`. A part without `=` goes on with the list before it."""
        values: dict[str, Any] = {}
        key = None
        for part in filter(None, map(str.strip, text.split(","))):
            if "=" in part:
                key, value = map(str.strip, part.split("=", 1))
                if key in values or key in keywords:
                    raise ConfigError(f"The precision checker's {key} is given twice. Keep one.")
                values[key] = value
            elif key in ("steps", "modules", "path"):
                values[key] += f",{part}"
            else:
                raise ConfigError(
                    f"{part!r} is no option of the precision checker. Write key=value."
                )
        try:
            return cls.model_validate(values | keywords)
        except ValidationError as error:
            raise explain(error, lambda key: "Precision checker: ") from None

    def covers(self, update: int) -> bool:
        return self.level != "off" and any(first <= update <= last for first, last in self.steps)

    @field_validator("level", mode="before")
    @classmethod
    def _by_number(cls, level: Any) -> Any:
        return _LEVELS.get(str(level), level)

    @field_validator("modules", mode="before")
    @classmethod
    def _split(cls, patterns: Any) -> Any:
        return patterns.split(",") if isinstance(patterns, str) else patterns

    @field_validator("steps", mode="before")
    @classmethod
    def _as_ranges(cls, steps: Any) -> list[tuple[int, float]]:
        ranges = []
        parts = str(steps).split(",") if isinstance(steps, str | int | float) else steps
        for part in (str(part).strip().replace("all", "1-") for part in parts):
            match = re.fullmatch(r"([1-9]\d*)(?:(-)(\d*))?", part)
            last = match and float(match[3] or "inf" if match[2] else match[1])
            if not match or not last or last < int(match[1]):
                raise ValueError(f"Updates count from 1. Write 7, 3-5, 100- or all, not {part!r}.")
            ranges.append((int(match[1]), last))
        return ranges

    @model_validator(mode="after")
    def _each_has_effect(self) -> "CheckerOptions":
        if self.md5_tolerance and self.format != "md5":
            raise ValueError("md5_tolerance needs format=md5.")
        if self.keep_last and not self.save_tensors:
            raise ValueError("keep_last needs save_tensors=true.")
        return self
