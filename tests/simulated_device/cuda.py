"""The functions of `torch.cuda`."""

import contextlib
import os
import types

import torch

from .kernels import generators
from .memory import index_of
from .native import COUNT, hooks
from .syncs import enqueue, set_sync_debug_mode, sync

devices_set = set()
"""The devices that were ever made current. On a real machine, each would hold a context."""
_CYCLES_PER_SECOND = 2e9


class Event:
    def __init__(self, *args, **kwargs): ...

    def record(self, stream=None): ...

    def wait(self, stream=None): ...

    def query(self):
        return True

    def synchronize(self):
        sync("event")


class Stream(contextlib.nullcontext):
    def __init__(self, *args, **kwargs):
        super().__init__()

    def wait_stream(self, stream): ...

    def wait_event(self, event): ...

    def record_event(self, event=None):
        return event or Event()

    def synchronize(self):
        sync("stream")


def _set_device(device):
    index = index_of(device)
    if index >= COUNT:
        raise RuntimeError("CUDA error: invalid device ordinal")
    devices_set.add(index)
    hooks.set_device(index)


def _exchange_device(index):
    before = hooks.get_device()
    if index >= 0:
        _set_device(index)
    return before


def _properties(device=None):
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    number = visible.split(",")[index_of(device)] if visible else index_of(device)
    return types.SimpleNamespace(
        name="Simulated", uuid=f"GPU-{number}", major=9, minor=0, total_memory=80 << 30
    )


def _seed(generator, seed):
    generator.manual_seed(seed ^ 1)  # a GPU does not draw the CPU's numbers


def replace_functions():
    stream = Stream()
    replacements = {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "_lazy_init": lambda: None,
        "init": lambda: None,
        "device_count": lambda: COUNT,
        "current_device": lambda: hooks.get_device(),
        "set_device": _set_device,
        "_exchange_device": _exchange_device,
        # A function of its own: dynamo refuses one function under two of torch's names.
        "_maybe_exchange_device": lambda index: _exchange_device(index),
        "_sleep": lambda cycles: enqueue(cycles / _CYCLES_PER_SECOND),
        "get_device_properties": _properties,
        "max_memory_allocated": lambda device=None: 10**6,
        "empty_cache": lambda: None,
        "is_current_stream_capturing": lambda: False,
        "synchronize": lambda device=None: sync("synchronize"),
        "set_sync_debug_mode": set_sync_debug_mode,
        "get_rng_state": lambda device=None: generators[index_of(device)].get_state(),
        "set_rng_state": lambda state, device=None: generators[index_of(device)].set_state(state),
        "manual_seed": lambda seed: _seed(generators[index_of()], seed),
        "manual_seed_all": lambda seed: [_seed(generator, seed) for generator in generators],
        "current_stream": lambda device=None: stream,
        "stream": lambda stream: contextlib.nullcontext(),
        "Stream": Stream,
        "Event": Event,
    }
    for name, replacement in replacements.items():
        setattr(torch.cuda, name, replacement)
    torch._C._cuda_getDevice = lambda: hooks.get_device()
    _replace_storage_methods()


def _replace_storage_methods():
    resize, new = torch.UntypedStorage.resize_, torch._C.StorageBase.__new__

    def keep_size(storage, size):  # FSDP frees and regrows storages; ours cannot change size
        return storage if storage.is_cuda else resize(storage, size)

    def make(cls, *args, **kwargs):  # for deepcopy and pickle
        if torch.device(kwargs.get("device") or "cpu").type != "cuda":
            return new(cls, *args, **kwargs)
        return torch.empty(args or 0, dtype=torch.uint8, device=kwargs["device"]).untyped_storage()

    torch.UntypedStorage.resize_, torch.UntypedStorage.__new__ = keep_size, make
