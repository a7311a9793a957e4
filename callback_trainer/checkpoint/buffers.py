"""Buffers that training resizes, such as queues and quantisation observers."""

import torch
from torch import nn

from .._compat.torch_modules import saved_buffers
from .format import Checkpoint
from .names import plain_modules
from .serialization import stored_shape

Layout = tuple[tuple[int, ...], torch.dtype]


class ResizedBuffers:
    """Tells a buffer that training has changed from one that belongs to another model."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._built = _layouts(model)
        self._replaced: set[str] = set()

    def names(self) -> list[str]:
        """The buffers that have appeared, gone, or changed size or dtype since the build."""
        built, now = self._built, _layouts(self._model)
        return sorted(self._replaced | {n for n in built | now if built.get(n) != now.get(n)})

    def to_replace(self, checkpoint: Checkpoint) -> set[str]:
        """Those that were resized, in the run that saved the checkpoint or in this one."""
        saved, modules = checkpoint.shared["model"], plain_modules(self._model)
        there = checkpoint.shared.get("resized")
        if there is None:  # version 1 does not say, so it may be any
            there = [
                name
                for name, layout in _layouts(self._model).items()
                if name in saved
                and (layout is None or layout[0] != stored_shape(saved[name], checkpoint.shape))
            ]
        return {name for name in [*there, *self.names()] if name.rpartition(".")[0] in modules}

    def replace(self, checkpoint: Checkpoint, device: torch.device) -> None:
        saved, modules = checkpoint.shared["model"], plain_modules(self._model)
        self._replaced = self.to_replace(checkpoint)
        for name in sorted(self._replaced):
            path, _, attribute = name.rpartition(".")
            module = modules[path]
            if name in saved:
                present = saved_buffers(module).get(attribute)
                place = device if present is None else present.device
                module.register_buffer(attribute, checkpoint.load(saved[name], device).to(place))
            elif name in self._built:
                module.register_buffer(attribute, None)
            elif attribute in saved_buffers(module):
                delattr(module, attribute)


def _layouts(model: nn.Module) -> dict[str, Layout | None]:
    """The shape and dtype of each buffer that belongs in a checkpoint, and `None` for one unset."""
    return {
        f"{path}.{name}".removeprefix("."): None if b is None else (tuple(b.shape), b.dtype)
        for path, module in plain_modules(model).items()
        for name, b in saved_buffers(module).items()
    }
