"""Giving values to a model that was sharded while it had none."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..._compat.distributed import convert_tensors
from ...config.errors import ConfigError
from ...core.errors import first_few
from ..dtensor import local, region, split_along
from .lazy_parameters import StoredParameter, replace_parameters

Readers = dict[str, Callable[[], Tensor]]


def load_shards(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Copy each process's part of `weights` into a model that may be sharded.

    `weights` are whole tensors under some or all of the model's names. Give mapped files, as from
    `safetensors.torch.load_file` or `torch.load(mmap=True)`: then only those parts are read.
    """
    targets = model.state_dict(keep_vars=True)
    if unknown := [name for name in weights if name not in targets]:
        raise ConfigError(f"The model has no {unknown[0]}. Rename that weight, or leave it out.")
    for name in weights:
        _copy_own_part(name, targets[name], weights[name])


@torch.no_grad()
def _copy_own_part(name: str, target: Tensor, whole: Tensor) -> None:
    if whole.shape != target.shape:
        raise ConfigError(
            f"{name} has shape {tuple(whole.shape)} in the weights and {tuple(target.shape)} in "
            "the model. Build the model that the weights belong to."
        )
    if local(target).numel():
        local(target).copy_(whole[region(target)])


def named_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    return itertools.chain(model.named_parameters(), model.named_buffers())


def set_stored_aside(model: nn.Module) -> Readers:
    """Put stored parameters on the meta device, where sharding them reads nothing."""
    readers = {n: p.read for n, p in model.named_parameters() if isinstance(p, StoredParameter)}

    def hollow(parameter: nn.Parameter) -> nn.Parameter:
        if not isinstance(parameter, StoredParameter):
            return parameter
        empty = torch.empty(parameter.shape, dtype=parameter.dtype, device="meta")
        return nn.Parameter(empty, parameter.requires_grad)

    replace_parameters(model, hollow)
    return readers


def allocate(model: nn.Module, readers: Readers, device: torch.device) -> list[str]:
    """Give memory to what is on the meta device. Returns the names that still lack values."""
    empty = [name for name, tensor in named_tensors(model) if tensor.is_meta]
    if not empty:
        return []
    names = {name: id(p) for name, p in model.named_parameters(remove_duplicate=False)}
    # `to_empty` would discard the values of everything else, such as rotary tables.
    convert_tensors(model, lambda t: torch.empty_like(t, device=device) if t.is_meta else t)
    _tie_again(model, names)
    tensors = dict(named_tensors(model))
    for name in empty:
        if name in readers:
            _copy_own_part(name, tensors[name], readers[name]())
        else:
            local(tensors[name]).detach().fill_(_no_value(tensors[name].dtype))
    return [name for name in empty if name not in readers]


def _tie_again(model: nn.Module, identities: dict[str, int]) -> None:
    first_names: dict[int, str] = {}
    for name, identity in identities.items():
        if (first := first_names.setdefault(identity, name)) != name:
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, model.get_parameter(first))


def _no_value(dtype: torch.dtype) -> float:
    """A mark that shows later whether anything was written."""
    if dtype.is_floating_point or dtype.is_complex:
        return torch.nan
    return torch.iinfo(dtype).min if dtype.is_signed else 0


def refuse_unfilled(model: nn.Module, names: list[str]) -> None:
    tensors = dict(named_tensors(model))
    unfilled = [name for name in names if name in tensors and _lacks_values(local(tensors[name]))]
    if unfilled:
        raise ConfigError(
            f"The model was built on the meta device, and {first_few(unfilled)} got no "
            "values. Give them some in init_weights(model), by load_shards() or torch.nn.init."
        )


def _lacks_values(tensor: Tensor) -> bool:
    mark = _no_value(tensor.dtype)
    if tensor.is_meta or not mark:  # every value of an unsigned type could be meant
        return tensor.is_meta
    return bool((tensor == mark if isinstance(mark, int) else tensor.isnan()).any())


@torch.no_grad()
def make_copies_equal(model: nn.Module, names: list[str], mesh: Any) -> None:
    """Processes that hold the same part take it from the first of them."""
    tensors = dict(named_tensors(model))
    for tensor in (tensors[name] for name in names if name in tensors):
        for dimension in mesh.mesh_dim_names:
            if dimension not in split_along(tensor) and local(tensor).numel():
                dist.broadcast(local(tensor), group=mesh.get_group(dimension), group_src=0)
