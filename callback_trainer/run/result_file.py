"""Writing train_result.json: on events, and from a heartbeat thread."""

import contextlib
import json
import os
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from ..checkpoint.errors import CheckpointError
from ..checkpoint.folders import FOLDERS, own_manifest, saved_folders
from ..config.run_files import HEARTBEAT_SECONDS, LOG, METRICS, RESULT, replace_text
from .checkpoints import relative_to_run
from .failures import redacted


class Standing(NamedTuple):
    """How far a run has come."""

    global_step: int
    epoch: int
    metrics: dict[str, Any]
    best_metric: float | None
    best_checkpoint: Path | None


class ResultFile:
    """The writer of a run's train_result.json, for one call of `train()`."""

    def __init__(self, run: Path, standing: Callable[[], Standing]) -> None:
        self._run, self._standing = run, standing
        self._lock, self._stop = threading.Lock(), threading.Event()
        self._thread = threading.Thread(
            target=self._beat, name="callback-trainer-heartbeat", daemon=True
        )
        self._described: dict[Path, dict[str, Any] | None] = {}
        self._fields: dict[str, Any] = {}
        self._had_result = os.path.exists(run / RESULT)

    def _read(self) -> dict[str, Any]:
        file = self._run / RESULT
        try:
            return dict(json.loads(file.read_bytes()))
        except (FileNotFoundError, NotADirectoryError, ValueError, TypeError, RecursionError):
            return {}
        except OSError as error:  # it may name the only checkpoint, so do not go on without it
            raise CheckpointError(
                f"Cannot read {file}: {error.strerror}. Try again when it can be read."
            ) from error

    def redirected_checkpoint(self) -> Path | None:
        """Where the last `train()` in this folder saved last, which a callback may have chosen."""
        latest = self._read().get("latest_checkpoint")
        path = latest.get("path") if isinstance(latest, dict) else None
        return self._run / path if isinstance(path, str) else None

    def start(
        self, total_steps: int | None, metric_for_best: str | None, resumed: Path | None
    ) -> None:
        """Say that the run is running, at its start or after it has gone back to a checkpoint."""
        self._described = {}
        self._fields = {
            "total_steps": total_steps,
            "metric_for_best": metric_for_best,
            "latest_checkpoint": resumed and self._describe(resumed),
            "latest_export": None,
            "started": self._fields.get("started", time.time()),
        }
        self._list_folders()
        self._fields["latest_export"] = next(reversed(self._fields["exports"]), None)
        self.update(status="running")
        if self._thread.ident is None:
            self._thread.start()

    def note_saved(self, path: Path, kind: str) -> None:
        self._described.pop(path, None)
        latest = "latest_export" if kind == "export" else "latest_checkpoint"
        self._list_folders()
        self.update(**{latest: self._describe(path)})

    def finish(self, status: str, error: dict[str, Any] | None = None) -> None:
        self._stop.set()
        # A run that never began leaves the record of the one before it alone.
        if self._fields or not self._had_result:
            self.update(status=status, error=error and redacted(error))
        if self._thread.is_alive():
            self._thread.join()

    def update(self, **fields: Any) -> None:
        with self._lock:
            self._fields = self._fields | fields
            standing = self._standing()
            best = standing.best_checkpoint and self._describe(standing.best_checkpoint)
            result: dict[str, Any] = {"status": None, "error": None, **standing._asdict()}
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
