"""Connecting through a launcher's store, which still holds the keys of earlier attempts.

After a restart, a rank that read such a key would dial a process that has ended. So each attempt
gets a prefix. torchrun's count of restarts cannot serve as that, since it differs between nodes.
"""

import os
import time
from datetime import timedelta

import torch.distributed as dist
from torch.distributed import PrefixStore, Store, TCPStore  # type: ignore[attr-defined]


def connect_through_launcher(backend: str, timeout: timedelta) -> None:
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    shared = TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=timeout)
    store = store_of_this_attempt(PrefixStore("callback_trainer", shared), rank, size, timeout)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)


def store_of_this_attempt(store: Store, rank: int, size: int, timeout: timedelta) -> Store:
    """Rank 0 picks the prefix. The others ask with a new ticket, which has no old answer."""
    if rank:
        prefix = store.get(f"answer {store.add('tickets', 1)}").decode()
        store.add(f"{prefix} arrivals", 1)
        return PrefixStore(prefix, store)
    prefix, answered = f"attempt {store.add('attempts', 1)}", 0
    deadline = time.monotonic() + timeout.total_seconds()
    while (missing := size - 1 - store.add(f"{prefix} arrivals", 0)) > 0:
        if time.monotonic() > deadline:
            raise TimeoutError(f"{missing} of {size} processes did not come in timeout_minutes.")
        tickets = store.add("tickets", 0)
        for ticket in range(answered + 1, tickets + 1):
            store.set(f"answer {ticket}", prefix)
        answered = tickets
        time.sleep(0.01)
    return PrefixStore(prefix, store)
