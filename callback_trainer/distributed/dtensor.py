"""Tensors of which each process holds a part, without importing `DTensor`, which takes long."""

import collections
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.utils import get_total_norm

Region = tuple[slice, ...]
_SLICE_BYTES = 4 << 20


def is_sharded(tensor: object) -> bool:
    return hasattr(tensor, "device_mesh")


def local(tensor: Tensor) -> Tensor:
    """This process's part, sharing its memory."""
    return tensor._local_tensor if is_sharded(tensor) else tensor  # type: ignore[attr-defined]


def region(tensor: Any) -> Region:
    """Where this process's part lies in the whole tensor."""
    if not is_sharded(tensor):
        return tuple(slice(0, size) for size in tensor.shape)
    (chunk,) = tensor.__create_chunk_list__()
    return tuple(slice(at, at + size) for at, size in zip(chunk.offsets, chunk.sizes, strict=True))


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
        torch._foreach_mul_([local(gradient).detach() for gradient in gradients], factor)
    return norm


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
