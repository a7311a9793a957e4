"""The process groups on the host, and the time limit of all groups.

torch never frees a group, so the trainers of a process share them, and with them the limit.
"""

import atexit
import contextlib
import functools
import os
import sys
import time
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from .._compat.distributed import process_groups

_timeout = timedelta(minutes=30)


def set_timeout(minutes: float) -> timedelta:
    """Limit the wait in a collective, for present and later groups. Returns torch's limit.

    That is a minute longer, so that the watch for stalls, which can name the rank, comes first.
    """
    global _timeout
    _timeout = timedelta(minutes=minutes + 1)
    if dist.is_available() and dist.is_initialized():
        apply_timeout(process_groups() or [dist.group.WORLD])
    return _timeout


def apply_timeout(groups: Iterable[Any]) -> None:
    for group in groups:
        with contextlib.suppress(RuntimeError):  # some backends, such as MPI, have no timeout
            group.set_timeout(_timeout)


@contextlib.contextmanager
def batch_scheduling() -> Iterator[None]:
    """Threads that start in the block, as a new group's do, preempt no other when they wake.

    gloo's socket thread spins while a sender holds its lock. If it has preempted that sender, it
    does so for a whole time slice, which on busy cores adds milliseconds to a collective.
    """
    if sys.platform != "linux" or os.sched_getscheduler(0) != os.SCHED_OTHER:
        yield
        return
    _set_policy(os.SCHED_BATCH)
    try:
        yield
    finally:
        _set_policy(os.SCHED_OTHER)


def _set_policy(policy: int) -> None:
    """Of the calling thread alone."""
    with contextlib.suppress(OSError):  # a sandbox may forbid it, which costs only speed
        os.sched_setscheduler(0, policy, os.sched_param(0))


def trains_over_gloo(device_type: str) -> bool:
    """Then gradients get groups of their own, as the default one lacks `batch_scheduling`."""
    return device_type == "cpu" and dist.get_backend() == "gloo"


def host_group(purpose: str) -> Any:
    """All processes, over gloo. Every process must ask for it at the same point."""
    return _host_group(purpose, dist.group.WORLD)


def host_subgroup(size: int) -> Any:
    """This process and its neighbours, `size` in all, over gloo."""
    return _host_subgroup(size, dist.group.WORLD)


@functools.cache
def _pause_at_exit() -> None:
    """The groups below outlive `destroy_process_group`, whoever has connected the processes.

    Their threads need the GIL to let go of their last tensors, and abort the process if the
    interpreter is already shutting down when they get it.
    """
    atexit.register(time.sleep, 0.1)


# `world` is part of the key, since a program may disconnect and connect again.
@functools.cache
def _host_group(purpose: str, world: object) -> Any:
    _pause_at_exit()
    with batch_scheduling():
        return dist.new_group(backend="gloo", timeout=_timeout)


@functools.cache
def _host_subgroup(size: int, world: object) -> Any:
    with batch_scheduling():
        return dist.new_subgroups(size, backend="gloo", timeout=_timeout)[0]
