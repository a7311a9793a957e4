"""The one device mesh: replicas, each of so many shards, each split over a tensor group."""

import functools
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from ...config.errors import ConfigError
from ..groups import apply_timeout, batch_scheduling, trains_over_gloo

REPLICATE, SHARD, TENSOR = "replicate", "shard", "tensor"


class Layout(NamedTuple):
    """The size of each dimension of the mesh. Neighbours by rank differ in the last."""

    replicate: int
    shard: int
    tensor: int

    @classmethod
    def of(cls, data_size: int, shard_size: int | None, tensor_size: int) -> "Layout":
        shard = shard_size or data_size
        if data_size % shard:
            raise ConfigError(
                f"shard_size is {shard} and tensor_parallel is {tensor_size}, so the number of "
                f"processes must be a multiple of {shard * tensor_size}, and it is "
                f"{data_size * tensor_size}. Change one of them, or leave shard_size out."
            )
        return cls(data_size // shard, shard, tensor_size)

    def mesh(self, device_type: str) -> Any:
        """Dimensions of size one are left out, but for the one that FSDP needs."""
        sizes = {name: n for name, n in self._asdict().items() if n > 1 or name == SHARD}
        mesh = _mesh(device_type, tuple(sizes), tuple(sizes.values()), dist.group.WORLD)
        apply_timeout(mesh.get_all_groups())
        return mesh

    @property
    def data_dimensions(self) -> tuple[str, ...]:
        return (REPLICATE, SHARD) if self.replicate > 1 else (SHARD,)


@functools.cache
def _mesh(device_type: str, names: tuple[str, ...], sizes: tuple[int, ...], world: object) -> Any:
    """One for all trainers of a process, since its process groups are never freed."""
    if not trains_over_gloo(device_type):
        return init_device_mesh(device_type, sizes, mesh_dim_names=names)
    backends: Any = dict.fromkeys(names, "gloo")  # or a dimension might take the default group
    with batch_scheduling():
        return init_device_mesh(device_type, sizes, mesh_dim_names=names, backend_override=backends)
