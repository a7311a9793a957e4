"""One block of memory under two labels: the CPU's, to compute, and the device's, to hand out."""

import ctypes

import torch

from .native import hooks

_DLPACK_CUDA, _DLPACK_DEVICE_OFFSET = 2, 8
_pointer_in = ctypes.pythonapi.PyCapsule_GetPointer
_pointer_in.restype, _pointer_in.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]


def index_of(device=None):
    """The number of a device in any spelling. Without one, it is the current device."""
    index = device if isinstance(device, int | None) else torch.device(device).index
    return hooks.get_device() if index is None else index


def on_host(value):
    """A CPU tensor that shares a device tensor's memory. Any other value stays as it is."""
    if not (isinstance(value, torch.Tensor) and value.is_cuda):
        return value
    storage = value.untyped_storage()
    if not storage.nbytes():
        assert not value.numel(), "this tensor's storage has been freed"
        return torch.empty(value.shape, dtype=value.dtype, device="cpu")
    alias = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), torch.device("cpu"), storage.nbytes()
    )
    empty = torch.empty(0, dtype=value.dtype, device="cpu")
    return empty.set_(alias, value.storage_offset(), value.shape, value.stride())


def on_device(value, index):
    """Takes over the memory of a fresh CPU tensor, by rewriting a DLPack header."""
    if not isinstance(value, torch.Tensor):
        return value
    capsule = torch._C._to_dlpack(value)
    address = _pointer_in(capsule, b"dltensor") + _DLPACK_DEVICE_OFFSET
    (ctypes.c_int32 * 2).from_address(address)[:] = _DLPACK_CUDA, index
    return torch._C._from_dlpack(capsule)
