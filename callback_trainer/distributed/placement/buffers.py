"""A model's buffers follow the main process, so that all ranks evaluate one model."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._compat.distributed import buffer_slots, count_of_changes, is_persistent
from ..comm import Ranks, checksum
from .buckets import follow_main

_Place = tuple[int, str]
"""The number of a module in the model, and the name of its buffer."""


class _Kind(NamedTuple):
    """What a rank must know of a buffer in order to receive it."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    is_on_host: bool
    is_sparse: bool

    @classmethod
    def of(cls, buffer: Tensor | None) -> "_Kind | None":
        if buffer is None:
            return None
        return cls(tuple(buffer.shape), buffer.dtype, buffer.is_cpu, _is_sparse(buffer))


class SharedBuffers:
    """A model's buffers. On each rank, one may be sparse, be `None` or change its size."""

    def __init__(
        self, model: nn.Module, ranks: Ranks, device: torch.device, persistent_only: bool = True
    ) -> None:
        self._modules, self._ranks, self._device = list(model.modules()), ranks, device
        self._persistent_only = persistent_only
        self._sparse_as_shared = self._sparse_versions()

    def _find(self) -> dict[_Place, Any]:
        return {
            (number, name): buffer
            for number, module in enumerate(self._modules)
            for name, buffer in buffer_slots(module).items()
            if (not self._persistent_only or is_persistent(module, name))
            and not (buffer is not None and buffer.is_meta)
        }

    def _sparse_versions(self) -> list[tuple[Tensor, int]]:
        return [(b, count_of_changes(b)) for b in self._find().values() if _is_sparse(b)]

    def layout(self) -> int:
        """If all ranks have the same number, only their dense buffers need sending."""
        buffers = self._find()
        kinds = [(place, _Kind.of(buffer)) for place, buffer in buffers.items()]
        # Sparse buffers are large, so they are sent only after a change. A rank that has changed
        # one returns a number of its own, which makes the ranks disagree.
        now = [(id(b), count_of_changes(b)) for b in buffers.values() if _is_sparse(b)]
        unchanged = now == [(id(buffer), version) for buffer, version in self._sparse_as_shared]
        return checksum(kinds if unchanged else self._ranks.rank)

    def share(self, same_layout: bool) -> None:
        if not same_layout:
            self._adopt_layout()
        dense = [b for b in self._find().values() if b is not None and not _is_sparse(b)]
        follow_main(dense, self._ranks)

    def _adopt_layout(self) -> None:
        own = self._find()

        def describe() -> Any:
            sparse = {place: buffer.cpu() for place, buffer in own.items() if _is_sparse(buffer)}
            return {place: _Kind.of(buffer) for place, buffer in own.items()}, sparse

        kinds, sparse = self._ranks.on_main("the buffers", describe)
        if not self._ranks.is_main:
            for number, name in own:  # they are put back in the main process's order
                del buffer_slots(self._modules[number])[name]
            for place, kind in kinds.items():
                buffer = self._of_kind(kind, own.get(place), sparse.get(place))
                buffer_slots(self._modules[place[0]])[place[1]] = buffer
        self._sparse_as_shared = self._sparse_versions()

    def _of_kind(self, kind: _Kind | None, own: Tensor | None, sparse: Any) -> Tensor | None:
        if kind is None:
            return None
        device = "cpu" if kind.is_on_host else self._device
        if kind.is_sparse:
            return sparse.to(device)  # type: ignore[no-any-return]
        if kind == _Kind.of(own):
            return own
        return torch.empty(kind.shape, dtype=kind.dtype, device=device)


def _is_sparse(buffer: Tensor | None) -> bool:
    return buffer is not None and buffer.layout is not torch.strided
