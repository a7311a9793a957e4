"""Sending objects that hold tensors, without touching another process's GPU."""

import io
import pickle
from typing import Any

import torch
from torch import Tensor


class Parcel:
    """A wrapper that unpickles as its value, with what was on a GPU on the receiver's own GPU.

    Plain pickle would put it on the sender's GPU, and so make a CUDA context there.
    """

    def __init__(self, value: object) -> None:
        self._value = value

    def __reduce__(self) -> tuple[Any, ...]:
        content = io.BytesIO()
        _RelocatingPickler(content).dump(self._value)
        return pickle.loads, (content.getvalue(),)


class _RelocatingPickler(pickle.Pickler):
    """A pickler that names no GPU."""

    def reducer_override(self, item: Any) -> Any:
        if type(item) is Tensor and item.is_cuda:
            return _on_own_gpu, (item.detach().cpu(),)
        if isinstance(item, torch.device) and item.type == "cuda":  # a metric object keeps one
            return _own_gpu, ()
        return NotImplemented


def _own_gpu() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device())


def _on_own_gpu(tensor: Tensor) -> Tensor:
    return tensor.to(_own_gpu())
