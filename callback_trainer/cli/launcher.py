"""Starting one process for each device of this machine, and waiting for all of them.

torchrun would kill them 30 seconds after a signal, or after the first has ended. A large save, or
its copy to a store, takes longer.
"""

import os
import signal
import subprocess
import sys
import time
from typing import Any

from torch.distributed import TCPStore  # type: ignore[attr-defined]

from ..distributed.launch import choose_device
from ..distributed.launch.network import interface_with
from ..run.signals import unclaimed_signals

_ADDRESS = "127.0.0.1"
_SECONDS_AFTER_A_KILL = 30
"""How long the others may run on after one process was killed, without which they cannot save."""

Process = subprocess.Popen[bytes]


def launch(count: int, device: str, argv: list[str]) -> int:
    """Run the command in `count` processes. Returns the exit code of the first that failed."""
    choose_device(device, count)
    store = TCPStore(_ADDRESS, 0, is_master=True, wait_for_workers=False)
    command = [sys.executable, "-u", "-m", "callback_trainer", *argv]
    shared = _environment(count, store.port)
    return run_together([(command, shared | _rank(rank)) for rank in range(count)])


def _rank(rank: int) -> dict[str, str]:
    return {"RANK": str(rank), "LOCAL_RANK": str(rank)}


def _environment(count: int, port: int) -> dict[str, str]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    defaults = {"OMP_NUM_THREADS": str(max(1, (cores or 1) // count))}
    if loopback := interface_with(_ADDRESS):
        defaults["GLOO_SOCKET_IFNAME"] = loopback
    job = {
        "WORLD_SIZE": str(count),
        "LOCAL_WORLD_SIZE": str(count),
        "MASTER_ADDR": _ADDRESS,
        "MASTER_PORT": str(port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",  # the store runs here, and not in rank 0
    }
    return defaults | dict(os.environ) | job


def run_together(commands: list[tuple[list[str], dict[str, str]]]) -> int:
    """Run each command in its environment, and pass this process's signals on to them."""
    processes: list[Process] = []
    received: list[int] = []

    def pass_on(number: int, frame: Any) -> None:
        received.append(number)
        if os.name == "posix":  # on Windows, Ctrl-C reaches every process of the console
            _send(processes, number)

    quits = [signal.SIGQUIT] if hasattr(signal, "SIGQUIT") else []
    numbers = [signal.SIGTERM, signal.SIGINT, *quits, *unclaimed_signals()]
    earlier = {number: signal.signal(number, pass_on) for number in numbers}
    try:
        for command, environment in commands:
            # In a session of its own, or it would get each Ctrl-C twice and not wait for its save.
            processes.append(subprocess.Popen(command, env=environment, start_new_session=True))
        code = _first_failure(processes)
        if code and not received:
            _send(processes, signal.SIGTERM)
        deadline = time.monotonic() + _SECONDS_AFTER_A_KILL
        while any(process.poll() is None for process in processes):
            if code < 0 and time.monotonic() > deadline:
                break
            time.sleep(0.05)
    finally:
        for process in processes:
            process.kill()
            process.wait()
        for number, handler in earlier.items():
            signal.signal(number, handler)
    return code if code >= 0 else 128 - code


def _send(processes: list[Process], number: int) -> None:
    for process in processes:
        process.send_signal(number)


def _first_failure(processes: list[Process]) -> int:
    """Wait for an exit code other than 0, or for all to end. A negative one is a fatal signal."""
    while True:
        codes = [process.poll() for process in processes]
        if any(codes) or None not in codes:
            return min(filter(None, codes), default=0)
        time.sleep(0.05)
