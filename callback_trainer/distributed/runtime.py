"""The device, and the connection to other processes, through accelerate."""

import atexit
import os
import time
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator

from ..config.devices import parse_device
from ..config.errors import ConfigError
from ..config.schema import TrainerConfig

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


def choose_device(setting: str, local_size: int | None = None) -> torch.device:
    """This process's device, as one of `local_size` processes on this machine."""
    kind, indices = parse_device(setting)
    if kind == "auto":
        found = (
            "cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else "cpu"
        )
        alone = int(os.environ.get("WORLD_SIZE", 1)) == 1
        kind = "cpu" if _is_set("ACCELERATE_USE_CPU") or (found == "mps" and not alone) else found
    if kind == "mps" and not torch.mps.is_available():
        raise ConfigError("device is mps, which is not available here. Set `device: cpu` or auto.")
    if kind != "cuda":
        return torch.device(kind)
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    local_size = local_size or int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    count = torch.cuda.device_count()
    if missing := [index for index in indices or range(local_size) if index >= count]:
        raise ConfigError(
            f"device is {setting}, which needs cuda:{missing[0]}, but torch sees {count} CUDA "
            "devices here. Name devices that are there, or set `device: cpu`."
        )
    if indices and len(indices) != local_size:
        raise ConfigError(
            f"device lists {len(indices)} GPUs for {local_size} processes on this machine. Start "
            "one process per GPU, as `callback-trainer train` does."
        )
    return torch.device("cuda", indices[local_rank] if indices else local_rank)


def connect(device: torch.device) -> Accelerator:
    """accelerate joins the processes. Its state is process-wide, so precision stays out of it."""
    variable = next((name for name in _TASK_COUNTS if name in os.environ), None)
    started = int(os.environ[variable]) if variable else 1
    advice = (
        f"Start them with torchrun, or with `callback-trainer train RECIPE --processes {started}`, "
        "and make no Accelerator before the trainer. For separate runs, set WORLD_SIZE=1."
    )
    if started > 1 and not dist.is_initialized() and not {"RANK", "MASTER_ADDR"} <= set(os.environ):
        raise ConfigError(f"{variable} is {started}, but the processes cannot connect. {advice}")
    was_connected = dist.is_initialized()
    try:
        accelerator = Accelerator(cpu=started > 1 and device.type == "cpu")
    except ValueError as error:
        raise ConfigError(f"accelerate cannot connect the processes: {error} {advice}") from error
    connected = dist.get_world_size() if dist.is_initialized() else 1
    if started > 1 and connected != started:
        raise ConfigError(f"{started} processes started, but {connected} is connected. {advice}")
    if dist.is_initialized() and not was_connected:
        atexit.register(_disconnect)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    accelerator.state.device = device
    return accelerator


def _disconnect() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
    # gloo's threads need the GIL to let go of their last tensors, and abort the process if
    # the interpreter is already shutting down when they get it.
    time.sleep(0.1)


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
