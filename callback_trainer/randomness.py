"""The global generators of torch, NumPy and `random`, as one."""

import contextlib
import hashlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

CPU = torch.device("cpu")


def derive_seed(*parts: object) -> int:
    """A seed that depends on all of the parts, the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest(), "little")


def seed_host(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def seed_everything(seed: int) -> None:
    seed_host(seed)
    torch.manual_seed(seed)


def random_state(device: torch.device = CPU) -> dict[str, Any]:
    state = {
        "torch": torch.get_rng_state(),
        "numpy": np.random.get_state(),
        "python": random.getstate(),
    }
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def set_random_state(state: dict[str, Any], device: torch.device = CPU) -> None:
    torch.set_rng_state(state["torch"])
    np.random.set_state(_with_key_as_list(state["numpy"]))
    random.setstate(state["python"])
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)


def _with_key_as_list(state: Any) -> Any:
    """NumPy reads the key of its Mersenne Twister several times faster from a list."""
    return (state[0], state[1].tolist(), *state[2:]) if isinstance(state, tuple) else state


@contextlib.contextmanager
def preserved_randomness(device: torch.device = CPU) -> Iterator[dict[str, Any]]:
    """Whatever is drawn inside, the generators go on afterwards as if nothing had been."""
    state = random_state(device)
    try:
        yield state
    finally:
        set_random_state(state, device)


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    with preserved_randomness():
        seed_host(seed)
        yield
