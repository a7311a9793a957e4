"""The files at the top of a run folder, for those who write them and those who read them."""

import os
import re
import secrets
import socket
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .errors import ConfigError

CONFIG = "config.yaml"
LOG = "train.log"
METRICS = "metrics.jsonl"
RESULT = "train_result.json"
TRACKERS = "trackers.json"
ROLLBACKS = "rollbacks.jsonl"
PINNED = "pinned.json"
STALL = "stall.json"
MIRROR_ID = "mirror-id"
_SAMPLES = ("experiments.log", "completions.jsonl")
RECORDS = (CONFIG, LOG, METRICS, RESULT, TRACKERS, ROLLBACKS, PINNED, *_SAMPLES)
"""What belongs to a copy of the run, besides its saved folders."""
HEARTBEAT_SECONDS = 2.0
SILENT_SECONDS = 60
_SCHEME = re.compile(r"[A-Za-z][\w+.:-]+:")  # a single letter would be a drive


def fresh_name() -> str:
    """For a new folder: it sorts by time, and differs from another of the same second."""
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


def replace_text(path: Path, text: str) -> None:
    """A reader sees the old file or the new one, never a part."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.write_text(text, encoding="utf-8")
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def refuse_url(path: Path) -> None:
    """`Path` takes s3://bucket for a folder named `s3:`, which would be lost with the machine."""
    for place in (path, *path.parents):
        if _SCHEME.fullmatch(place.name) and (place.parent == Path() or not place.exists()):
            # The rest of a URL is not shown, since it may hold a password.
            raise ConfigError(
                f"{place.name}//... is a URL, but runs are saved in and resumed from a local "
                "folder. Name one, and give the URL to the Mirror callback, which copies the run "
                "there and fetches it back."
            )


def is_live(result: Mapping[str, Any]) -> bool:
    """Whether the process that wrote this train_result.json is still in `train()`."""
    if result["status"] != "running" or time.time() - result["heartbeat"] > SILENT_SECONDS:
        return False
    return process_exists(result) is not False


def process_exists(result: Mapping[str, Any]) -> bool | None:
    """`None` where this machine cannot tell. On Windows, signal 0 would be Ctrl-C."""
    if result["host"] != socket.gethostname() or os.name != "posix":
        return None
    try:
        os.kill(result["pid"], 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True
