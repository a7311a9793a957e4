"""What it takes to watch operators and the backward pass from outside."""

import contextlib
from typing import Any

from torch import Tensor

from . import find, require, unsupported

_PURPOSE = "PrecisionChecker"
_DISPATCH_MODE = "torch.utils._python_dispatch:TorchDispatchMode"


class _NoDispatchMode:
    """Takes the place of a missing base class, and fails only when operators are to be watched."""

    def __enter__(self) -> None:
        raise unsupported("torch", _DISPATCH_MODE, _PURPOSE)

    def __exit__(self, *error: object) -> None:
        pass


DispatchMode: Any = find(_DISPATCH_MODE) or _NoDispatchMode


def base_of(tensor: Tensor) -> Tensor | None:
    """The tensor of which this one is a view."""
    return getattr(tensor, "_base", None)


def will_run(node: Any) -> bool:
    """Whether the backward pass under way reaches this node."""
    return bool(require("torch:_C._will_engine_execute_node", _PURPOSE)(node))


def running_node() -> Any:
    """The node whose backward function is under way, or `None`."""
    return require("torch:_C._current_autograd_node", _PURPOSE)()


def without_subclass_hooks() -> contextlib.AbstractContextManager[Any]:
    """Inside the block, a subclass of `Tensor` does not hear what is done to it."""
    return (find("torch:_C.DisableTorchFunctionSubclass") or contextlib.nullcontext)()


def hook_tables(tensor: Tensor) -> list[dict[int, Any]]:
    """The dicts in which a tensor keeps the hooks on its gradient."""
    names = "_backward_hooks", "_post_accumulate_grad_hooks"
    return [table for name in names if (table := getattr(tensor, name, None)) is not None]
