"""Loader workers that are seeded per batch, and leave signals to the trainer."""

import functools
import multiprocessing
import os
import signal
import threading
from multiprocessing import resource_tracker
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from ..randomness import derive_seed, seed_generator, seed_host
from ..tensors import map_tensors
from .batches import pinnable
from .own_generators import Generators, generators_for_batches

_JOB_SIGNALS = [
    getattr(signal, name)
    for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1")
    if hasattr(signal, name)
]
"""Terminals and schedulers send these to every process of a job. The workers must outlive them,
since the trainer needs batches in order to finish its update."""

_own_generators: Generators = {}
"""In a worker, its copies of the data's generators. All workers begin with the same ones."""


class SeededKeys:
    """A batch's keys, which arrive in a worker as plain `keys` and seed it on arrival."""

    def __init__(self, seed: int, own_seed: int, keys: Any) -> None:
        self.seed, self.own_seed, self.keys = seed, own_seed, keys

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed_and_return, (self.seed, self.own_seed, self.keys)


def _seed_and_return(seed: int, own_seed: int, keys: Any) -> Any:
    seed_host(seed)
    for path, generator in _own_generators.items():
        seed_generator(generator, derive_seed(seed, own_seed, path))
    return keys


class _WorkerLoader(DataLoader[Any]):
    """A loader whose workers start with the job's signals blocked.

    Their threads inherit that, also those that an import starts before any code of ours runs.
    """

    def __iter__(self) -> Any:
        if not hasattr(signal, "pthread_sigmask"):
            return super().__iter__()
        earlier = signal.pthread_sigmask(signal.SIG_BLOCK, _JOB_SIGNALS)
        try:
            if self.multiprocessing_context.get_start_method() == "spawn":
                # The first spawn would start this helper process, and unblock SIGTERM in doing so.
                resource_tracker.ensure_running()
                signal.pthread_sigmask(signal.SIG_BLOCK, _JOB_SIGNALS)
            return super().__iter__()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


def worker_loader(
    loader: DataLoader[Any], seed: int, collate_fn: Any, **order: Any
) -> DataLoader[Any]:
    """A loader with the dataset and the workers of `loader`, in the given order."""
    pins = loader.pin_memory and torch.cuda.is_initialized()
    context = loader.multiprocessing_context or multiprocessing.get_context()
    if context.get_start_method() == "forkserver":
        # A signal to the job would end the server, and torch's workers end with their parent.
        context = multiprocessing.get_context("spawn")
    return _WorkerLoader(
        loader.dataset,
        num_workers=loader.num_workers,
        collate_fn=functools.partial(_collate_for_pinning, collate_fn) if pins else collate_fn,
        pin_memory=pins,
        timeout=loader.timeout,
        worker_init_fn=functools.partial(_start_worker, loader.worker_init_fn, collate_fn),
        multiprocessing_context=context,
        generator=torch.Generator().manual_seed(seed),
        prefetch_factor=loader.prefetch_factor,
        **order,
    )


def _collate_for_pinning(collate_fn: Any, samples: Any) -> Any:
    return map_tensors(pinnable, collate_fn(samples))


def _start_worker(user_init: Any, collate_fn: Any, worker: int) -> None:
    ignored = [number for number in _JOB_SIGNALS if number != signal.SIGTERM]
    for number in ignored:
        signal.signal(number, signal.SIG_IGN)
    # torch ends a worker by SIGTERM, so that one must still work when the trainer sends it.
    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, ignored)
        threading.Thread(target=_obey_parent_only, args=(os.getppid(),), daemon=True).start()
    elif hasattr(signal, "pthread_sigmask"):  # macOS does not tell who has sent a signal
        os.setpgid(0, 0)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _JOB_SIGNALS)
    if user_init is not None:
        user_init(worker)
    info = get_worker_info()
    assert info is not None
    _own_generators.update(generators_for_batches(info.dataset, collate_fn))


def _obey_parent_only(parent: int) -> None:
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent:
        pass
    os._exit(0)
