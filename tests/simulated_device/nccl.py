"""The backend "nccl": gloo underneath, for device tensors only."""

import functools
import warnings

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map

from .kernels import operators
from .memory import on_host

_COLLECTIVES = (
    *("allreduce_", "allreduce_coalesced_", "broadcast_", "scatter_", "alltoall_base_"),
    *("allgather_", "_allgather_base_", "allgather_into_tensor_coalesced_"),
    *("_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"),
)
_world_is_nccl = False


def _init_process_group(original, backend=None, *args, **kwargs):
    global _world_is_nccl
    _world_is_nccl = backend == "nccl"
    original("gloo" if _world_is_nccl else backend, *args, **kwargs)


def _refuse_host_tensors(original, tensor, *args, **kwargs):
    if _world_is_nccl and kwargs.get("group") in (None, dist.group.WORLD) and tensor.is_cpu:
        raise RuntimeError("No backend type associated with device type cpu")
    return original(tensor, *args, **kwargs)


def _run(op, *args):
    """Operators return their work, after their output arguments if they have any."""
    result = op(*tree_map(on_host, args))
    *outputs, work = result if isinstance(result, tuple) else (result,)
    if work is not None:
        dist.Work.unbox(work).wait()  # the host tensors do not keep their memory alive
        if op is torch.ops.c10d.allreduce_.default:  # DDP takes its result from the future
            done = torch.futures.Future()
            done.set_result(args[0])
            work = torch._C._distributed_c10d._create_work_from_future(done).boxed()
    operators[str(op)] += 1
    return (*args[: len(outputs)], work) if outputs else work


def _wrap(name, wrapper):
    original = getattr(dist, name)
    setattr(dist, name, functools.wraps(original)(lambda *a, **k: wrapper(original, *a, **k)))


def register():
    _wrap("init_process_group", _init_process_group)
    for name in ("all_reduce", "broadcast"):
        _wrap(name, _refuse_host_tensors)
    library = torch.library.Library("c10d", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of overriding a kernel
        for name in _COLLECTIVES:
            kernel = functools.partial(_run, getattr(torch.ops.c10d, name).default)
            library.impl(name, kernel, "CUDA", allow_override=True)
    return library
