"""The CRC-32 of a tensor, which comes out the same however the tensor is sharded.

A CRC is linear: that of a whole is the XOR of its parts', each padded with zeros. So every process
reads only its own shards, and one collective joins the results for all tensors.
"""

import functools
import math
import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..distributed.comm import Ranks
from ..distributed.dtensor import as_bytes, is_sharded, local, region
from .sparse import is_sparse, sparse_parts

_BLOCK_BYTES = 4 << 20
_ONES = 0xFFFFFFFF
# Polynomials as CRC-32 writes them, with the lowest power in the highest bit.
_DIVISOR, _ONE, _ONE_BYTE = 0xEDB88320, 1 << 31, 1 << 23


def own_checksum(value: Any) -> int:
    """Of as much of an entry of a state dict as this process holds."""
    if isinstance(value, tuple | list):
        return zlib.crc32(repr([own_checksum(part) for part in value]).encode())
    if not isinstance(value, Tensor):
        return zlib.crc32(repr(value).encode())
    if _is_split(value):
        return _remainder_of_shard(value)
    value = local(value).detach()
    if hasattr(value, "__tensor_flatten__"):  # a wrapper around packed values and their scales
        return own_checksum([getattr(value, name) for name in value.__tensor_flatten__()[0]])
    if value.is_quantized:
        return own_checksum(value.dequantize())
    if is_sparse(value):
        return own_checksum(list(sparse_parts(value).values()))
    return zlib.crc32(as_bytes(value.cpu()).numpy().data, _header(value))


def whole_checksums(
    values: Mapping[str, Any], own: Mapping[str, int], ranks: Ranks
) -> dict[str, str]:
    """Of the whole values, given each one's `own_checksum`. Every rank must call this."""
    shards = {
        name: (repr(region(value)), own[name]) for name, value in values.items() if _is_split(value)
    }

    def join(of_ranks: list[dict[str, tuple[str, int]]]) -> dict[str, int]:
        joined = {}
        for name in shards:
            value = values[name]
            start = _times(_header(value) ^ _ONES, _zeros(value.numel() * value.element_size()))
            by_region = dict(of_rank[name] for of_rank in of_ranks)  # replicas count once
            joined[name] = functools.reduce(int.__xor__, by_region.values(), start ^ _ONES)
        return joined

    wholes = {**own, **(ranks.merge("checksums", shards, join) if shards else {})}
    return {name: f"{wholes[name]:08x}" for name in values}


def _is_split(value: Any) -> bool:
    return is_sharded(value) and value.dim() > 0 and value.numel() > 0


def _header(value: Tensor) -> int:
    return own_checksum(f"{value.dtype} {list(value.shape)}")


def _remainder_of_shard(value: Tensor) -> int:
    """The linear part of the CRC of a whole tensor that is zero outside this process's shard."""
    (rows, *columns), shard = region(value), local(value).detach()
    if not shard.numel():
        return 0
    row_bytes = math.prod(value.shape[1:]) * value.element_size()
    crc = _ONES  # zlib inverts the start and the result, which this and the last line undo
    for block in shard.split(max(1, _BLOCK_BYTES // row_bytes)):
        if block.shape[1:] != value.shape[1:]:
            padded = torch.zeros(len(block), *value.shape[1:], dtype=value.dtype, device="cpu")
            padded[(slice(None), *columns)] = block.cpu()
            block = padded
        crc = zlib.crc32(as_bytes(block.cpu()).numpy().data, crc)
    return _times(crc ^ _ONES, _zeros((len(value) - rows.stop) * row_bytes))


@functools.cache
def _zeros(count: int) -> int:
    """The factor by which `count` more zero bytes change a remainder."""
    if count <= 1:
        return _ONE_BYTE if count else _ONE
    return _times(_zeros(count // 2), _zeros(count - count // 2))


def _times(left: int, right: int) -> int:
    product = 0
    for bit in reversed(range(32)):
        if left >> bit & 1:
            product ^= right
        right = right >> 1 ^ (_DIVISOR if right & 1 else 0)
    return product
