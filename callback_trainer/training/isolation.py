"""Keeping logs, evaluations and saves from changing training's random numbers and modes."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from ..randomness import random_state, set_random_state
from .model import Modes, modes_of, set_modes


class _Held(NamedTuple):
    """What one stage has found on entry."""

    generators: dict[str, Any]
    modes: Modes


class Isolation:
    """Holds training's generators and modes while another stage runs, and puts them back."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._held: list[_Held] = []  # the first is training's own
        self.at_epoch_start: dict[str, Any] | None = None
        """The generators as pre-epoch found them, so that it draws the same if it fires again."""

    @contextlib.contextmanager
    def isolating(self, model: nn.Module) -> Iterator[None]:
        self._held.append(_Held(random_state(self._device), modes_of(model)))
        try:
            yield
        finally:
            generators, modes = self._held.pop()
            set_modes(modes)
            set_random_state(generators, self._device)

    def begin_epoch(self, has_callbacks: bool) -> None:
        self.at_epoch_start = random_state(self._device) if has_callbacks else None

    def use_training_modes(self) -> None:
        """For a checkpoint, since a module's weights may depend on its mode."""
        if self._held:
            set_modes(self._held[0].modes)

    def state_dict(self) -> dict[str, Any]:
        """Training's generators."""
        return self._held[0].generators if self._held else random_state(self._device)

    def load_state_dict(self, generators: dict[str, Any]) -> None:
        set_random_state(generators, self._device)

    def keep_present(self, model: nn.Module) -> None:
        """A checkpoint has been loaded, which the stages under way must not undo."""
        self._held = [_Held(random_state(self._device), modes_of(model))] * len(self._held)
