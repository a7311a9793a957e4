"""Averaging gradients during the backward pass, through `DistributedDataParallel`.

That class is given a bare list of the parameters, and its reducer is armed once the loss is known.
The model is never wrapped, so it keeps its methods, and a loss may call it in any way.
"""

import itertools
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from ..._compat.distributed import Reducer, has_reducer, leaf_nodes, may_give_sparse_gradients
from ...errors import TrainingError
from ..comm import checksum

_KEPT = 2
"""Reducers for so many sets of parameters, as for a GAN's two. Each holds a copy of its set."""


class Overlap:
    """The reducers of one model, each for the parameters that some loss reaches.

    For each backward pass call `plan`, then `arm` if all ranks' plans agree, and then `finish`.
    """

    def __init__(self, group: Any = None) -> None:
        self._group = group
        # By the parameters' nodes in the graph, to which a reducer's hooks are tied. A parameter
        # that has been to another device or dtype and back has a new one.
        self._reducers: dict[tuple[Any, ...], Reducer] = {}
        self._is_possible = has_reducer()
        self._nodes: tuple[Any, ...] = ()
        self._unreached: list[Tensor] = []
        self._at_work = False

    @property
    def holds_buckets(self) -> bool:
        return bool(self._reducers)

    def plan(self, loss: Tensor, parameters: Sequence[Tensor]) -> int:
        """A positive number for the parameters that the loss reaches, or 0 if DDP cannot serve."""
        if not self._is_possible:
            return 0
        nodes = _graph(loss)
        leaves = {id(n.variable): n for n in leaf_nodes(nodes)}
        reached = [p.requires_grad and id(p) in leaves for p in parameters]
        self._nodes = tuple(leaves[id(p)] for p in itertools.compress(parameters, reached))
        self._unreached = [p for p in parameters if p.requires_grad and id(p) not in leaves]
        if (
            not self._nodes
            or any(p.grad is not None for p in self._unreached)
            or any(p.is_sparse or (p.grad is not None and p.grad.is_sparse) for p in parameters)
            or len({node.variable.device for node in self._nodes}) > 1
            or may_give_sparse_gradients(nodes)
            or _may_nest_backward(nodes, some_unreached=bool(self._unreached))
        ):
            return 0
        return 1 + checksum(bytes(reached))

    def arm(self) -> None:
        """The next backward pass averages the planned gradients over the ranks."""
        if self._at_work:  # the last pass raised an error, and its reducer still waits
            self._reducers.popitem()[1].remove()
        reducer = self._reducers.pop(self._nodes, None) or Reducer(
            [n.variable for n in self._nodes], self._group
        )
        self._reducers[self._nodes], self._at_work = reducer, True
        if len(self._reducers) > _KEPT:
            self._reducers.pop(next(iter(self._reducers))).remove()
        reducer.arm()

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


def _may_nest_backward(nodes: set[Any], some_unreached: bool) -> bool:
    """A custom function may run a backward pass of its own, as reentrant checkpoints do.

    That one can reach parameters which the graph does not show, or reach one a second time.
    """
    custom = [kind for kind in set(map(type, nodes)) if issubclass(kind, BackwardCFunction)]
    return any(some_unreached or "checkpoint" in kind.__name__.lower() for kind in custom)
