"""Moving a wrapped method to another class than the one in which it was written."""

import functools
import inspect
from types import CellType, FunctionType
from typing import Any

from .wrapper import wrap, wrapping_of


def adopt_methods(cls: type) -> None:
    """Make `super()` work in the wrapped methods of a class that was made again, to add slots.

    attrs does that for a class's other methods, but does not look under a wrapper.
    """
    for name, method in list(vars(cls).items()):
        wrapping = wrapping_of(method)
        written = inspect.unwrap(method) if wrapping and not wrapping.relays else None
        if inspect.isfunction(written) and "__class__" in written.__code__.co_freevars:
            home = _cells_of(written)["__class__"].cell_contents
            if home not in cls.__mro__ and home.__name__ == cls.__name__:
                setattr(cls, name, moved_to(cls, method))


def moved_to(cls: type, method: Any, namespace: dict[str, Any] | None = None) -> Any:
    """A copy of a method and of its decorators, whose `super()` starts from `cls`."""
    if not inspect.isfunction(method):
        return method
    under = vars(method).get("__wrapped__")
    moved_under = moved_to(cls, under)
    moved: Any
    if wrapping := wrapping_of(method):
        moved = wrap(moved_under, method.__name__, wrapping.form)
    else:
        cells = _cells_of(method)
        for name, cell in cells.items():
            if name == "__class__":
                cells[name] = CellType(cls)
            elif under is not None and cell != CellType() and cell.cell_contents is under:
                cells[name] = CellType(moved_under)
        namespace = namespace or method.__globals__
        moved = FunctionType(
            method.__code__, namespace, None, method.__defaults__, (*cells.values(),)
        )
        moved.__kwdefaults__ = method.__kwdefaults__
        for name in functools.WRAPPER_ASSIGNMENTS:
            setattr(moved, name, getattr(method, name))
        if under is not None:
            moved.__wrapped__ = moved_under
    moved.__dict__ = vars(method) | vars(moved)
    return moved


def _cells_of(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
