"""The buffers that depend on a model's weights: running statistics and spectral estimates."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

_POWER_ITERATIONS = 100
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def running_statistics(model: nn.Module) -> dict[str, Tensor]:
    """The means and variances that batch and instance normalisation keep, by name."""
    return {
        name: buffer
        for name, buffer in model.named_buffers()
        if name.rpartition(".")[2] in ("running_mean", "running_var")
    }


def spectral_estimates(model: nn.Module) -> list[Tensor]:
    """The singular vectors with which spectral normalisation follows the trained weights."""
    parametrized = [buffer for chain in _parametrizations(model) for buffer in chain.buffers()]
    return parametrized + [vector for _, _, u, v in _hooked(model) for vector in (u, v)]


@torch.no_grad()
def update_estimates(model: nn.Module) -> None:
    """Fit those vectors to the weights that the model has now, by power iteration."""
    for chain in _parametrizations(model):
        was_training = chain.training
        chain.train()  # in which each call makes one iteration
        for _ in range(_POWER_ITERATIONS):
            chain()
        chain.train(was_training)
    for module, weight, u, v in _hooked(model):
        matrix = weight.movedim(1 if isinstance(module, _TRANSPOSED) else 0, 0).flatten(1)
        matrix = matrix if len(matrix) == len(u) else weight.movedim(1, 0).flatten(1)
        for _ in range(_POWER_ITERATIONS):
            v.copy_(F.normalize(matrix.T @ u, dim=0))
            u.copy_(F.normalize(matrix @ v, dim=0))


def _parametrizations(model: nn.Module) -> list[ParametrizationList]:
    """Those of trained weights that have buffers, as `parametrizations.spectral_norm` makes."""
    return [
        module
        for module in model.modules()
        if isinstance(module, ParametrizationList)
        and any(True for _ in module.buffers())
        and any(parameter.requires_grad for parameter in module.parameters())
    ]


def _hooked(model: nn.Module) -> list[tuple[nn.Module, Tensor, Tensor, Tensor]]:
    """Each module, weight and pair of vectors of the older `torch.nn.utils.spectral_norm`."""
    found: list[tuple[nn.Module, Tensor, Tensor, Tensor]] = []
    for module in model.modules():
        buffers = dict(module.named_buffers(recurse=False))
        for name, weight in module.named_parameters(recurse=False):
            u, v = (name.removesuffix("orig") + letter for letter in "uv")
            if weight.requires_grad and u in buffers and v in buffers:
                found.append((module, weight, buffers[u], buffers[v]))
    return found
