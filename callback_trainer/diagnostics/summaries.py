"""What a record says about an array."""

import hashlib
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .options import CheckerOptions

STATISTICS = ("min", "max", "mean", "rms")


def summarise(array: NDArray[Any], options: CheckerOptions) -> dict[str, Any]:
    """The statistics leave NaN and Inf out; those are counted."""
    values = array.reshape(-1)
    finite = values[np.isfinite(values)].astype(np.float64)
    nans = int(np.isnan(values).sum())
    summary: dict[str, Any] = {"nan": nans, "inf": values.size - finite.size - nans}
    summary |= dict.fromkeys(STATISTICS)
    if finite.size:
        with np.errstate(over="ignore"):
            rms = math.sqrt(np.square(finite).mean())
            summary.update(
                zip(
                    STATISTICS,
                    map(float, (finite.min(), finite.max(), finite.mean(), rms)),
                    strict=True,
                )
            )
    summary["first"] = values[:4].tolist()
    if options.format == "md5":
        summary |= {
            "md5": _md5(values, options.md5_tolerance),
            "md5_tolerance": options.md5_tolerance,
        }
    return summary


def _md5(values: NDArray[Any], tolerance: float | None) -> str:
    if values.dtype.kind == "f":
        with np.errstate(all="ignore"):
            values = values.astype(np.float64)
            values = np.round(values / tolerance) if tolerance else values
            values = np.where(np.isnan(values), np.nan, values + 0.0)  # one NaN, and one zero
    return hashlib.md5(values.tobytes(), usedforsecurity=False).hexdigest()
