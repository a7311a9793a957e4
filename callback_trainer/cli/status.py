"""`status RUN`: what train_result.json says, and whether its process is still there."""

import argparse
import contextlib
import json
import time
from pathlib import Path
from typing import Any

from ..config.run_files import LOG, RESULT, SILENT_SECONDS, STALL, is_live, process_exists
from ..core.errors import UserError, one_line, shortened

_LONGEST_ERROR = 1_000


def show_status(arguments: argparse.Namespace) -> None:
    file = Path(arguments.run) / RESULT
    try:
        lines = _describe(json.loads(file.read_bytes()), file.with_name(STALL))
    except OSError:
        raise UserError(f"{arguments.run} is no run folder: it has no {RESULT}.") from None
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
        raise UserError(f"{file} is damaged. The next train() there writes it again.") from None
    for name, text in lines.items():
        print(f"{name:<11}{one_line(text)}")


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
