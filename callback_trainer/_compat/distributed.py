"""Private names of torch that process groups, DDP and FSDP need."""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from . import find, unsupported

_GRADIENT_NODE = "torch:_C._functions.AccumulateGrad"
_NEEDED_FOR_OVERLAP = (
    _GRADIENT_NODE,
    "torch:Tensor._is_view",
    "torch.nn.parallel:DistributedDataParallel._remove_autograd_hooks",
    "torch.distributed:Reducer.prepare_for_backward",
    "torch.distributed:Reducer._push_all_rebuilt_params",
    "torch.distributed:Reducer._rebuild_buckets",
)
_SPARSE_FLAGS = {
    "EmbeddingBackward0": "_saved_sparse",
    "EmbeddingBagBackward0": "_saved_sparse",
    "GatherBackward0": "_saved_sparse_grad",
}


def _member(owner: object, name: str, purpose: str) -> Any:
    try:
        return getattr(owner, name)
    except AttributeError:
        raise unsupported("torch", f"{type(owner).__name__}.{name}", purpose) from None


def process_groups() -> list[Any]:
    """All groups of this process, or an empty list if torch does not tell."""
    return list(find("torch.distributed.distributed_c10d:_world.pg_map") or ())


def multiply_each(tensors: list[Tensor], factor: float | Tensor) -> None:
    """In place, and in one kernel where torch has that."""
    if multiply_all := find("torch:_foreach_mul_"):
        multiply_all(tensors, factor)
    else:
        for tensor in tensors:
            tensor.mul_(factor)


# Modules


def buffer_slots(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's own table of buffers. Unlike `named_buffers`, it has those that are `None`."""
    slots: dict[str, Tensor | None] = _member(module, "_buffers", "Sharing buffers")
    return slots


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in _member(module, "_non_persistent_buffers_set", "Sharing buffers")


def count_of_changes(tensor: Tensor) -> int:
    """A number that rises with each change in place."""
    return int(_member(tensor, "_version", "Sharing a sparse buffer"))


def convert_tensors(model: nn.Module, convert: Any) -> None:
    """Replace each parameter and buffer as `Module.to` does, which FSDP follows."""
    _member(model, "_apply", "A model on the meta device")(convert)


def block_class_names(module: nn.Module) -> Sequence[str]:
    """The classes that a transformers model names as its repeated layers."""
    return getattr(module, "_no_split_modules", None) or ()


# FSDP


def shard_position(tensor: Tensor) -> tuple[Sequence[int], Sequence[int]]:
    """The offsets and sizes of this process's part of a `DTensor`."""
    (chunk,) = _member(tensor, "__create_chunk_list__", "A sharded model")()
    return chunk.offsets, chunk.sizes


def initialize_fsdp(model: nn.Module) -> None:
    """Do now what FSDP otherwise does in the first forward pass."""
    state = _member(model, "_get_fsdp_state", "A sharded model")()
    _member(state, "_lazy_init", "A sharded model")()


# DDP's reducer. What follows `has_reducer` may be used only if that is true.


def has_reducer() -> bool:
    return dist.is_available() and all(find(path) is not None for path in _NEEDED_FOR_OVERLAP)


def leaf_nodes(nodes: set[Any]) -> list[Any]:
    """The nodes of an autograd graph that write a gradient to their `variable`."""
    kind = find(_GRADIENT_NODE)
    return [node for node in nodes if type(node) is kind]


def may_give_sparse_gradients(nodes: set[Any]) -> bool:
    flags = {kind: _SPARSE_FLAGS.get(kind.__name__) for kind in set(map(type, nodes))}
    return any(getattr(node, flag, True) for node in nodes if (flag := flags[type(node)]))


class Reducer:
    """The part of `DistributedDataParallel` that averages gradients during a backward pass."""

    def __init__(self, parameters: Sequence[Tensor], group: Any) -> None:
        self._parameters = parameters
        self._ddp: Any = nn.parallel.DistributedDataParallel(
            nn.ParameterList(reversed(parameters)),
            process_group=group,
            init_sync=False,
            gradient_as_bucket_view=True,
        )
        # DDP would regroup its buckets after the first pass, so a resumed run would add in
        # another order than an unbroken one. It does so only once: now, last parameters first.
        self._ddp.reducer._push_all_rebuilt_params()
        self._ddp.reducer._rebuild_buckets()

    def arm(self) -> None:
        """The next backward pass averages the gradients."""
        # DDP divides a gradient that lies in its bucket by the number of ranks, and multiplies
        # any other by the inverse. Always take the second way, so that a resume has the same bits.
        for parameter in self._parameters:
            if parameter.grad is not None and parameter.grad._is_view():
                parameter.grad = parameter.grad.clone()
        self._ddp.reducer.prepare_for_backward([])

    def remove(self) -> None:
        self._ddp._remove_autograd_hooks()
