"""Connecting the processes of a job, through accelerate."""

import atexit
import os
import socket
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.utils import InitProcessGroupKwargs, patch_environment

from ...config.errors import ConfigError
from .. import groups
from ..comm import Ranks
from . import environment
from .devices import local_rank
from .network import choose_gloo_interface
from .restarts import connect_through_launcher

_BACKENDS = {"cuda": "nccl", "cpu": "gloo"}


def connect(device: torch.device, timeout_minutes: float) -> Accelerator:
    """Also makes `device` the current one. Processes that are connected already stay so."""
    was_connected = dist.is_initialized()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    choose_gloo_interface()
    try:
        accelerator = _start_accelerate(device, groups.set_timeout(timeout_minutes))
        ranks = Ranks()
    except RuntimeError as error:
        if "gloo" not in str(error).lower():
            raise
        raise ConfigError(
            f"The processes cannot reach each other over gloo, which they need beside NCCL: {error}"
            "\nOn each machine, set GLOO_SOCKET_IFNAME to the network interface that the others "
            "can reach, such as eth0."
        ) from error
    if dist.is_initialized() and not was_connected:
        atexit.register(_disconnect)
    if device.type == "cuda" and ranks.size > 1:
        ranks.merge("the devices", _identify(device), _refuse_shared_gpus)
    return accelerator


def _start_accelerate(device: torch.device, timeout: timedelta) -> Accelerator:
    """Its state is process-wide, so the precision and the compiler stay out of it."""
    started = environment.number(environment.SIZES) or 1
    advice = (
        f"Start them with torchrun, or with `callback-trainer train RECIPE --processes {started}`, "
        "and make no Accelerator before the trainer. For separate runs, set WORLD_SIZE=1."
    )
    # Left to itself, accelerate takes the GPU of the local rank, and reads only torchrun's names.
    told: dict[str, Any] = {"ACCELERATE_TORCH_DEVICE": device}
    if started > 1:
        told["WORLD_SIZE"] = started
        if device.type == "cuda":
            told["LOCAL_RANK"] = local_rank(torch.cuda.device_count())
    if started > 1 and not dist.is_initialized():
        told["RANK"] = environment.number(environment.RANKS)
        if told["RANK"] is None or "MASTER_ADDR" not in os.environ:
            variable = next(name for name in environment.SIZES if name in os.environ)
            raise ConfigError(
                f"{variable} is {started}, but the processes cannot connect without a rank, "
                f"MASTER_ADDR and MASTER_PORT. {advice}"
            )
        if environment.is_on("TORCHELASTIC_USE_AGENT_STORE") and device.type in _BACKENDS:
            connect_through_launcher(_BACKENDS[device.type], timeout)
    try:
        with patch_environment(**told):
            accelerator = Accelerator(
                cpu=started > 1 and device.type == "cpu",
                dynamo_backend="no",  # with any other, accelerate turns TF32 on
                kwargs_handlers=[InitProcessGroupKwargs(timeout=timeout)],
            )
    except ValueError as error:
        raise ConfigError(f"accelerate cannot connect the processes: {error} {advice}") from error
    connected = dist.get_world_size() if dist.is_initialized() else 1
    if started > 1 and connected != started:
        raise ConfigError(f"{started} processes started, but {connected} is connected. {advice}")
    accelerator.state.device = device
    return accelerator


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
