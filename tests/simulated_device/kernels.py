"""A CUDA kernel for each of torch's operators: it checks the devices, and runs the CPU's."""

import collections
import contextlib
import functools
import threading
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map

from . import batch_norm
from .memory import index_of, on_device, on_host
from .native import COUNT
from .syncs import sync

aten = torch.ops.aten
operators = collections.Counter()
"""How often each operator has run on the device."""
generators = [torch.Generator().manual_seed(67280421310721) for _ in range(COUNT)]

_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_READING_BACK = {
    *("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount"),
    *("_unique", "_unique2", "unique_consecutive", "unique_dim", "repeat_interleave"),
}
_REFUSING_CPU_SCALARS = {"cat", "stack", "_fused_adam_", "_fused_adamw_", "_fused_sgd_"}
_METADATA_ONLY = {
    *("as_strided", "as_strided_", "view", "_reshape_alias", "unfold"),
    *("view_as_real", "view_as_complex", "is_set_to"),
}
_ONE_KERNEL_ON_A_GPU = "convolution", "_foreach_"
_drawing = threading.Lock()


def _check_devices(op, name, args, kwargs):
    """Refuses what CUDA refuses, and returns the index of the device to run on."""
    tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
    devices = {t.device for t in tensors if t.is_cuda}
    strays = [t for t in tensors if not t.is_cuda and (t.dim() or name in _REFUSING_CPU_SCALARS)]
    if name in _INDEXING and args[0].is_cuda:
        indices = [t for t in args[1] if t is not None]
        for index in indices:
            if not index.is_cuda:
                sync("index from pageable memory")
            elif index.dtype is torch.bool:
                sync("index by a mask")
        strays = [t for t in strays if not any(t is index for index in indices)]
    writes = args and op._schema.is_mutable and op._schema.arguments[0].alias_info
    if writes and isinstance(args[0], torch.Tensor) and not args[0].is_cuda:
        strays.append(args[0])
    if devices and (strays or len(devices) > 1):
        found = " and ".join(sorted({str(t.device) for t in tensors}))
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} found {found}")
    for argument, value in zip(op._schema.arguments, args, strict=False):
        if argument.name == "generator" and value is not None:
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    return index_of(kwargs.get("device") or next(iter(devices), None))


@contextlib.contextmanager
def _drawing_from(generator):
    with _drawing:
        host = torch.get_rng_state()
        torch.set_rng_state(generator.get_state())
        try:
            yield
        finally:
            generator.set_state(torch.get_rng_state())
            torch.set_rng_state(host)


def _run(op, /, *args, **kwargs):
    name = op._schema.name.partition("::")[2]
    if name in _METADATA_ONLY:
        return op.redispatch(_CPU, *args, **kwargs)
    index = _check_devices(op, name, args, kwargs)
    operators[name] += 1
    if name in _READING_BACK:
        sync("item" if name == "_local_scalar_dense" else name)
    if "device" in kwargs:
        kwargs["device"] = torch.device("cpu")
    originals = {}

    def lower(value):
        if (host := on_host(value)) is not value:
            originals[id(host)] = host, value
        return host

    def lift(value):
        if id(value) not in originals:
            return on_device(value, index)
        host, original = originals[id(value)]
        if host.shape != original.shape:  # an `out` that was resized
            _point_at(original, on_device(host, index))
        return original

    args, kwargs = tree_map(lower, (args, kwargs))
    draws = torch.Tag.nondeterministic_seeded in op.tags
    drawing = _drawing_from(generators[index]) if draws else contextlib.nullcontext()
    with drawing, torch._C._DisableAutocast():
        result = op(*args, **kwargs)
    return tree_map(lift, result)


def _point_at(tensor, source):
    layout = source.storage_offset(), source.shape, source.stride()
    op = aten.set_.source_Storage_storage_offset
    return op.redispatch(_CPU, tensor, source.untyped_storage(), *layout)


def _copy(target, source, non_blocking=False):
    if target.is_cuda != source.is_cuda and target.numel():
        host = source if target.is_cuda else target
        if not (non_blocking and host.is_pinned()):
            sync("copy to the device" if target.is_cuda else "copy to the host")
    operators["copy_"] += 1
    on_host(target).copy_(on_host(source))
    return target


def _resize(tensor, size, memory_format=None):
    fresh = torch.empty(size, dtype=tensor.dtype, device=tensor.device)
    if kept := min(fresh.numel(), tensor.numel()):
        on_host(fresh).view(-1)[:kept] = on_host(tensor).reshape(-1)[:kept]
    return _point_at(tensor, fresh)


def _needs_kernel(full_name):
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, full_name)
    space, _, name = full_name.partition("::")
    if space != "aten" or has("CompositeImplicitAutograd"):
        return False
    return has("CPU") or name.startswith(_ONE_KERNEL_ON_A_GPU)


def register():
    kernels = {}
    for full_name in filter(_needs_kernel, torch._C._dispatch_get_all_op_names()):
        name = full_name.removeprefix("aten::")
        packet, _, overload = name.partition(".")
        op = getattr(getattr(aten, packet), overload or "default")
        kernels[name] = functools.partial(_run, op)
    kernels |= {"copy_": _copy, "resize_": _resize, "record_stream": lambda *args: None}
    for overload in ("source_Storage", "source_Storage_storage_offset", "source_Tensor"):
        op = getattr(aten.set_, overload)
        kernels[f"set_.{overload}"] = functools.partial(op.redispatch, _CPU)
    kernels |= batch_norm.KERNELS
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of overriding a kernel
        for name, kernel in kernels.items():
            library.impl(name, kernel, "CUDA")
    return library
