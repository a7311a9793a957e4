"""`strategy: fsdp`: FSDP2, sharded by block. Import this module late: it takes long to load."""

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from ..config.errors import ConfigError
from .lockstep import Lockstep
from .replicated import Replicated, scale_gradients

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


class Sharded(Replicated):
    lockstep: Lockstep

    def place(self, model: nn.Module, optimizer: Any, make_room: Callable[[float], None]) -> None:
        for name in (name for name, p in model.named_parameters() if not p.dim()):
            raise ConfigError(f"FSDP cannot shard the scalar parameter {name}. Give it shape (1,).")
        self.start_equal(model)
        names = {id(parameter): name for name, parameter in model.named_parameters()}
        mesh = init_device_mesh(self.device.type, (self.ranks.size,))
        units = [*_blocks(model), model]
        for unit in units:
            fully_shard(unit, mesh=mesh, reshard_after_forward=True)
        model.to(self.device)
        self.lockstep = Lockstep(model, units, self.ranks, self.device, make_room)
        self._find_buffers(model)
        # Sharding makes new parameters, which an optimizer that was passed in must follow.
        for group in getattr(optimizer, "param_groups", ()) if not callable(optimizer) else ():
            group["params"] = [
                model.get_parameter(names[id(p)]) if id(p) in names else p for p in group["params"]
            ]

    def join_backward(self, weight: float) -> Tensor | None:
        return self.lockstep.join_backward(weight)

    def gradient_layout(self, parameters: Sequence[Tensor]) -> list[int]:
        return []

    def combine(self, parameters: Sequence[Tensor], factor: float, same_layout: bool) -> None:
        self.lockstep.forget_outputs()
        scale_gradients(parameters, factor * self.ranks.size)  # FSDP has taken the mean
        self.share_buffers()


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
