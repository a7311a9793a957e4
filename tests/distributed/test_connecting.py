"""How processes find each other. The networks are made up, and threads serve as ranks."""

import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

from callback_trainer import ConfigError
from callback_trainer.distributed.launch import connection, network
from callback_trainer.distributed.launch.restarts import store_of_this_attempt

INTERFACES = {"lo": "127.0.0.1", "eth0": "192.0.2.7", "ib0": "198.51.100.7"}
TWO_NODES = {"MASTER_ADDR": "main", "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2"}


@pytest.mark.parametrize(
    ("environment", "routes", "interface"),
    [
        (TWO_NODES, {"main": "198.51.100.7"}, "ib0"),
        ({"MASTER_ADDR": "main", "SLURM_STEP_NUM_TASKS": "4"}, {"main": "192.0.2.7"}, "eth0"),
        (TWO_NODES | {"GLOO_SOCKET_IFNAME": "mine"}, {"main": "192.0.2.7"}, "mine"),
        (TWO_NODES, {"main": "198.51.100.7", socket.gethostname(): "192.0.2.7"}, None),
        (TWO_NODES | {"WORLD_SIZE": "2"}, {"main": "192.0.2.7"}, None),
        (TWO_NODES, {}, None),
    ],
)
def test_gloo_gets_the_route_to_the_main_node_if_the_host_name_is_of_no_use(
    monkeypatch, environment, routes, interface
):
    addresses = {name: [SimpleNamespace(address=a)] for name, a in INTERFACES.items()}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: addresses)
    monkeypatch.setattr(network, "_outward_address_towards", routes.get)
    with mock.patch.dict(os.environ, environment, clear=True):
        network.choose_gloo_interface()
        assert os.environ.get("GLOO_SOCKET_IFNAME") == interface


def test_the_loopback_interface_is_found_and_leads_to_no_other_machine():
    assert network.interface_with("127.0.0.1") in [name for _, name in socket.if_nameindex()]
    assert network._outward_address_towards("127.0.0.1") is None


def test_an_error_of_gloo_names_the_setting_that_mends_it(monkeypatch):
    refused = RuntimeError("Gloo connectFullMesh failed with: Connection refused")
    monkeypatch.setattr(connection, "Ranks", mock.Mock(side_effect=refused))
    with pytest.raises(ConfigError, match=r"Connection refused\n.*GLOO_SOCKET_IFNAME"):
        connection.connect(torch.device("cpu"), 30)


@pytest.mark.parametrize("late", [0, 2])
def test_an_attempt_reads_no_key_of_an_earlier_one(late):
    shared = dist.HashStore()

    def exchange(rank, attempt):
        time.sleep(0.05 * (rank == late))
        store = store_of_this_attempt(shared, rank, 3, timedelta(seconds=30))
        time.sleep(0.05 * (rank == late))
        store.set(f"address {rank}", str(attempt))
        return [int(store.get(f"address {other}")) for other in range(3)]

    for attempt in range(3):
        with ThreadPoolExecutor(3) as pool:
            assert list(pool.map(exchange, range(3), [attempt] * 3)) == [[attempt] * 3] * 3
        with pytest.raises(TimeoutError, match="2 of 3"):  # an attempt that only rank 0 reaches
            store_of_this_attempt(shared, 0, 3, timedelta(0))
