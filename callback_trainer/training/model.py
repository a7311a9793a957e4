"""The model, with what a run must know of it besides its weights: modes and frozen parts."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._compat.torch_modules import without_compilation
from ..checkpoint.finite import not_finite
from ..checkpoint.model_description import describe_model
from ..checkpoint.model_state import ModelWeights, model_state
from ..checkpoint.names import plain_name
from ..distributed.comm import Ranks
from ..export.exporter import Exporter

Modes = list[tuple[nn.Module, bool]]
Switches = dict[str, dict[str, bool]]


def modes_of(model: nn.Module) -> Modes:
    """Whether each module is in training mode, parents first."""
    return [(module, module.training) for _, module in model.named_modules(remove_duplicate=False)]


def set_modes(modes: Modes) -> None:
    """Through `train()`, in which modules merge adapters or choose kernels."""
    for module, training in modes:
        if module.training != training:
            module.train(training)
            module.training = training  # its train() may have left the flag alone


@contextlib.contextmanager
def in_training_mode(model: nn.Module) -> Iterator[None]:
    """For reading or writing weights, into which a module may fold an adapter in eval mode."""
    before = modes_of(model)
    if not model.training:
        model.train()
    try:
        yield
    finally:
        set_modes(before)


class Model:
    """A placed model, with its part of checkpoints and the modes that training gives it."""

    def __init__(
        self, module: nn.Module, description: dict[str, Any], ranks: Ranks, is_rebuilt: bool
    ) -> None:
        self.module, self.unwrapped = module, without_compilation(module)
        self.description = description
        """What tells it from other models, as it was built."""
        self.weights = ModelWeights(self.unwrapped, ranks, is_rebuilt)
        self.exporter = Exporter(self.unwrapped, ranks)
        self.never_finite: frozenset[str] = frozenset()
        """Tensors such as masks, which hold infinities on purpose."""
        self.is_placed = True
        """The strategy has made its parameters the same on all ranks."""
        self._training_modes = modes_of(module)
        self._at_start: Switches | None = None
        """Modes and frozen parts as built. A checkpoint holds only what training has switched."""
        self._has_run = False

    def successor(self, module: nn.Module, ranks: Ranks) -> "Model":
        model = Model(module, describe_model(module), ranks, is_rebuilt=False)
        model.is_placed = self.is_placed and {*module.parameters()} <= {*self.module.parameters()}
        if self._at_start is not None:
            model._note_start()
        return model

    def named_parameters(self) -> dict[str, nn.Parameter]:
        return {plain_name(name): p for name, p in self.unwrapped.named_parameters()}

    def prepare_for_training(self) -> None:
        """Every module hears `train()`, and a part that was in eval mode goes back to it."""
        in_eval_as_a_whole = not self.unwrapped.training
        before = self._training_modes if in_eval_as_a_whole else modes_of(self.module)
        self.module.train()
        if before[0][1]:
            in_eval = {module for module, training in before if not training}
            set_modes([(m, on and m not in in_eval) for m, on in modes_of(self.module)])
        self._training_modes = modes_of(self.module)
        if self._at_start is None:
            self._note_start()

    def _note_start(self) -> None:
        self._at_start = self._switches()
        self.never_finite = frozenset(not_finite(model_state(self.unwrapped)))

    def keep_modes(self) -> None:
        """Training has begun or ended, so the present modes are training's."""
        self._has_run = True
        if self.unwrapped.training:
            self._training_modes = modes_of(self.module)

    def is_finite(self) -> bool:
        return self.never_finite.issuperset(not_finite(model_state(self.unwrapped)))

    def copy_of_weights(self) -> dict[str, Tensor]:
        """All that training can change, on the host."""
        with in_training_mode(self.unwrapped):
            return {
                name: tensor.detach().to("cpu", copy=True)
                for name, tensor in model_state(self.unwrapped).items()
                if isinstance(tensor, Tensor)
                and (tensor.requires_grad or not isinstance(tensor, nn.Parameter))
            }

    def _switches(self) -> Switches:
        modules = self.unwrapped.named_modules()
        return {
            "requires_grad": {n: p.requires_grad for n, p in self.named_parameters().items()},
            "training": {plain_name(name): module.training for name, module in modules},
        }

    def state_dict(self) -> Switches:
        """The parameters and modules that have been switched since training began."""
        at_start = self._at_start or {}
        return {
            kind: {name: on for name, on in now.items() if at_start[kind].get(name, on) != on}
            for kind, now in self._switches().items()
            if at_start
        }

    def load_state_dict(self, switched: Mapping[str, Any]) -> None:
        now = self._switches()
        if self._at_start is None:
            self._note_start()
        start = self._at_start if self._at_start and self._has_run else now
        wanted = {kind: now[kind] | start[kind] | switched.get(kind, {}) for kind in now}
        for name, parameter in self.named_parameters().items():
            if parameter.requires_grad != wanted["requires_grad"][name]:
                parameter.requires_grad_(not parameter.requires_grad)
        modules = self.unwrapped.named_modules()
        set_modes([(module, wanted["training"][plain_name(name)]) for name, module in modules])


class ModelSlot:
    """The model in use, which a user can replace. Parts hold this, and so see the replacement."""

    current: Model
    """Absent until `create_model` has returned."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._earlier: Model | None = None

    @property
    def is_filled(self) -> bool:
        return hasattr(self, "current")

    def replace(self, module: nn.Module, device: torch.device) -> None:
        """The one before is kept, since a callback may swap another in just to evaluate it."""
        known = [
            m
            for m in (self.current, self._earlier)
            if m and m.unwrapped is without_compilation(module)
        ]
        model = known[0] if known else self.current.successor(module.to(device), self._ranks)
        model.module = module
        if model is not self.current:
            self.current, self._earlier = model, self.current
