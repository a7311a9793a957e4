"""The generators of torch, NumPy and `random`: the global ones together, and any other alike."""

import contextlib
import copy
import hashlib
import random
from collections.abc import Iterable, Iterator
from typing import Any, cast

import numpy as np
import torch

CPU = torch.device("cpu")
Generator = torch.Generator | np.random.Generator | np.random.RandomState | random.Random
_GLOBAL = (
    torch.default_generator,
    *(cast(Any, f).__self__ for f in (np.random.rand, random.random)),
)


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


def is_generator(value: Any) -> bool:
    """Whether it is a random generator with a state that can be put back."""
    return isinstance(value, Generator) and not isinstance(value, random.SystemRandom)


def is_own_generator(value: Any) -> bool:
    """Whether it is a generator on the host that has a state, and none of the global ones."""
    if isinstance(value, torch.Generator) and value.device != CPU:
        return False
    return is_generator(value) and value not in _GLOBAL


def generator_state(generator: Generator) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_generator_state(generator: Generator, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


@contextlib.contextmanager
def preserved(generators: Iterable[Generator]) -> Iterator[None]:
    """Whatever is done to them inside, they go on afterwards as if nothing had been."""
    states = [(generator, generator_state(generator)) for generator in generators]
    try:
        yield
    finally:
        for generator, state in states:
            set_generator_state(generator, state)


def seed_generator(generator: Generator, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, np.random.RandomState):  # its `seed` serves one algorithm alone
        algorithm = getattr(np.random, generator_state(generator)["bit_generator"])
        generator.set_state(algorithm(seed).state)
    elif isinstance(generator, random.Random):
        generator.seed(seed)
    else:
        generator.manual_seed(seed)


def next_number(generator: Generator) -> float:
    """What it would draw next. It does not move."""
    twin = copy.deepcopy(generator)
    if isinstance(twin, torch.Generator):
        return torch.rand((), generator=twin, dtype=torch.float64, device=CPU).item()
    return float(twin.random())
