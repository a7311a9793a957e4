"""transformers' kernels from the Hub, which it would choose anew at each change of mode."""

import importlib
from collections.abc import Callable
from typing import Any

from torch import nn

from .._compat.hub_kernels import chooses_kernels, stop_choosing_kernels


def postpone_kernels(model: nn.Module) -> None:
    """Until `settle_kernels`, so that `train()` does not choose for a model not yet placed."""
    for module in model.modules():
        if chooses_kernels(module):
            stop_choosing_kernels(module)
            vars(module)["_kernels_postponed"] = True


def settle_kernels(model: nn.Module, warn: Callable[[str], None]) -> None:
    """Choose once, for training on the model's device, so that nothing is fetched in mid-run."""
    postpone_kernels(model)
    module: Any
    for module in model.modules():
        if not vars(module).pop("_kernels_postponed", False):
            continue
        mode = importlib.import_module("kernels").Mode.TRAINING  # transformers has loaded it
        try:
            module.set_use_kernels(True, mode=mode)
        except Exception as error:  # they come over the network, and are other people's code
            module.reset_kernels()
            cause = str(error).strip().partition("\n")[0]
            warn(
                f"Hub kernels cannot be loaded, so torch's own are used: {cause} Set "
                "USE_HUB_KERNELS=0 to do without them from the start."
            )
        stop_choosing_kernels(module)
