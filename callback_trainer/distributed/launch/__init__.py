"""Finding this process's place in the job that a launcher has started."""

from typing import NamedTuple

import torch
from accelerate import Accelerator

from ...config.schema import TrainerConfig
from ..comm import Ranks
from .accelerate_flags import adopt_launcher_settings, compile_options
from .connection import connect
from .devices import choose_device, peak_memory_mb, wait_for_device

__all__ = [
    "Job",
    "choose_device",
    "compile_options",
    "join_job",
    "peak_memory_mb",
    "wait_for_device",
]


class Job(NamedTuple):
    """This process's device, and its connection to the others."""

    device: torch.device
    accelerator: Accelerator
    ranks: Ranks


def join_job(config: TrainerConfig) -> Job:
    """Every process calls this first. `config` takes on what the launcher was told."""
    adopt_launcher_settings(config)
    device = choose_device(config.device)
    accelerator = connect(device, config.timeout_minutes)
    return Job(device, accelerator, Ranks(tensor_parallel=config.tensor_parallel))
