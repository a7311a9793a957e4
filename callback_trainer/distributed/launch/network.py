"""The network interface over which gloo reaches the other processes."""

import ipaddress
import os
import socket

import psutil  # type: ignore[import-untyped]

from . import environment


def interface_with(address: str) -> str | None:
    """The name of this machine's interface that has the address."""
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, own in interfaces if any(a.address == address for a in own)), None)


def choose_gloo_interface() -> None:
    """gloo listens where the host name points, which on many machines no other one can reach.

    There it is given the interface that leads to the main process, unless the user has named one.
    """
    main = os.environ.get("MASTER_ADDR")
    on_one_machine = environment.number(environment.LOCAL_SIZES) == environment.number(
        environment.SIZES
    )
    if main is None or on_one_machine or "GLOO_SOCKET_IFNAME" in os.environ:
        return
    if _outward_address_towards(socket.gethostname()):
        return
    if (address := _outward_address_towards(main)) and (name := interface_with(address)):
        os.environ["GLOO_SOCKET_IFNAME"] = name


def _outward_address_towards(host: str) -> str | None:
    """This machine's end of the route to `host`. `None` for no route, or the loopback one."""
    try:
        family, kind, _, _, target = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(target)  # for UDP this only looks up the route, and sends nothing
            address = str(probe.getsockname()[0])
    except OSError:
        return None
    return None if ipaddress.ip_address(address).is_loopback else address
