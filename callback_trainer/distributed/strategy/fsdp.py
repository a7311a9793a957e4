"""FSDP2 by block, over layers that may be split too. Import this module late: it loads slowly."""

import collections
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard

from ..._compat.distributed import block_class_names, initialize_fsdp
from ...config.errors import ConfigError
from ...randomness import derive_seed, preserved_randomness, seed_everything
from ..comm import Ranks
from ..dtensor import scale_gradients
from ..join.lockstep import Lockstep
from ..placement import Placing
from ..placement.buffers import SharedBuffers
from ..placement.equal_start import refuse_different_models, start_equal
from ..placement.meta_init import allocate, make_copies_equal, refuse_unfilled, set_stored_aside
from ..placement.optimizer_state import optimizer_following
from . import fsdp_precision
from .base import Strategy
from .mesh import TENSOR, Layout
from .tensor_parallel import checking_the_split

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


class FSDPStrategy(Strategy):
    """A shard of the model on each process. It also serves `tensor_parallel` under `ddp`."""

    is_sharded = True
    may_rescale = False

    def __init__(
        self, ranks: Ranks, device: torch.device, layout: Layout, half: torch.dtype | None
    ) -> None:
        super().__init__(ranks, device)
        self._layout, self._autocast = layout, half
        # Gathered in fp16, any weight's gradient could overflow, also where autocast keeps float32.
        self._half = half if half is torch.bfloat16 else None
        self._mesh = layout.mesh(device.type)

    def place(self, model: nn.Module, optimizer: Any, hooks: Placing) -> None:
        self._start_equal(model)
        with optimizer_following(model, optimizer):
            readers = set_stored_aside(model)
            if self._layout.tensor > 1:
                with checking_the_split(model):
                    hooks.parallelize(model, self._mesh[TENSOR])
            units = self._shard(model)
            empty = allocate(model, readers, self._device)
            model.to(self._device)
        if empty:
            self._fill(model, empty, hooks.init_weights)
        _fix_dtypes_of_gradients(model)
        dtypes = {parameter.dtype for parameter in model.parameters()}
        # Ranks that skip the collective before a pass cannot agree on rescaling, and the result
        # must not depend on whether they skip it. So only fp16, which needs the range, rescales.
        self.may_rescale = torch.float16 in {self._autocast, *dtypes}
        make_room = functools.partial(hooks.make_room, may_rescale=self.may_rescale)
        self._lockstep = Lockstep(model, units, self._ranks, self._device, make_room)
        self._model = model
        self._buffers = SharedBuffers(model, self._ranks, self._device)

    def place_frozen(self, model: nn.Module) -> None:
        self._start_equal(model)
        readers = set_stored_aside(model)
        self._shard(model)
        refuse_unfilled(model, allocate(model, readers, self._device))
        self._lockstep.add_frozen(model.to(self._device))

    def _start_equal(self, model: nn.Module) -> None:
        if scalars := [name for name, p in model.named_parameters() if not p.dim()]:
            raise ConfigError(
                f"FSDP cannot shard the scalar parameter {scalars[0]}. Give it shape (1,)."
            )
        refuse_different_models(model, self._ranks)
        start_equal(model, self._ranks, self._device)

    def _shard(self, model: nn.Module) -> list[nn.Module]:
        mesh = self._mesh[self._layout.data_dimensions]
        exact = fsdp_precision.full_precision_layers(model) if self._half else []
        units = [*exact, *(block for block in _blocks(model) if block not in exact), model]
        for unit in units:
            policy = fsdp_precision.policy(None if unit in exact else self._half)
            fully_shard(unit, mesh=mesh, reshard_after_forward=True, mp_policy=policy)
        if self._half:
            fsdp_precision.cast_where_autocast_does_not(model, self._half, self._device)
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
        if not self.may_rescale:
            self._lockstep.offer(weight, batches, passes)

    def before_backward(self, loss: Tensor, weight: float) -> Tensor | None:
        return self._lockstep.join_backward(loss, weight)

    def layouts(self, parameters: Sequence[Tensor]) -> tuple[int, int]:
        return 0, self._buffers.layout()

    def combine(self, parameters: Sequence[Tensor], factor: float, alike: Sequence[bool]) -> None:
        _, same_buffers = alike
        self.end_window()  # recompute_gradients() may run the window's passes again
        scale_gradients(parameters, factor * self._ranks.data_size)  # FSDP has taken the mean
        self._buffers.share(same_buffers)

    def end_window(self) -> None:
        self._lockstep.end_window()


def _fix_dtypes_of_gradients(model: nn.Module) -> None:
    """FSDP learns them at its first pass, and only from what is not frozen in that moment."""
    trained = {p.dtype for p in model.parameters() if p.requires_grad}
    frozen = [p for p in model.parameters() if not p.requires_grad and {p.dtype} == trained]
    for parameter in frozen:
        parameter.requires_grad_(True)
    initialize_fsdp(model)
    for parameter in frozen:
        parameter.requires_grad_(False)


def _blocks(model: nn.Module) -> Iterator[nn.Module]:
    """The model's repeated blocks. One that shares a weight with the rest stays with the root."""
    named = {name for module in model.modules() for name in block_class_names(module)}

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
