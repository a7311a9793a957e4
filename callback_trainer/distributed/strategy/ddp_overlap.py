"""Averaging gradients during the backward pass, through `DistributedDataParallel`.

That class is given a bare list of the parameters, and its reducer is armed once the loss is known.
The model is never wrapped, so it keeps its methods, and a loss may call it in any way.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from ...errors import TrainingError
from ..comm import checksum

_KEPT = 2
"""Reducers for so many sets of parameters, as for a GAN's two. Each holds a copy of its set."""
_LEAF = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]
_SPARSE_FLAGS = {
    "EmbeddingBackward0": "_saved_sparse",
    "EmbeddingBagBackward0": "_saved_sparse",
    "GatherBackward0": "_saved_sparse_grad",
}


class Overlap:
    """For each backward pass: `plan`; if all ranks' plans agree, `arm`; afterwards `finish`."""

    def __init__(self) -> None:
        # By the parameters' nodes in the graph, to which a reducer's hooks are tied. A parameter
        # that has been to another device or dtype and back has a new one.
        self._reducers: dict[tuple[Any, ...], Any] = {}
        self._nodes: tuple[Any, ...] = ()
        self._unreached: list[Tensor] = []
        self._at_work = False

    @property
    def holds_buckets(self) -> bool:
        return bool(self._reducers)

    def plan(self, loss: Tensor, parameters: Sequence[Tensor]) -> int:
        """A positive number for the parameters that the loss reaches, or 0 if DDP cannot serve."""
        nodes = _graph(loss)
        leaves = {id(n.variable): n for n in nodes if type(n) is _LEAF}
        reached = [p.requires_grad and id(p) in leaves for p in parameters]
        self._nodes = tuple(leaves[id(p)] for p in itertools.compress(parameters, reached))
        self._unreached = [p for p in parameters if p.requires_grad and id(p) not in leaves]
        if (
            not self._nodes
            or any(p.grad is not None for p in self._unreached)
            or any(p.is_sparse or (p.grad is not None and p.grad.is_sparse) for p in parameters)
            or len({node.variable.device for node in self._nodes}) > 1
            or _defeats_reducer(nodes, some_unreached=bool(self._unreached))
        ):
            return 0
        return 1 + checksum(bytes(reached))

    def arm(self) -> None:
        """The next backward pass averages the planned gradients over the ranks."""
        if self._at_work:  # the last pass raised an error, and its reducer still waits
            self._reducers.popitem()[1]._remove_autograd_hooks()
        ddp = self._reducers.pop(self._nodes, None) or self._build()
        self._reducers[self._nodes], self._at_work = ddp, True
        if len(self._reducers) > _KEPT:
            self._reducers.pop(next(iter(self._reducers)))._remove_autograd_hooks()
        # A gradient that lies in a bucket already, as in a new reducer, would be divided by the
        # number of ranks, and any other multiplied by the inverse. A resume needs the same bits.
        for parameter in (node.variable for node in self._nodes):
            if parameter.grad is not None and parameter.grad._is_view():
                parameter.grad = parameter.grad.clone()
        ddp.reducer.prepare_for_backward([])

    def _build(self) -> Any:
        held = nn.ParameterList(node.variable for node in reversed(self._nodes))
        ddp = nn.parallel.DistributedDataParallel(
            held, init_sync=False, gradient_as_bucket_view=True
        )
        # DDP would regroup its buckets after the first pass, so a resumed run would add in
        # another order than an unbroken one. It does so only once: now, last parameters first.
        ddp.reducer._push_all_rebuilt_params()
        ddp.reducer._rebuild_buckets()
        return ddp

    def finish(self) -> None:
        self._at_work = False
        if any(parameter.grad is not None for parameter in self._unreached):
            raise TrainingError(
                "A hook gave a gradient to a parameter that the loss does not depend on, too late "
                "to share it between processes. Set it in a post-backward callback."
            )


def _graph(loss: Tensor) -> set[Any]:
    waiting: list[Any] = [] if loss.grad_fn is None else [loss.grad_fn]
    seen = set(waiting)
    while waiting:
        for node, _ in waiting.pop().next_functions:
            if node is not None and node not in seen:
                seen.add(node)
                waiting.append(node)
    return seen


def _defeats_reducer(nodes: set[Any], some_unreached: bool) -> bool:
    """Sparse gradients do, and so does a backward pass inside the backward pass."""
    for kind in set(map(type, nodes)):
        if issubclass(kind, BackwardCFunction):
            if some_unreached or "checkpoint" in kind.__name__.lower():
                return True
        elif (flag := _SPARSE_FLAGS.get(kind.__name__)) and any(
            getattr(node, flag) for node in nodes if type(node) is kind
        ):
            return True
    return False
