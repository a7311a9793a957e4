"""`status RUN...`: what train_result.json says, and whether its process is still there."""

import argparse
import contextlib
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..config.run_files import LOG, RESULT, SILENT_SECONDS, STALL, is_live, process_exists
from ..core.errors import UserError, one_line, shortened
from ..core.table import format_table
from .run_table import best_score, differing_settings

_LONGEST_ERROR = 1_000


def show_status(arguments: argparse.Namespace) -> None:
    runs = [Path(run) for run in arguments.runs]
    if len(runs) > 1:
        print(_table(runs))
        return
    with _result_of(runs[0]) as result:
        lines = _describe(result, runs[0] / STALL)
    for name, text in lines.items():
        print(f"{name:<11}{one_line(text)}")


@contextlib.contextmanager
def _result_of(run: Path) -> Iterator[dict[str, Any]]:
    """If the block finds a field missing or of another type, the file is damaged."""
    file = run / RESULT
    try:
        yield json.loads(file.read_bytes())
    except OSError:
        raise UserError(f"{run} is no run folder: it has no {RESULT}.") from None
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
        raise UserError(f"{file} is damaged. The next train() there writes it again.") from None


def _table(runs: list[Path]) -> str:
    if not any((run / RESULT).exists() for run in runs):
        raise UserError(f"None of these is a run folder: they have no {RESULT}.")
    settings = differing_settings(runs)
    rows = [
        [str(run), *_standing(run), *(values[number] for values in settings.values())]
        for number, run in enumerate(runs)
    ]
    header, *rows = (
        [one_line(cell) for cell in row]
        for row in (["run", "status", "step", "best", *settings], *rows)
    )
    return format_table(header, rows)


def _standing(run: Path) -> list[str]:
    """One run that cannot be read does not keep the others from being shown."""
    try:
        with _result_of(run) as result:
            lines = _describe(result, run / STALL)
            return [lines["status"].partition(" ")[0], lines["step"], best_score(run, result)]
    except UserError:
        return ["damaged" if (run / RESULT).exists() else "no run", "-", "-"]


def _describe(result: dict[str, Any], stall: Path) -> dict[str, str]:
    total, error = result.get("total_steps"), result.get("error")
    lines = {
        "status": _status(result, stall),
        "step": f"{result['global_step']}" + (f" of {total}" if total else ""),
    }
    if error:
        message = shortened(error["message"], _LONGEST_ERROR)
        lines["error"] = f"rank {error['rank']}: {error['type']}: {message}"
    if metrics := {k: v for k, v in result["metrics"].items() if k != "step"}:
        lines["metrics"] = _listed(metrics)
    folders = {
        "best": "best_checkpoint",
        "checkpoint": "latest_checkpoint",
        "export": "latest_export",
    }
    for name, key in folders.items():
        if saved := result.get(key):
            lines[name] = saved["path"] + (
                f" ({_listed(saved['metrics'])})" if saved["metrics"] else ""
            )
    return lines


def _status(result: dict[str, Any], stall: Path) -> str:
    if result["status"] == "diverged":
        return "diverged (the weights are not finite; lower learning_rate or add Rollback)"
    if result["status"] != "running":
        return str(result["status"])
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        # Any process may have written it, also when the main one is the one that is stuck.
        is_fresh = time.time() - stall.stat().st_mtime < SILENT_SECONDS
        if is_fresh and process_exists(result) is not False:
            return f"stalled ({json.loads(stall.read_bytes())['summary']}; see {LOG})"
    if not is_live(result):
        silence = f"last heard from {time.time() - result['heartbeat']:.0f} s ago"
        if process_exists(result):
            return f"stalled (process {result['pid']} is there, but {silence})"
        return f"killed ({silence}; train again to resume)"
    return f"running (process {result['pid']} on {result['host']})"


def _listed(metrics: dict[str, Any]) -> str:
    return ", ".join(
        f"{k} {v:.5g}" if isinstance(v, float) else f"{k} {v}" for k, v in metrics.items()
    )
