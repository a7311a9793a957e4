"""Running a test, and the processes that it starts, on GPUs: real ones, or the simulated device."""

import contextlib
import sys
import warnings

import pytest
import torch
from support import TESTS, at_step, python, torchrun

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
    if processes == 1:
        command = script_on(device, *arguments)
    elif device == "cpu" or "simulated_device" in sys.modules:
        command = script_on(device, TESTS / "distributed/forked.py", processes, *arguments)
    else:  # CUDA does not survive a fork
        command = [*torchrun(processes), *arguments]
    return python(
        *command,
        timeout=550,
        TEST_DEVICE=device,
        HF_HUB_OFFLINE="1",
    )


@contextlib.contextmanager
def refusing_syncs(device):
    """Gives callbacks under which a host sync is an error, from the first update to the fifth."""

    def set_mode(mode):
        if device == "cuda":
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Synchronization debug mode")
                torch.cuda.set_sync_debug_mode(mode)

    try:
        yield at_step(1, lambda t: set_mode("error")), at_step(5, lambda t: set_mode("default"))
    finally:
        set_mode("default")
