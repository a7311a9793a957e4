"""Writing train_result.json: on events, and from a heartbeat thread."""

import contextlib
import json
import os
import socket
import threading
import time
from pathlib import Path
from typing import Any

from ...checkpoint.errors import CheckpointError
from ...checkpoint.folders import FOLDERS, own_manifest, saved_folders
from ...config.run_files import HEARTBEAT_SECONDS, LOG, METRICS, RESULT, replace_text
from ..capture import relative_to_run
from ..state import TrainerState


class ResultFile:
    def __init__(self, run: Path, state: TrainerState) -> None:
        self._run, self._state = run, state
        self._lock, self._stop = threading.Lock(), threading.Event()
        self._thread = threading.Thread(
            target=self._beat, name="callback-trainer-heartbeat", daemon=True
        )
        self._described: dict[Path, dict[str, Any] | None] = {}
        self._fields: dict[str, Any] = {}
        self.metrics: dict[str, Any] = {}
        self.earlier: dict[str, Any] = {}
        """As the last `train()` in this folder left it."""
        with contextlib.suppress(OSError, ValueError, TypeError):
            self.earlier = dict(json.loads((run / RESULT).read_bytes()))

    @property
    def redirected_checkpoint(self) -> Path | None:
        latest = self.earlier.get("latest_checkpoint")
        return self._run / latest["path"] if isinstance(latest, dict) and "path" in latest else None

    def start(
        self, total_steps: int | None, metric_for_best: str | None, resumed: Path | None
    ) -> None:
        for record in self._state.log_history:
            self.metrics |= record
        self._fields = {
            "total_steps": total_steps,
            "metric_for_best": metric_for_best,
            "latest_checkpoint": resumed and self._describe(resumed),
            "latest_export": None,
            "started": time.time(),
        }
        self._list_folders()
        self._fields["latest_export"] = next(reversed(self._fields["exports"]), None)
        self.update(status="running")
        self._thread.start()

    def note_saved(self, path: Path, kind: str) -> None:
        self._described.pop(path, None)
        latest = "latest_export" if kind == "export" else "latest_checkpoint"
        self._list_folders()
        self.update(**{latest: self._describe(path)})

    def finish(self, status: str, error: dict[str, Any] | None = None) -> None:
        self._stop.set()
        # A run that never began leaves the record of the one before it alone.
        if self._fields or not self.earlier:
            self.update(status=status, error=error)
        if self._thread.is_alive():
            self._thread.join()

    def update(self, **fields: Any) -> None:
        state = self._state
        with self._lock:
            self._fields = self._fields | fields
            best = state.best_checkpoint and self._describe(state.best_checkpoint)
            result: dict[str, Any] = {
                "status": None,
                "global_step": state.global_step,
                "epoch": state.epoch,
            }
            result |= {"error": None, "metrics": self.metrics, "best_metric": state.best_metric}
            result |= {"best_checkpoint": best, **self._fields, "logs": [LOG, METRICS]}
            result |= {"host": socket.gethostname(), "pid": os.getpid(), "heartbeat": time.time()}
            # It only reports on the run, so failing to write it must not end the run.
            with contextlib.suppress(OSError):
                replace_text(self._run / RESULT, json.dumps(result, indent=2))

    def _beat(self) -> None:
        while not self._stop.wait(HEARTBEAT_SECONDS):
            self.update()

    def _list_folders(self) -> None:
        lists = {
            name: list(
                filter(None, (self._describe(path) for _, path in saved_folders(self._run, kind)))
            )
            for kind, name in FOLDERS.items()
        }
        with self._lock:
            self._fields = self._fields | lists

    def _describe(self, path: Path) -> dict[str, Any] | None:
        if path not in self._described:
            manifest = None
            with contextlib.suppress(CheckpointError):
                manifest = own_manifest(path)
            self._described[path] = (
                None
                if manifest is None
                else {
                    "path": relative_to_run(path, self._run),
                    "step": manifest.step,
                    "metrics": manifest.metrics,
                }
            )
        return self._described[path]
