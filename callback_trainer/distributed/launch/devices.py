"""This process's device: choosing it, waiting for it and measuring its memory."""

import os

import torch
import torch.distributed as dist

from ...config.devices import parse_device
from ...config.errors import ConfigError
from .environment import LOCAL_RANKS, LOCAL_SIZES, RANKS, SIZES, is_on, number

_MAY_HIDE_GPUS = {"CUDA_VISIBLE_DEVICES", "SLURM_LOCALID"}


def _process_count() -> int:
    return dist.get_world_size() if dist.is_initialized() else number(SIZES) or 1


def local_rank(devices: int) -> int:
    """If the launcher does not say, a machine is taken to have `devices` consecutive ranks."""
    if "LOCAL_RANK" not in os.environ and _process_count() == 1:
        return 0
    if (given := number(LOCAL_RANKS)) is not None:
        return given
    return (dist.get_rank() if dist.is_initialized() else number(RANKS) or 0) % devices


def choose_device(setting: str, local_size: int | None = None) -> torch.device:
    """This process's device. With `local_size`, check that so many can start with `setting`."""
    kind, indices = parse_device(setting)
    if kind == "auto":
        found = (
            "cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else "cpu"
        )
        alone = _process_count() == 1
        kind = "cpu" if is_on("ACCELERATE_USE_CPU") or (found == "mps" and not alone) else found
    if kind == "mps" and not torch.mps.is_available():
        raise ConfigError("device is mps, which is not available here. Set `device: cpu` or auto.")
    if kind != "cuda":
        return torch.device(kind)
    count = torch.cuda.device_count()
    # Each process may have been shown one GPU, or have named its own. `connect` checks them.
    shown_one = count == 1 and not _MAY_HIDE_GPUS.isdisjoint(os.environ)
    if local_size is None and (len(indices) == 1 or (shown_one and not indices)):
        local_size, place = 1, 0
    else:
        local_size = local_size or number(LOCAL_SIZES)
        place = local_rank(len(indices) or count or 1)
    needed = indices or range(max(local_size or 1, place + 1))
    if missing := [index for index in needed if index >= count]:
        raise ConfigError(
            f"device is {setting}, which needs cuda:{missing[0]}, but torch sees {count} CUDA "
            "devices here. Name devices that are there, or set `device: cpu`."
        )
    here = local_size or max(min(_process_count(), len(indices)), place + 1)
    if indices and len(indices) != here:
        raise ConfigError(
            f"device lists {len(indices)} GPUs for {here} processes on this machine. Start "
            "one process per GPU, as `callback-trainer train` does."
        )
    return torch.device("cuda", needed[place])


def wait_for_device(device: torch.device) -> None:
    """Before reading a clock: the host runs ahead of the work that it has queued."""
    if device.type != "cpu":
        torch.get_device_module(device).synchronize()


def peak_memory_mb(device: torch.device) -> float | None:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 1e6
    if device.type == "mps":
        return torch.mps.driver_allocated_memory() / 1e6
    if os.name != "posix":
        return None
    import resource

    unit = 1 if os.uname().sysname == "Darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6
