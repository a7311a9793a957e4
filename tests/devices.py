"""Running a test, and the processes that it starts, on GPUs: real ones, or the simulated device."""

import sys

import pytest
import torch
from support import python, torchrun

BOTH = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def script_on(device, *arguments):
    """Python's arguments for a script that is to see the devices that this process sees."""
    is_simulated = device == "cuda" and "simulated_device" in sys.modules
    return ["-m", "simulated_device", *arguments] if is_simulated else list(arguments)


def need(gpus):
    if torch.cuda.device_count() < gpus:
        pytest.skip(f"needs {gpus} CUDA devices")


def launch(processes, device, *arguments):
    """The script's trainers take `device` from support.DEVICE."""
    if device == "cuda":
        need(processes)
    launcher = torchrun(processes) if processes > 1 else []
    return python(
        *launcher,
        *script_on(device, *arguments),
        timeout=550,
        TEST_DEVICE=device,
        HF_HUB_OFFLINE="1",
    )
