"""The switch by which a transformers model chooses its Hub kernels anew at each change of mode."""

from torch import nn


def chooses_kernels(module: nn.Module) -> bool:
    return bool(vars(module).get("_use_kernels"))


def stop_choosing_kernels(module: nn.Module) -> None:
    """The kernels that it has stay."""
    vars(module)["_use_kernels"] = False
