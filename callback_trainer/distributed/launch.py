"""The device, and the connection to other processes, through accelerate."""

import atexit
import contextlib
import os
import socket
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.utils import patch_environment

from ..config.devices import parse_device
from ..config.errors import ConfigError
from ..config.schema import TrainerConfig
from .comm import Ranks

_FOREIGN_PLUGINS = {
    "ACCELERATE_USE_DEEPSPEED": "DeepSpeed",
    "ACCELERATE_USE_FSDP": "FSDP",
    "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM",
    "ACCELERATE_USE_PARALLELISM_CONFIG": "parallelism",
}
_LAUNCHER_SETTINGS: dict[str, tuple[str, Any]] = {
    "ACCELERATE_MIXED_PRECISION": ("mixed_precision", "no"),
    "ACCELERATE_GRADIENT_ACCUMULATION_STEPS": ("gradient_accumulation_steps", "1"),
    "ACCELERATE_DYNAMO_BACKEND": ("compile", "no"),
}
_TASK_COUNTS = ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
_RANKS = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
_LOCAL_RANKS = ("LOCAL_RANK", "SLURM_LOCALID", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID")
_LOCAL_SIZES = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
_MAY_HIDE_GPUS = {"CUDA_VISIBLE_DEVICES", "SLURM_LOCALID"}


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "yes")


def adopt_launcher_settings(config: TrainerConfig) -> None:
    """What `accelerate launch` was told must hold, or be refused."""
    for variable, plugin in _FOREIGN_PLUGINS.items():
        if _is_set(variable):
            raise ConfigError(
                f"accelerate's {plugin} plugin is on ({variable}), and this trainer does not drive "
                "it. Launch without it; to shard the model, set `strategy: fsdp`."
            )
    for variable, (key, neutral) in _LAUNCHER_SETTINGS.items():
        value = os.environ.get(variable, neutral).lower()
        if value in (neutral, str(getattr(config, key))):
            continue
        if getattr(config, key) != TrainerConfig.model_fields[key].default or value == "fp8":
            raise ConfigError(
                f"The launcher asks for {key} {value} ({variable}), but the config has "
                f"{getattr(config, key)}. Set it in the config alone."
            )
        setattr(config, key, value)


def _from_launcher(variables: Sequence[str]) -> int | None:
    return next((int(os.environ[name]) for name in variables if name in os.environ), None)


def _process_count() -> int:
    return dist.get_world_size() if dist.is_initialized() else _from_launcher(_TASK_COUNTS) or 1


def _local_rank(devices: int) -> int:
    """Without a word from the launcher, a machine's ranks are taken to be consecutive."""
    if "LOCAL_RANK" not in os.environ and _process_count() == 1:
        return 0
    if (given := _from_launcher(_LOCAL_RANKS)) is not None:
        return given
    return (dist.get_rank() if dist.is_initialized() else _from_launcher(_RANKS) or 0) % devices


def choose_device(setting: str, local_size: int | None = None) -> torch.device:
    """This process's device. With `local_size`, check that so many can start with `setting`."""
    kind, indices = parse_device(setting)
    if kind == "auto":
        found = (
            "cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else "cpu"
        )
        alone = _process_count() == 1
        kind = "cpu" if _is_set("ACCELERATE_USE_CPU") or (found == "mps" and not alone) else found
    if kind == "mps" and not torch.mps.is_available():
        raise ConfigError("device is mps, which is not available here. Set `device: cpu` or auto.")
    if kind != "cuda":
        return torch.device(kind)
    count = torch.cuda.device_count()
    # Each process may have been shown one GPU, or have named its own. `connect` checks them.
    shown_one = count == 1 and not _MAY_HIDE_GPUS.isdisjoint(os.environ)
    if local_size is None and (len(indices) == 1 or (shown_one and not indices)):
        local_size, local_rank = 1, 0
    else:
        local_size = local_size or _from_launcher(_LOCAL_SIZES)
        local_rank = _local_rank(len(indices) or count or 1)
    needed = indices or range(max(local_size or 1, local_rank + 1))
    if missing := [index for index in needed if index >= count]:
        raise ConfigError(
            f"device is {setting}, which needs cuda:{missing[0]}, but torch sees {count} CUDA "
            "devices here. Name devices that are there, or set `device: cpu`."
        )
    here = local_size or max(min(_process_count(), len(indices)), local_rank + 1)
    if indices and len(indices) != here:
        raise ConfigError(
            f"device lists {len(indices)} GPUs for {here} processes on this machine. Start "
            "one process per GPU, as `callback-trainer train` does."
        )
    return torch.device("cuda", needed[local_rank])


