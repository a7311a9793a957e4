"""Watching the tensors that pass through modules and operators, without changing the graph.

Gradients are seen through hooks on tensors and on graph nodes. Module backward hooks would
insert nodes, which refuses in-place modules and changes the order in which gradients add up.
"""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.utils.module_tracker import ModuleTracker

from .._compat import autograd
from .._compat.torch_optim import version_of
from ..checkpoint.names import plain_name

ROOT = "(model)"
_MODULE = "callback_trainer.module"
_tracker = ModuleTracker()


class Site(NamedTuple):
    """Where in a pass a tensor was seen."""

    module: str
    name: str
    call: int
    direction: str
    slot: str


Emit = Callable[[Site, Tensor], None]


def tensors_in(value: Any, path: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield path, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from tensors_in(item, f"{path}.{key}")
    elif isinstance(value, tuple | list):
        for index, item in enumerate(value):
            yield from tensors_in(item, f"{path}.{index}")
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from tensors_in(
            {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}, path
        )


def _reshaped_base(tensor: Tensor) -> Tensor | None:
    """Changing a view in place drops its node from the graph, and goes through its base's."""
    base = autograd.base_of(tensor)
    if base is None or base.grad_fn is None or base.numel() != tensor.numel():
        return None
    return base if base.is_contiguous() and tensor.is_contiguous() else None


def _edge(tensor: Tensor) -> tuple[Any, int]:
    edge = get_gradient_edge(tensor)
    return edge.node, edge.output_nr


class _Input:
    """Sums the gradient that one module, and nothing else, sends to one of its inputs."""

    def __init__(self, slot: str, tensor: Tensor) -> None:
        self.slot, self.shape = slot, tensor.shape
        self._tensor, self._changes = tensor, version_of(tensor)
        base = _reshaped_base(tensor)
        self._edges = [_edge(tensor), *([] if base is None else [_edge(base)])]
        self.senders: list[Any] = []
        self._arrived: set[int] = set()
        self._sum: Tensor | None = None

    def take_edges(self) -> list[tuple[Any, int]]:
        edges = self._edges if version_of(self._tensor) != self._changes else self._edges[:1]
        del self._tensor, self._edges
        return edges

    def receive(self, sender: int, gradient: Tensor | None) -> Tensor | None:
        """The whole gradient, once the last part has come."""
        if gradient is not None:
            gradient = gradient.detach().reshape(self.shape)
            self._sum = gradient if self._sum is None else self._sum + gradient
        self._arrived.add(sender)
        awaited = (node for n, node in enumerate(self.senders) if n not in self._arrived)
        # A node that leads only to an output which nobody used does not run.
        if any(map(autograd.will_run, awaited)):
            return None
        whole, self._sum, self._arrived = self._sum, None, set()
        return whole


class Observer(autograd.DispatchMode):  # type: ignore[misc]
    """Hooks modules from `attach` to `detach`. As a context manager it sees operators too."""

    def __init__(self, emit: Emit) -> None:
        super().__init__()
        self._emit = emit
        self.names: dict[nn.Module, str] = {}
        self.running: list[tuple[str, int, list[_Input]]] = []
        self._hooks: list[Any] = []
        self._hooked_parameters: set[int] = set()
        self._calls: collections.Counter[Any] = collections.Counter()
        self._calls_without_graph: dict[str, list[int]] = collections.defaultdict(list)
        self.paused = False

    def attach(self, model: nn.Module, prefix: str = "") -> None:
        for name, module in model.named_modules(prefix=prefix):
            if module not in self.names:
                self.names[module] = plain_name(name) or ROOT
                self._hooks += [
                    module.register_forward_pre_hook(self._enter, with_kwargs=True),
                    module.register_forward_hook(self._leave, always_call=True),
                ]

    def attach_to_whatever_runs(self) -> None:
        def discover(module: nn.Module, args: Any) -> None:
            if module not in self.names and not self.running:
                self.attach(
                    module, f"{type(module).__name__}#{len(self.names)}" if self.names else ""
                )
                self._enter(module, args, {})  # this call has already listed its pre-hooks

        self._hooks.append(nn.modules.module.register_module_forward_pre_hook(discover))

    def detach(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._hooks, self.names, self.running = [], {}, []
        self._hooked_parameters.clear()

    def restart_counts(self) -> None:
        self._calls.clear()
        self._calls_without_graph.clear()

    def _count(self, *key: str) -> int:
        self._calls[key] += 1
        return self._calls[key] - 1

    @contextlib.contextmanager
    def _unseen(self) -> Iterator[None]:
        before, self.paused = self.paused, True
        try:
            with autograd.without_subclass_hooks():  # a tensor may note what is done to it
                yield
        finally:
            self.paused = before

    def _see(self, place: Site, tensor: Tensor | None) -> None:
        if tensor is not None and not self.paused:
            with self._unseen():
                self._emit(place, tensor)

    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        name, inputs = (
            self.names[module],
            [*tensors_in(args, "input"), *tensors_in(kwargs, "input")],
        )
        # Activation checkpointing runs a module again in the backward pass: not a new call.
        if again := _tracker.is_bw:
            call = (self._calls_without_graph[name] or [0]).pop()
        else:
            call = self._count(name)
            if not torch.is_grad_enabled():
                self._calls_without_graph[name].append(call)
        with self._unseen():
            wanted = [
                _Input(slot, t) for slot, t in inputs if t.requires_grad and torch.is_grad_enabled()
            ]
        self.running.append((name, call, wanted))
        for slot, tensor in () if again else inputs:
            self._see(Site(name, name, call, "forward", slot), tensor)
        for short_name, parameter in module.named_parameters(recurse=False):
            self._watch_parameter(name, short_name, parameter)

    def _watch_parameter(self, module: str, short_name: str, parameter: Tensor) -> None:
        name = short_name if module == ROOT else f"{module}.{short_name}"

        def seen(gradient: Tensor) -> None:
            self._see(Site(module, name, self._count(name, "grad"), "backward", "grad"), gradient)

        if parameter.requires_grad and id(parameter) not in self._hooked_parameters:
            self._hooked_parameters.add(id(parameter))
            self._hooks.append(parameter.register_hook(seen))

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if not self.running or self.running[-1][0] != self.names.get(module):
            return  # an earlier pre-hook raised
        name, call, inputs = self.running.pop()
        outputs = list(tensors_in(output, "output"))
        for slot, tensor in outputs:
            if not _tracker.is_bw:
                self._see(Site(name, name, call, "forward", slot), tensor)
            if tensor.requires_grad and torch.is_grad_enabled():
                self._watch_output(Site(name, name, call, "backward", f"grad_{slot}"), tensor)
        self._watch_inputs(name, call, inputs, [tensor.grad_fn for _, tensor in outputs])

    def _watch_output(self, place: Site, tensor: Tensor) -> None:
        shape, base, reached = tensor.shape, _reshaped_base(tensor), []

        def direct(gradient: Tensor) -> None:
            reached.append(True)
            self._see(place, gradient)

        def through_base(gradient: Tensor | None) -> None:
            if not reached and gradient is not None:
                with self._unseen():
                    gradient = gradient.reshape(shape)
                self._see(place, gradient)

        self._hooks.append(tensor.register_hook(direct))
        if base is not None:
            self._hooks.append(base.register_hook(through_base))

    def _watch_inputs(self, name: str, call: int, inputs: list[_Input], pending: list[Any]) -> None:
        """Walk this call's part of the graph, to the nodes that send gradients to its inputs."""
        targets = {edge: item for item in reversed(inputs) for edge in item.take_edges()}
        visited = {node for node, _ in targets}
        while pending:
            node = pending.pop()
            if node is None or node in visited:
                continue
            visited.add(node)
            node.metadata.setdefault(_MODULE, name)
            for index, edge in enumerate(node.next_functions):
                pending.append(edge[0])
                if edge in targets:
                    item = targets[edge]
                    item.senders.append(node)
                    place = Site(name, name, call, "backward", f"grad_{item.slot}")
                    self._hooks.append(
                        node.register_hook(
                            functools.partial(self._sent, place, item, len(item.senders) - 1, index)
                        )
                    )

    def _sent(
        self, place: Site, item: _Input, sender: int, index: int, gradients: Any, _: Any
    ) -> None:
        with self._unseen():
            whole = item.receive(sender, gradients[index])
        self._see(place, whole)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(hasattr(cls, "device_mesh") for cls in types):
            return NotImplemented  # a sharded tensor comes back as operators on its shard
        result = func(*args, **(kwargs or {}))
        operator = str(func)
        # Views add no values, and those of `empty` are whatever was in memory.
        if self.paused or func.is_view or "empty" in operator or not operator.startswith("aten."):
            return result
        node = autograd.running_node()
        module = self.running[-1][0] if self.running else node and node.metadata.get(_MODULE)
        name, direction = f"{module or ''}:{operator}", "backward" if _tracker.is_bw else "forward"
        call = self._count(name, direction)
        for slot, tensor in tensors_in(result, "output"):
            self._see(Site(module or "", name, call, direction, slot), tensor)
        return result
