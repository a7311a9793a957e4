"""Counts, or refuses, whatever would make the host wait for a real device."""

import collections
import contextlib
import sys
import time
from pathlib import Path

import torch

_NOT_THE_CALLER = str(Path(torch.__file__).parent), str(Path(__file__).parent)
_counters = []
_refusing = False
_busy_until = 0.0


@contextlib.contextmanager
def counting():
    """Gives a Counter of (kind of sync, the line outside torch that caused it)."""
    _counters.append(collections.Counter())
    try:
        yield _counters[-1]
    finally:
        _counters.pop()


def set_sync_debug_mode(mode):
    global _refusing
    _refusing = mode in ("error", 2)


def enqueue(seconds):
    """Keep the device busy. This returns at once, and the next sync waits."""
    global _busy_until
    _busy_until = max(_busy_until, time.perf_counter()) + seconds


def sync(kind):
    time.sleep(max(0.0, _busy_until - time.perf_counter()))
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_NOT_THE_CALLER):
        frame = frame.f_back
    where = f"{'/'.join(Path(frame.f_code.co_filename).parts[-2:])}:{frame.f_lineno}"
    for counter in _counters:
        counter[kind, where] += 1
    if _refusing:
        raise RuntimeError(f"called a synchronizing CUDA operation: {kind} at {where}")
