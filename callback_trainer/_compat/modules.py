"""The tables in which a torch module keeps its tensors and children."""

import copy
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn


def copy_module(
    module: nn.Module,
    child: Callable[[str, nn.Module], nn.Module],
    tensor: Callable[[Tensor], Tensor] = lambda same: same,
) -> Any:
    """A module of the same class, whose children and own tensors are what the functions return.

    `copy.deepcopy` would copy every weight, and refuses a sharded model.
    """
    twin: Any = object.__new__(class_before_sharding(module))
    for name, value in vars(module).items():
        vars(twin)[name] = copy.copy(value) if isinstance(value, list | dict | set) else value
    for table in (twin._parameters, twin._buffers):
        table.update({name: tensor(old) for name, old in table.items() if old is not None})
    children = twin._modules
    children.update({name: child(name, old) for name, old in children.items() if old is not None})
    return twin


def class_before_sharding(module: nn.Module) -> Any:
    """FSDP gives a module a class of its own, which derives from the real one."""
    classes = type(module).__mro__
    return next(cls for cls in classes if not cls.__module__.startswith("torch.distributed.fsdp"))
