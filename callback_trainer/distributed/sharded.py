"""FSDP2 by block, over layers that may be split too. Import this module late: it loads slowly."""

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard

from ..config.errors import ConfigError
from ..randomness import derive_seed, preserved_randomness, seed_everything
from . import half_precision
from .buffers import SharedBuffers
from .filling import allocate, make_copies_equal, refuse_unfilled, set_stored_aside
from .lockstep import Lockstep
from .mesh import TENSOR, Layout
from .placement import optimizer_following, start_equal
from .ranks import Ranks
from .replicated import Replicated, scale_gradients
from .shards import total_norm
from .tensor_parallel import checking_the_split

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


class Sharded(Replicated):
    is_sharded = True
    watches_batches = True

    def __init__(
        self,
        ranks: Ranks,
        device: torch.device,
        layout: Layout | None = None,
        half: torch.dtype | None = None,
    ) -> None:
        layout = layout or Layout(1, ranks.size, 1)
        self._ranks, self._device, self._layout, self._half = ranks, device, layout, half
        self._mesh = layout.mesh(device.type)

    def place(
        self,
        model: nn.Module,
        optimizer: Any,
        make_room: Callable[[float], None],
        parallelize: Any = None,
        init_weights: Any = None,
    ) -> None:
        if scalars := [name for name, p in model.named_parameters() if not p.dim()]:
            raise ConfigError(
                f"FSDP cannot shard the scalar parameter {scalars[0]}. Give it shape (1,)."
            )
        start_equal(model, self._ranks, self._device)
        with optimizer_following(model, optimizer):
            readers = set_stored_aside(model)
            if self._layout.tensor > 1:
                with checking_the_split(model):
                    parallelize(model, self._mesh[TENSOR])
            units = self._shard(model)
            empty = allocate(model, readers, self._device)
            model.to(self._device)
        if empty:
            self._fill(model, empty, init_weights)
        self._lockstep = Lockstep(model, units, self._ranks, self._device, make_room)
        self._buffers = SharedBuffers(model, self._ranks, self._device)

    def _shard(self, model: nn.Module) -> list[nn.Module]:
        mesh = self._mesh[self._layout.data_dimensions]
        exact = half_precision.full_precision_layers(model) if self._half else []
        units = [*exact, *(block for block in _blocks(model) if block not in exact), model]
        for unit in units:
            policy = half_precision.policy(None if unit in exact else self._half)
            fully_shard(unit, mesh=mesh, reshard_after_forward=True, mp_policy=policy)
        if self._half:
            half_precision.cast_where_autocast_does_not(model, self._half, self._device)
        return units

    def _fill(self, model: nn.Module, empty: list[str], init_weights: Any) -> None:
        with preserved_randomness(self._device):
            # With one seed, the shards of a matrix would come out the same.
            seed_everything(derive_seed(torch.initial_seed(), "shard", self._ranks.rank))
            init_weights(model)
        self._ranks.on_each("weights from the meta device", lambda: refuse_unfilled(model, empty))
        make_copies_equal(model, empty, self._mesh)

    def share_skip(self, skips: bool) -> bool:
        return self._lockstep.share_skip(skips)

    def offer(self, weight: float, batches: int, passes: int) -> None:
        self._lockstep.offer(weight, batches, passes)

    def join_backward(self, weight: float) -> Tensor | None:
        return self.before_backward(torch.zeros(()), weight)

    def gradient_layout(self, parameters: Sequence[Tensor]) -> list[int]:
        return list(repr(self.layouts(parameters)).encode())

    def before_backward(self, loss: Tensor, weight: float) -> Tensor | None:
        return self._lockstep.join_backward(loss, weight)

    def plan_overlap(self, loss: Tensor, parameters: Sequence[Tensor]) -> int:
        return 0  # FSDP sends each block's gradients as soon as it has them

    def overlapped(self, loss: Tensor) -> Tensor:
        return loss

    def layouts(self, parameters: Sequence[Tensor]) -> tuple[int, int]:
        return 0, self._buffers.layout()

    def combine(self, parameters: Sequence[Tensor], factor: float, same_layout: bool) -> None:
        self._lockstep.forget_outputs()
        scale_gradients(parameters, factor * self._ranks.data_size)  # FSDP has taken the mean
        self._buffers.share(same_layout)

    def gradient_norm(self, gradients: Sequence[Tensor]) -> Tensor:
        return total_norm(gradients, self._device)


def _blocks(model: nn.Module) -> Iterator[nn.Module]:
    """The model's repeated blocks. One that shares a weight with the rest stays with the root."""
    named = {name for m in model.modules() for name in getattr(m, "_no_split_modules", None) or ()}

    def uses(module: nn.Module) -> collections.Counter[int]:
        return collections.Counter(
            id(p) for _, p in module.named_parameters(remove_duplicate=False)
        )

    def search(parent: nn.Module) -> Iterator[nn.Module]:
        for child in parent.children():
            listed = type(child).__name__ in named if named else isinstance(parent, _CONTAINERS)
            if (
                listed
                and any(True for _ in child.children())
                and not isinstance(child, _CONTAINERS[:2])
            ):
                yield child
            else:
                yield from search(child)

    everywhere = uses(model)
    for block in dict.fromkeys(search(model)):
        if (own := uses(block)) and all(everywhere[key] == count for key, count in own.items()):
            yield block
