"""Turning a signal into a request that the loop serves between updates."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any


class Signals:
    """Catches SIGTERM and Ctrl-C, and also SIGHUP and SIGUSR1 where they would kill."""

    def __init__(self) -> None:
        self.received = 0
        self._had_ctrl_c = False

    @contextlib.contextmanager
    def caught(self) -> Iterator[None]:
        numbers = []
        if threading.current_thread() is threading.main_thread():
            numbers = [signal.SIGTERM, signal.SIGINT, *unclaimed_signals()]
        earlier = {number: signal.signal(number, self._handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                if signal.getsignal(number) == self._handle:  # else a callback has set its own
                    signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle(self, number: int, frame: Any) -> None:
        if number == signal.SIGINT and self._had_ctrl_c:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait
        self._had_ctrl_c |= number == signal.SIGINT
        self.received = self.received or number


def unclaimed_signals() -> list[signal.Signals]:
    """SIGHUP and SIGUSR1, unless the program handles them or, as under nohup, ignores them."""
    numbers = [getattr(signal, name) for name in ("SIGHUP", "SIGUSR1") if hasattr(signal, name)]
    return [n for n in numbers if signal.getsignal(n) is signal.SIG_DFL and not _handled_in_c(n)]


def _handled_in_c(number: int) -> bool:
    """Python does not see such handlers as `faulthandler.register` sets, but Linux lists them."""
    try:
        mask = Path("/proc/self/status").read_bytes().split(b"SigCgt:")[1].split()[0]
    except (OSError, IndexError):
        return False
    return bool(int(mask, 16) >> (number - 1) & 1)
