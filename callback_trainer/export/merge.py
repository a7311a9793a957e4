"""Merging adapters into a model's weights. The arithmetic is peft's."""

import copy
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._compat.modules import copy_module
from .._compat.pretrained import declared_ties, is_adapter_layer
from ..checkpoint.model_state import model_state
from ..checkpoint.names import plain_name
from ..config.errors import ConfigError
from ..distributed.comm import Ranks
from ..distributed.dtensor import whole_in_slices
from .tensors import base_model, dense_tensors, hollow, whole_on_main


def merge_adapters(model: Any) -> Any:
    """The plain model inside a peft model, with the adapters added to its weights in place.

    Weights that are narrower than float32 are refused, since they would round the tuning away.
    """
    if any(weight.element_size() < 4 for weight in model.parameters()):
        raise ConfigError(
            "Merging these adapters into 16-bit or quantised weights would round the tuning away. "
            "Load the model with `dtype: float32`, or go on training the same adapters: add LoRA "
            "without settings."
        )
    merged = model.merge_and_unload()
    merged.has_merged_adapters = True  # so it is no longer the model that its name says
    return merged.requires_grad_()


class PlainModel:
    """A model as an export of all its weights holds it: without adapters, and in one dtype.

    Adapters are merged one layer at a time, on the main process and in copies, so the model in
    training stays as it is. Every rank must read the same weights in the same order.
    """

    def __init__(self, model: Any, merge: bool, dtype: torch.dtype | None, ranks: Ranks) -> None:
        self._ranks = ranks
        self._adapted: dict[str, nn.Module] = {}
        self._latest: tuple[str, dict[str, Tensor]] | None = None
        self.dtype = dtype
        """Of the floating-point parameters. `None` leaves each as it is."""
        if merge:
            self.module = self._without_adapters(base_model(model), "")
            vars(self.module).pop("peft_config", None)
            narrow = (w.is_floating_point() and w.element_size() < 4 for w in model.parameters())
            self.dtype = dtype or (torch.float32 if any(narrow) else None)
        else:
            self.module = copy_module(model, lambda _, child: child)
        if hasattr(self.module, "save_pretrained") and "config" in vars(self.module):
            self.module.config = copy.deepcopy(self.module.config)  # saving changes it
        self.state = dense_tensors(model_state(self.module))
        """The model's own tensors. Those of layers with adapters are on the meta device."""

    def _without_adapters(self, module: nn.Module, path: str) -> Any:
        if is_adapter_layer(module):
            self._adapted[plain_name(path)] = module
            return _merged(_converted(module, lambda tensor: _widened(hollow(tensor))))
        return copy_module(
            module, lambda name, child: self._without_adapters(child, f"{path}{name}.")
        )

    def settle_ties(self) -> None:
        """The head and the embedding stay one weight, unless an adapter made them differ."""
        for name, first in declared_ties(self.module).items():
            if not (self._layer_of(name) or self._layer_of(first)):
                continue
            pair = self.whole(name), self.whole(first)
            if self._ranks.any("tied weights", self._ranks.is_main and torch.equal(*pair)):
                self.state[name] = self.state[first]
            else:
                for config in (self.module.config, self.module.config.get_text_config()):
                    config.tie_word_embeddings = False

    def outline(self, name: str) -> Tensor:
        """The shape and dtype with which a weight is written, on the meta device."""
        value = self.state[name]
        is_cast = self.dtype and isinstance(value, nn.Parameter) and value.is_floating_point()
        return hollow(value, self.dtype if is_cast else None)

    def slices(self, name: str) -> Iterator[Tensor]:
        """A weight's values, some rows at a time. Only the main process gets them for sure."""
        dtype, layer = self.outline(name).dtype, self._layer_of(name)
        if layer is None:
            yield from (rows.to(dtype) for rows in whole_in_slices(self.state[name]))
            return
        if self._latest is None or self._latest[0] != layer:
            self._latest = None  # frees the last layer before the next is gathered
            self._latest = layer, model_state(self._merged_layer(self._adapted[layer]))
        yield self._latest[1][name.removeprefix(layer)].detach().to(dtype)

    def whole(self, name: str) -> Tensor:
        """On the CPU of the main process. The others get the outline."""
        kept = [rows.cpu() for rows in self.slices(name) if self._ranks.is_main]
        if not self._ranks.is_main:
            return self.outline(name)
        return kept[0] if len(kept) == 1 else torch.cat(kept)

    def gathered(self) -> Any:
        """A copy of the module that holds all its weights, for a `save_pretrained` of its own."""
        names = {id(value): name for name, value in self.state.items()}
        unique = {key: self.whole(name) for key, name in names.items()}
        own = model_state(self.module).items()  # a merged tie is still two tensors there
        wholes = {id(t): unique[id(self.state[name])] for name, t in own if name in self.state}
        return _converted(self.module, lambda tensor: wholes.get(id(tensor), tensor))

    def _layer_of(self, name: str) -> str | None:
        return next((layer for layer in self._adapted if name.startswith(layer)), None)

    def _merged_layer(self, layer: nn.Module) -> nn.Module:
        return _merged(_converted(layer, lambda t: _widened(whole_on_main(t, self._ranks))))


def _widened(tensor: Tensor) -> Tensor:
    """A copy, since peft merges in place."""
    is_narrow = tensor.is_floating_point() and tensor.element_size() < 4
    return tensor.to(torch.float32 if is_narrow else tensor.dtype, copy=True)


def _converted(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> Any:
    def in_place_of(old: Tensor) -> Tensor:
        new = convert(old)
        return nn.Parameter(new, requires_grad=False) if isinstance(old, nn.Parameter) else new

    return copy_module(module, lambda _, child: _converted(child, convert), in_place_of)


@torch.no_grad()
def _merged(layer: Any) -> nn.Module:
    """The plain layer that stands for one of peft's, which it uses up."""
    inner = dict(layer.named_children()).get("base_layer")
    if inner is not None and is_adapter_layer(inner):
        layer.base_layer = _merged(inner)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "All adapters are already merged")
        if hasattr(type(layer), "unload_and_optionally_merge_module"):
            plain = layer.unload_and_optionally_merge_module(True, False, None)
        else:
            layer.merge()
            plain = layer.get_base_layer()
    return plain  # type: ignore[no-any-return]
