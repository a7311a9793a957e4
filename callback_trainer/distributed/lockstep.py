"""Stand-in passes, for a sharded model that no rank can run alone.

Before each forward or backward pass the ranks meet. One that has come to the meeting for
anything else, because it skipped a batch or has none, runs a pass of no effect, and meets
again. It borrows the inputs of a rank that has some, so no user code but the model's runs.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..randomness import preserved_randomness
from ..tensors import map_tensors
from .ranks import Ranks, Rows, place_tag

FORWARD, BACKWARD = "a forward pass", "a backward pass"


class Lockstep:
    def __init__(
        self,
        model: nn.Module,
        units: Sequence[Any],
        ranks: Ranks,
        device: torch.device,
        make_room: Callable[[float], None],
    ) -> None:
        self._model, self._ranks, self._device = model, ranks, device
        self._outputs: list[Tensor] = []  # of the passes that no backward pass has followed
        self._inputs: Any = None
        self._standing_in = False
        self._reducer = _MutableReducer()
        self._make_room = make_room
        for unit in units:
            unit.set_custom_reduce_scatter(self._reducer)
        before, after = map(torch.compiler.disable, (self._before_forward, self._after_forward))
        model.register_forward_pre_hook(before, with_kwargs=True, prepend=True)
        model.register_forward_hook(after)
        ranks.mediator = self._meet

    def _before_forward(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        if not self._standing_in:
            self._inputs = args, kwargs
            self._meet(FORWARD, ())
            self._inputs = None

    def _after_forward(self, model: nn.Module, args: Any, output: Any) -> None:
        def keep(item: Any) -> Any:
            if isinstance(item, Tensor) and item.requires_grad:
                self._outputs.append(item)
            return item

        map_tensors(keep, output)

    def forget_outputs(self) -> None:
        self._outputs = []

    def join_backward(self, weight: float) -> Tensor | None:
        """Wait for the others. Returns a zero to add to the loss, if some are standing in."""
        rows = self._meet(BACKWARD, [weight])
        if not weight:
            self._stand_in_backward()
            return None
        all_real = all(row[0] == place_tag(BACKWARD) and row[1] for row in rows)
        # Ranks must pass through the same blocks, and a stand-in cannot know the loss.
        link = None if all_real else self._link()
        self._outputs = []
        return link

    def _meet(self, place: str, values: Sequence[float]) -> Rows:
        while True:
            rows = self._ranks.meet(place, values)
            forward = [rank for rank, row in enumerate(rows) if row[0] == place_tag(FORWARD)]
            backward = [row[1] for row in rows if row[0] == place_tag(BACKWARD)]
            if forward:
                borrowed = self._share_inputs(forward[0]) if len(forward) < len(rows) else ()
                if place == FORWARD:
                    return rows
                self._stand_in_forward(*borrowed)
            elif backward:
                # FSDP adds the ranks' gradients at once, so they need one reference weight.
                self._make_room(max(backward))
                if place == BACKWARD:
                    return rows
                self._stand_in_backward()
            else:
                return rows

    def _share_inputs(self, lender: int) -> Any:
        parcel: list[Any] = [None]
        if self._ranks.rank == lender:
            kind = self._device.type
            autocast = torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)
            inputs = map_tensors(
                lambda t: t.detach().cpu() if isinstance(t, Tensor) else t, self._inputs
            )
            parcel = [(inputs, torch.is_grad_enabled(), *autocast)]
        dist.broadcast_object_list(parcel, lender, group=self._ranks.group)
        return parcel[0]

    def _stand_in_forward(
        self, inputs: Any, grad: bool, autocast: bool, dtype: torch.dtype
    ) -> None:
        args, kwargs = map_tensors(lambda item: item.to(self._device), inputs)
        with (
            self._leaving_no_trace(),
            torch.set_grad_enabled(grad),
            torch.autocast(self._device.type, dtype, enabled=autocast),
        ):
            self._model(*args, **kwargs)

    def _stand_in_backward(self) -> None:
        link, self._outputs = self._link(), []
        if link is not None:
            self._reducer.muted = True
            try:
                with self._leaving_no_trace():
                    link.backward()
            finally:
                self._reducer.muted = False

    def _link(self) -> Tensor | None:
        with torch.enable_grad():
            return _Zero.apply(*self._outputs) if self._outputs else None  # type: ignore[no-untyped-call]

    @contextlib.contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        buffers = [
            (module, name, buffer)
            for module in self._model.modules()
            for name, buffer in module.named_buffers(recurse=False)
        ]
        for module, name, buffer in buffers:
            setattr(module, name, buffer.clone())
        self._standing_in = True
        try:
            with preserved_randomness(self._device):
                yield
        finally:
            self._standing_in = False
            for module, name, buffer in buffers:
                setattr(module, name, buffer)


class _Zero(torch.autograd.Function):
    """A zero that depends on its inputs, whatever their values."""

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        ctx.layouts = [(tensor.shape, tensor.dtype) for tensor in inputs]
        return inputs[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, ...]:
        return tuple(grads[0].new_zeros(shape, dtype=dtype) for shape, dtype in ctx.layouts)


class _MutableReducer:
    """FSDP's reduce-scatter, which can send zeros: zero times a NaN activation is still NaN."""

    muted = False

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: Any,
        op: Any,
        async_op: bool = False,
    ) -> Any:
        if self.muted:
            input_tensor.zero_()
        reduce = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        return reduce(output_tensor, input_tensor, op=op, group=group, async_op=async_op)
