"""Reading the state.json of earlier format versions as the present one has it."""

import json
from typing import Any

from ...optimization.optimizers import ONLY


def upgraded(shared: dict[str, Any]) -> dict[str, Any]:
    """`shared` is still encoded."""
    if "agenda" not in shared:
        shared = _from_version_1(shared)
    if "identity" not in shared:
        shared = _from_version_2(shared)
    return {"batch_weight": None} | shared


def _from_version_2(shared: dict[str, Any]) -> dict[str, Any]:
    metric = shared["config"]["metric_for_best"]
    return shared | {
        "run_id": None,
        "optimizers": {
            name: saved | {"epochs": shared["progress"]["epoch"]}
            for name, saved in shared["optimizers"].items()
        },
        "identity": None,
        "train_data": None,
        "progress": shared["progress"] | {"scores_since": 0},
        "length": {"per_epoch": None, "offset": 0},
        "yardstick": {
            "metric": metric and metric.removeprefix("eval_"),
            "greater": bool(shared["config"]["greater_is_better"]),
            "sets": None,
        },
    }


def _from_version_1(shared: dict[str, Any]) -> dict[str, Any]:
    progress = shared["progress"]
    records = json.loads(progress["log_history"])
    latest = {key: value for record in records for key, value in record.items()}
    epoch = "open" if progress["in_epoch"] else "not begun"
    optimizer = shared["optimizer"] | {
        "updates": progress["global_step"],
        "rate": progress["learning_rate"],
        "groups_before_epoch": progress.get("groups_before_epoch"),
        "replaced": False,
        "scheduler_replaced": False,
        "kernels": {},
        "scheduler_built_with": {},
    }
    return shared | {
        "run": None,
        "started_from": None,
        "data_replaced_at": None,
        "seed": shared["config"]["seed"],
        "best_checkpoint": progress["best_checkpoint"],
        "agenda": {"epoch": epoch, "wanted": [], "done": []},
        "history": {
            "last": json.dumps(records[-1] if records else None),
            "latest": json.dumps(latest),
            "lines": "".join(f"{json.dumps(record)}\n" for record in records),
        },
        "unlogged": progress["unlogged"],
        "scored": {},
        "optimizers": {ONLY: optimizer},
    }
