"""Drawing the curves of one run or several."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..config.imports import import_extra
from ..config.run_files import METRICS
from ..core.errors import UserError

Curves = dict[str, list[tuple[int, float]]]
_TITLES = {"learning_rate": "learning rate", "samples_per_second": "samples per second"}


def read_curves(run: Path) -> Curves:
    file = run / METRICS
    if not file.is_file():
        raise UserError(f"{run} is no run folder: it has no {METRICS}.")
    curves: Curves = {}
    lines = [
        (number, line)
        for number, line in enumerate(file.read_bytes().splitlines(), 1)
        if line.strip()
    ]
    for number, line in lines:
        try:
            record = json.loads(line)
            for name, value in record.items():
                if isinstance(value, int | float):
                    curves.setdefault(name, []).append((record["step"], value))
        except (ValueError, KeyError, AttributeError):
            if number != lines[-1][0]:  # a live run may be writing the last
                raise UserError(
                    f"{file}, line {number}: this is no record. Remove the line."
                ) from None
    if not curves:
        raise UserError(f"{file} has no records yet. Wait for the first, or lower log_every.")
    return curves


def plot_runs(runs: Sequence[Path], output: Path) -> Any:
    every = [read_curves(run) for run in runs]
    found = list(dict.fromkeys(name for curves in every for name in curves))
    wanted = ["loss", *(name for name in found if name.startswith("eval_")), *_TITLES]
    names = [name for name in wanted if name in found] or found
    columns = 2 if len(names) <= 4 else 3
    rows = math.ceil(len(names) / columns)
    figure = import_extra("matplotlib.figure", "plot").Figure(
        (4.6 * columns, 2.9 * rows), layout="constrained"
    )
    lines = {}
    for place, name in enumerate(names, 1):
        axes = figure.add_subplot(rows, columns, place, xlabel="update")
        axes.set_title(_TITLES.get(name, name), parse_math=False)
        axes.grid(alpha=0.3)
        for index, curves in ((i, c) for i, c in enumerate(every) if name in c):
            steps, values = zip(*curves[name], strict=True)
            style = {
                "color": f"C{index}",
                "marker": "o" if len(steps) < 25 else "",
                "markersize": 3,
            }
            (lines[index],) = axes.plot(steps, values, **style)
            for step in [step for step, value in curves[name] if not math.isfinite(value)][:100]:
                axes.axvline(step, color=f"C{index}", linestyle=":")  # a gap alone is easily missed
        axes.set_xlim(left=0)
        if name in _TITLES:
            axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
    if len(runs) > 1:
        legend = figure.legend(
            list(lines.values()), [str(runs[i]) for i in lines], loc="outside upper center", ncols=2
        )
        for text in legend.get_texts():
            text.set_parse_math(False)
    try:
        figure.savefig(output, dpi=100)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot write {output}: {error}") from None
    return figure
