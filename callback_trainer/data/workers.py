"""Loader workers that are seeded per batch, and leave signals to the trainer."""

import functools
import os
import signal
import threading
from typing import Any

import torch
from torch.utils.data import DataLoader

from ..randomness import seed_host
from ..tensors import map_tensors
from .batches import pinnable


class SeededKeys:
    """Arrives in a worker as plain `keys`, and seeds the worker just before it fetches them."""

    def __init__(self, seed: int, keys: Any) -> None:
        self.seed, self.keys = seed, keys

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed_and_return, (self.seed, self.keys)


def _seed_and_return(seed: int, keys: Any) -> Any:
    seed_host(seed)
    return keys


def worker_loader(
    loader: DataLoader[Any], seed: int, collate_fn: Any, **order: Any
) -> DataLoader[Any]:
    """A loader with the dataset and the workers of `loader`, in the given order."""
    pins = loader.pin_memory and torch.cuda.is_initialized()
    return DataLoader(
        loader.dataset,
        num_workers=loader.num_workers,
        collate_fn=functools.partial(_collate_for_pinning, collate_fn) if pins else collate_fn,
        pin_memory=pins,
        timeout=loader.timeout,
        worker_init_fn=functools.partial(_start_worker, loader.worker_init_fn),
        multiprocessing_context=loader.multiprocessing_context,
        generator=torch.Generator().manual_seed(seed),
        prefetch_factor=loader.prefetch_factor,
        **order,
    )


def _collate_for_pinning(collate_fn: Any, samples: Any) -> Any:
    return map_tensors(pinnable, collate_fn(samples))


def _start_worker(user_init: Any, worker: int) -> None:
    # Terminals and schedulers signal every process of a job, and the trainer needs its
    # workers in order to finish the update. Only the trainer's own SIGTERM may end one.
    for name in ("SIGINT", "SIGHUP", "SIGUSR1"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_obey_parent_only, args=(os.getppid(),), daemon=True).start()
    if user_init is not None:
        user_init(worker)


def _obey_parent_only(parent: int) -> None:
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent:
        pass
    os._exit(0)
