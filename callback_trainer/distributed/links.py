"""Sockets between the processes of one machine, for their meetings.

A message through gloo is handed between threads three times, which takes ten times as long.
"""

import atexit
import contextlib
import socket
import tempfile
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

from torch.distributed.constants import default_pg_timeout


class Links:
    """One socket to each other rank."""

    def __init__(self, rank: int, sockets: dict[int, socket.socket]) -> None:
        self._rank, self._sockets = rank, sockets
        self._unread: list[int] = []
        self.set_timeout(default_pg_timeout)
        for each in sockets.values():
            atexit.register(each.close)

    def set_timeout(self, timeout: timedelta) -> None:
        for each in self._sockets.values():
            each.settimeout(timeout.total_seconds())

    def exchange(self, message: bytes) -> bytes:
        """All ranks' messages, joined by rank. They must be short, and all of one length."""
        received = {self._rank: message}
        try:
            for peer, each in self._sockets.items():
                each.sendall(message)
                self._unread.append(peer)
            while self._unread:  # also what Ctrl-C has left of the exchange before
                peer = self._unread[0]
                received[peer] = self._sockets[peer].recv(len(message), socket.MSG_WAITALL)
                if len(received[peer]) < len(message):
                    raise ConnectionError("its process has ended")
                del self._unread[0]
        except OSError as error:
            raise RuntimeError(f"Rank {peer} did not come to a meeting: {error}") from error
        return b"".join(received[rank] for rank in sorted(received))


def link_up(rank: int, size: int, all_gather: Callable[[Any], list[Any]]) -> Links | None:
    """Every rank must call this. `None` if they do not all share a machine."""
    if not hasattr(socket, "AF_UNIX"):
        return None
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        path = str(Path(folder, "rank"))
        with contextlib.suppress(OSError):  # then the others fail to connect
            listener.bind(path)
            listener.listen(size)
        sockets = {peer: socket.socket(socket.AF_UNIX) for peer in range(rank)}
        paths = all_gather(path)
        is_linked = False
        with contextlib.suppress(OSError):
            for peer, each in sockets.items():
                each.connect(paths[peer])
            is_linked = True
        if not all(all_gather(is_linked)):
            for each in sockets.values():
                each.close()
            return None
        for each in sockets.values():
            each.sendall(bytes([rank]))
        for _ in range(rank + 1, size):
            accepted, _ = listener.accept()
            sockets[accepted.recv(1)[0]] = accepted
    return Links(rank, sockets)
