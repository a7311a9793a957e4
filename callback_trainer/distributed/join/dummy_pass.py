"""Dummy passes, by which a rank takes part in the collectives of the others' passes."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...errors import TrainingError
from ...randomness import preserved_randomness, random_state, set_random_state
from ...tensors import map_tensors
from .sync_batch_norm import EQUAL_BATCHES, has_sync_batch_norm


class ModelCall(NamedTuple):
    """A call of the model, in a form that can be sent to another rank."""

    inputs: Any
    grad_enabled: bool
    autocast_enabled: bool
    autocast_dtype: torch.dtype
    generators: dict[str, Any]

    @classmethod
    def now(cls, inputs: Any, device: torch.device) -> "ModelCall":
        return cls(
            map_tensors(lambda t: t.detach().cpu() if isinstance(t, Tensor) else t, inputs),
            torch.is_grad_enabled(),
            torch.is_autocast_enabled(device.type),
            torch.get_autocast_dtype(device.type),
            random_state(device),
        )


class DummyPasses:
    """The dummy passes of one model.

    No gradient, buffer or generator changes, and no user code but the model's runs.
    """

    def __init__(self, model: nn.Module, units: Sequence[nn.Module], device: torch.device) -> None:
        self._model, self._device = model, device
        self._gathered: dict[int, Tensor] = {}
        self.is_running = False
        for unit in units:
            self._note_gathered_parameters(unit)

    def _note_gathered_parameters(self, unit: nn.Module) -> None:
        """FSDP shows them only during a pass, and uses the same objects in every pass."""

        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def note(module: nn.Module, args: Any) -> None:
            self._gathered.update({id(p): p for p in module.parameters()})
            hook.remove()

        hook = unit.register_forward_pre_hook(note)

    def forward(self, call: ModelCall) -> None:
        args, kwargs = map_tensors(lambda item: item.to(self._device), call.inputs)
        with (
            self._leaving_no_trace(),
            torch.set_grad_enabled(call.grad_enabled),
            torch.autocast(self._device.type, call.autocast_dtype, enabled=call.autocast_enabled),
        ):
            set_random_state(call.generators, self._device)  # a tensor group shares its dropout
            self._model(*args, **kwargs)

    def backward(self, outputs: Sequence[Tensor]) -> None:
        if (zero := zero_from(outputs)) is None:
            return
        with self._leaving_no_trace(), contextlib.ExitStack() as hooks:
            for parameter in self._gathered.values():
                if parameter.requires_grad:  # zero times a NaN activation is still NaN
                    hooks.enter_context(parameter.register_hook(torch.zeros_like))
            zero.backward()

    @contextlib.contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        if has_sync_batch_norm(self._model, training=True):
            raise TrainingError(f"A process has no batch to train on. {EQUAL_BATCHES}")
        buffers = [
            (module, name, buffer)
            for module in self._model.modules()
            for name, buffer in module.named_buffers(recurse=False)
        ]
        for module, name, buffer in buffers:
            setattr(module, name, buffer.clone())
        self.is_running = True
        try:
            with preserved_randomness(self._device):
                yield
        finally:
            self.is_running = False
            for module, name, buffer in buffers:
                setattr(module, name, buffer)


def zero_from(outputs: Sequence[Tensor]) -> Tensor | None:
    """A zero that depends on the outputs, whatever their values."""
    with torch.enable_grad():
        return _Zero.apply(*outputs) if outputs else None  # type: ignore[no-untyped-call]


class _Zero(torch.autograd.Function):
    """A zero whose gradients are zeros, even if its inputs are NaN."""

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        ctx.layouts = [(tensor.shape, tensor.dtype) for tensor in inputs]
        return inputs[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, ...]:
        return tuple(grads[0].new_zeros(shape, dtype=dtype) for shape, dtype in ctx.layouts)
