"""Parameters whose values stay in their files until they are needed."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

_NEEDING_NO_VALUES = {
    *(
        getattr(Tensor, name).__get__
        for name in (
            *("shape", "ndim", "dtype", "device", "layout", "nbytes", "requires_grad", "grad"),
            *("is_cpu", "is_cuda", "is_meta", "is_sparse", "is_leaf", "grad_fn"),
        )
    ),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.element_size, Tensor.__len__),
    *(Tensor.is_floating_point, Tensor.is_complex, torch.is_floating_point),
    *(Tensor.requires_grad_, Tensor.requires_grad.__set__),  # type: ignore[attr-defined]
}


class StoredParameter(nn.Parameter):
    """A parameter whose values are read from their file when anything first touches them.

    So code that edits a model before it is placed stays right, and costs only the memory of what
    it touches. Of a parameter that nothing has touched, each process reads its own shard alone.
    """

    read: Callable[[], Tensor]
    """The whole value in any dtype, best as a mapping of the file, of which slices are cheap."""

    @classmethod
    def like(cls, parameter: Tensor, read: Callable[[], Tensor]) -> "StoredParameter":
        hollow = torch.zeros((), dtype=parameter.dtype, device="cpu").expand(parameter.shape)
        stored = cls(hollow, parameter.requires_grad)
        stored.read = read
        return stored

    def materialize(self) -> None:
        values = self.read()
        del self.read
        self.__class__ = nn.Parameter  # type: ignore[assignment]
        self.data = values.to(self.dtype, copy=True)

    def __deepcopy__(self, memo: dict[int, Any]) -> "StoredParameter":
        return memo.setdefault(id(self), self.like(self, self.read))  # type: ignore[no-any-return]

    def __reduce_ex__(self, protocol: Any) -> Any:
        self.materialize()
        return self.__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func not in _NEEDING_NO_VALUES:
            for item in _leaves((args, kwargs)):
                if type(item) is cls:
                    item.materialize()
        return super().__torch_function__(func, types, args, kwargs or {})  # type: ignore[no-untyped-call]


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    else:
        yield value


def replace_parameters(model: nn.Module, replace: Callable[[nn.Parameter], nn.Parameter]) -> None:
    """Tied parameters stay tied."""
    replacements = {id(old): (old, replace(old)) for old in model.parameters()}
    for module in model.modules():
        for name, old in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if (new := replacements[id(old)][1]) is not old:
                setattr(module, name, new)
