"""A stand-in CUDA device for the CPU build of torch. docs/devices.md says what it can show.

    pytest -p simulated_device -m gpu
    python -m simulated_device script.py

Tensors are plain `torch.Tensor`s whose device really is `cuda:N`, so every `type == "cuda"` branch
runs, with torch's own CUDA autocast, GradScaler and autograd device threads. Their memory is host
memory, and each operator is the CPU's. It must be imported before torch.
"""

from . import native  # isort: skip (it loads before torch does)

from . import cuda, kernels, nccl
from .cuda import devices_set
from .kernels import operators
from .native import COUNT
from .syncs import counting, enqueue

__all__ = ["COUNT", "counting", "devices_set", "enqueue", "native", "operators"]

_libraries = kernels.register(), nccl.register()  # kernels last as long as these objects
cuda.replace_functions()
