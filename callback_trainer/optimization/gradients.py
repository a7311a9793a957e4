"""Clipping and clearing gradients, dense or sparse."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..distributed.dtensor import clip_shards, is_sharded


def parameters_of(optimizer: Optimizer) -> list[nn.Parameter]:
    parameters: list[nn.Parameter] = []
    for group in optimizer.param_groups:
        parameters += group["params"]
    return parameters


def has_gradients(parameters: Iterable[Tensor]) -> bool:
    for parameter in parameters:  # noqa: SIM110, as a generator costs twice as much on every step
        if parameter.grad is not None:
            return True
    return False


def clears_to_none(optimizer: Optimizer) -> bool:
    return getattr(type(optimizer), "zero_grad", None) is Optimizer.zero_grad


def clear_gradients(optimizer: Optimizer) -> None:
    if not clears_to_none(optimizer):
        optimizer.zero_grad()
        return
    for group in optimizer.param_groups:  # the same, without the profiler scope that costs more
        for parameter in group["params"]:
            parameter.grad = None


def clip(parameters: Sequence[nn.Parameter], max_norm: float) -> Tensor:
    """Returns the norm before clipping."""
    for parameter in parameters:
        if parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad = parameter.grad.coalesce()  # or a repeated row would count in pieces
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    if any(map(is_sharded, gradients)):
        return clip_shards(gradients, max_norm)
    values = [grad if grad.layout is torch.strided else grad.values() for grad in gradients]
    norm = torch.nn.utils.get_total_norm(values)
    if max_norm < math.inf:
        torch.nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)
    return norm


def align_for_fused_kernels(optimizer: Optimizer) -> None:
    """They pair values by their place in memory, and a callback may have set a transposed view."""
    for group in optimizer.param_groups:
        if group.get("fused"):
            for parameter in group["params"]:
                grad = parameter.grad
                if grad is not None and not grad.is_sparse and grad.stride() != parameter.stride():
                    parameter.grad = torch.empty_like(parameter).copy_(grad)
