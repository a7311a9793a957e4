"""Tensors of which each process holds a part, without importing `DTensor`, which takes long."""

import collections
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.utils import get_total_norm

from .._compat.distributed import multiply_each, shard_position

Region = tuple[slice, ...]
_SLICE_BYTES = 4 << 20


def is_sharded(tensor: object) -> bool:
    return hasattr(tensor, "device_mesh")


def local(tensor: Tensor) -> Tensor:
    """This process's part, sharing its memory."""
    if not is_sharded(tensor):
        return tensor
    with torch.no_grad():
        return tensor.to_local()  # type: ignore[attr-defined, no-any-return]


def region(tensor: Any) -> Region:
    """Where this process's part lies in the whole tensor."""
    if not is_sharded(tensor):
        return tuple(slice(0, size) for size in tensor.shape)
    return tuple(slice(at, at + size) for at, size in zip(*shard_position(tensor), strict=True))


def split_along(tensor: Any) -> list[str]:
    """The names of the mesh's dimensions along which processes hold different parts."""
    if not is_sharded(tensor):
        return []
    pairs = zip(tensor.device_mesh.mesh_dim_names, tensor.placements, strict=True)
    return [name for name, placement in pairs if not placement.is_replicate()]


def count_parts(tensor: Any) -> int:
    if not is_sharded(tensor):
        return 1
    pairs = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return math.prod(size for size, placement in pairs if not placement.is_replicate())


def total_norm(tensors: Sequence[Tensor]) -> Tensor:
    """The norm of all the whole tensors together, in one collective, whatever their meshes."""
    by_parts = collections.defaultdict(list)
    for tensor in tensors:
        by_parts[count_parts(tensor)].append(local(tensor).detach())
    # Each part is held by `world_size / parts` processes, and must count once.
    terms = [get_total_norm(held).float().square() * parts for parts, held in by_parts.items()]
    squares = torch.stack(terms).sum() / dist.get_world_size()
    dist.all_reduce(squares)
    return squares.sqrt()


def clip_shards(gradients: Sequence[Tensor], max_norm: float) -> Tensor:
    """Returns the norm before clipping. torch's own function cannot mix meshes."""
    norm = total_norm(gradients)
    if max_norm < math.inf:
        factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
        multiply_each([local(gradient).detach() for gradient in gradients], factor)
    return norm


def scale_gradients(parameters: Iterable[Tensor], factor: float) -> None:
    if factor != 1 and (grads := [local(p.grad) for p in parameters if p.grad is not None]):
        multiply_each(grads, factor)


def whole_in_slices(value: Tensor) -> Iterator[Tensor]:
    """The whole tensor, some rows at a time. For a sharded one, every rank must take them all."""
    if not is_sharded(value) or not value.numel():
        yield local(value).detach()
        return
    (rows, *columns), part = region(value), local(value).detach()
    count = max(1, _SLICE_BYTES * len(value) // (value.numel() * value.element_size()))
    for start in range(0, len(value), count):
        stop = min(start + count, len(value))
        block = part.new_zeros(stop - start, *value.shape[1:])
        first, last = max(start, rows.start), min(stop, rows.stop)
        if first < last and part.numel():
            own = part[first - rows.start : last - rows.start]
            block[(slice(first - start, last - start), *columns)] = own
        # Every other rank has zeros there, or the same bytes.
        dist.all_reduce(as_bytes(block), dist.ReduceOp.MAX)
        yield block


def as_bytes(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(-1).view(torch.uint8)
