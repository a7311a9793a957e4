"""The files at the top of a run folder, for those who write them and those who read them."""

import os
import secrets
import time
from pathlib import Path

CONFIG = "config.yaml"
LOG = "train.log"
METRICS = "metrics.jsonl"
RESULT = "train_result.json"
HEARTBEAT_SECONDS = 2.0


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
