"""Mixed precision: autocast, and the loss scale that fp16 needs."""

import types
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from ..config.errors import ConfigError
from ..distributed.dtensor import is_sharded, local, total_norm
from ..errors import TrainingError

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_SMALLEST_SCALE = 2.0**-24


class Precision:
    """The dtype of autocast, and the loss scale."""

    def __init__(self, setting: str, device: torch.device) -> None:
        self.dtype = _DTYPES.get(setting)
        self._device = device
        lacks_bf16 = device.type == "cuda" and not torch.cuda.is_bf16_supported(False)
        if setting == "bf16" and lacks_bf16:
            name = torch.cuda.get_device_name(device)
            raise ConfigError(f"{name} has no bf16. Set `mixed_precision: fp16` or no.")
        if (
            device.type == "mps"
            and setting == "bf16"
            and not torch.backends.mps.is_macos_or_newer(14, 0)
        ):
            raise ConfigError("mps has bf16 from macOS 14. Set `mixed_precision: fp16` or no.")
        self.scaler = torch.amp.GradScaler(device.type) if setting == "fp16" else None
        self._scale = self._start_scaler()

    def _start_scaler(self) -> float:
        if self.scaler is None:
            return 1.0
        self.scaler.scale(torch.zeros((), device=self._device))  # a rank may never get a batch
        return self.scaler.get_scale()

    def check_model(self, model: nn.Module) -> None:
        if self.scaler and any(
            p.requires_grad and p.element_size() < 4 for p in model.parameters()
        ):
            raise ConfigError(
                "`mixed_precision: fp16` needs float32 weights to train. Call model.float() first."
            )

    def autocast(self, enabled: bool = True) -> torch.autocast:
        return torch.autocast(self._device.type, self.dtype, enabled=enabled)

    def unscale(self, parameters: Sequence[nn.Parameter]) -> bool:
        """Take the loss scale off the gradients. False if they overflowed."""
        assert self.scaler is not None
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        if not gradients:
            return True
        holders: Sequence[torch.Tensor] = parameters
        if any(map(is_sharded, gradients)):  # the norm tells every rank of an overflow on any
            holders = [_holding(part) for part in (*map(local, gradients), total_norm(gradients))]
        # One group, so that a parameter of several optimizers is unscaled once.
        group: Any = types.SimpleNamespace(param_groups=[{"params": holders}])
        self.scaler.unscale_(group)
        self.scaler.update()
        # The one value that fp16 reads back per update: the scale falls only on overflow.
        before, self._scale = self._scale, self.scaler.get_scale()
        if self._scale < _SMALLEST_SCALE:
            raise TrainingError(
                "The gradients are not finite at any fp16 loss scale, so the loss itself is NaN or "
                "infinite. Lower learning_rate, check the data, or use `mixed_precision: bf16`."
            )
        return self._scale >= before

    def state_dict(self) -> dict[str, Any]:
        return self.scaler.state_dict() if self.scaler else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.scaler and state:
            self.scaler.load_state_dict(state)
            self._scale = self._start_scaler()


def _holding(gradient: torch.Tensor) -> torch.Tensor:
    holder = gradient.detach()
    holder.grad = gradient
    return holder
