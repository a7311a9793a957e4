"""`status RUN`: what train_result.json says, and whether its process is still there."""

import argparse
import json
import time
from pathlib import Path
from typing import Any

from ..config.run_files import RESULT, is_live
from ..core.errors import UserError, one_line, shortened

_LONGEST_ERROR = 1_000


def show_status(arguments: argparse.Namespace) -> None:
    file = Path(arguments.run) / RESULT
    try:
        lines = _describe(json.loads(file.read_bytes()))
    except OSError:
        raise UserError(f"{arguments.run} is no run folder: it has no {RESULT}.") from None
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
        raise UserError(f"{file} is damaged. The next train() there writes it again.") from None
    for name, text in lines.items():
        print(f"{name:<11}{one_line(text)}")


def _describe(result: dict[str, Any]) -> dict[str, str]:
    total, error = result.get("total_steps"), result.get("error")
    lines = {
        "status": _status(result),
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


def _status(result: dict[str, Any]) -> str:
    if result["status"] != "running":
        return str(result["status"])
    if not is_live(result):
        silence = time.time() - result["heartbeat"]
        return f"killed (last heard from {silence:.0f} s ago; train again to resume)"
    return f"running (process {result['pid']} on {result['host']})"


def _listed(metrics: dict[str, Any]) -> str:
    return ", ".join(
        f"{k} {v:.5g}" if isinstance(v, float) else f"{k} {v}" for k, v in metrics.items()
    )