def connect(device: torch.device) -> Accelerator:
    """accelerate joins the processes. Its state is process-wide, so precision stays out of it."""
    variable = next((name for name in _TASK_COUNTS if name in os.environ), None)
    started = int(os.environ[variable]) if variable else 1
    advice = (
        f"Start them with torchrun, or with `callback-trainer train RECIPE --processes {started}`, "
        "and make no Accelerator before the trainer. For separate runs, set WORLD_SIZE=1."
    )
    was_connected = dist.is_initialized()
    if started > 1 and not was_connected and not {"RANK", "MASTER_ADDR"} <= set(os.environ):
        raise ConfigError(f"{variable} is {started}, but the processes cannot connect. {advice}")
    # Left to itself, accelerate makes the GPU of the local rank current, and needs LOCAL_RANK.
    told: dict[str, Any] = {"ACCELERATE_TORCH_DEVICE": device}
    if device.type == "cuda":
        torch.cuda.set_device(device)
        if started > 1:
            told |= {"WORLD_SIZE": started, "LOCAL_RANK": _local_rank(torch.cuda.device_count())}
    try:
        with patch_environment(**told):
            accelerator = Accelerator(cpu=started > 1 and device.type == "cpu")
    except ValueError as error:
        raise ConfigError(f"accelerate cannot connect the processes: {error} {advice}") from error
    connected = dist.get_world_size() if dist.is_initialized() else 1
    if started > 1 and connected != started:
        raise ConfigError(f"{started} processes started, but {connected} is connected. {advice}")
    if dist.is_initialized() and not was_connected:
        atexit.register(_disconnect)
    accelerator.state.device = device
    if device.type == "cuda" and connected > 1:
        Ranks().merge("the devices", _identify(device), _refuse_shared_gpus)
    return accelerator


def set_timeout(timeout: timedelta, ranks: Ranks) -> None:
    """How long a collective may wait, in every process group that exists by now."""
    if ranks.links is not None:
        ranks.links.set_timeout(timeout)
    for group in list(dist.distributed_c10d._world.pg_map):  # torch has no public list of them
        with contextlib.suppress(RuntimeError):  # some backends, such as MPI, have no timeout
            group.set_timeout(timeout)


def _identify(device: torch.device) -> str:
    """A name for the GPU that is the same in every process that sees it."""
    if uuid := getattr(torch.cuda.get_device_properties(device), "uuid", None):
        return str(uuid)
    only_its_own = torch.cuda.device_count() == 1
    return f"{socket.gethostname()} {os.getpid() if only_its_own else device}"


def _refuse_shared_gpus(gpus: list[str]) -> None:
    users: dict[str, int] = {}
    for rank, gpu in enumerate(gpus):
        if users.setdefault(gpu, rank) != rank:
            raise ConfigError(
                f"Ranks {users[gpu]} and {rank} would share one GPU ({gpu}). Set `device: "
                "cuda`, and start no more processes on a machine than it has GPUs."
            )


def _disconnect() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
    # gloo's threads need the GIL to let go of their last tensors, and abort the process if
    # the interpreter is already shutting down when they get it.
    time.sleep(0.1)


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
