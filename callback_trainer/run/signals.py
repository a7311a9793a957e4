"""Turning SIGTERM and Ctrl-C into a request that the loop serves between updates."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


class Signals:
    def __init__(self) -> None:
        self.received = 0

    @contextlib.contextmanager
    def caught(self) -> Iterator[None]:
        on_main_thread = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGTERM, signal.SIGINT) if on_main_thread else ()
        earlier = {number: signal.signal(number, self._handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle(self, number: int, frame: Any) -> None:
        if number == signal.SIGINT and self.received:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait
        self.received = self.received or number
