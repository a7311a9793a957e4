"""Compiles hooks.cpp with g++, once for each torch, and loads it."""

import ctypes
import hashlib
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

_VISIBLE = os.environ.get("CUDA_VISIBLE_DEVICES")
COUNT = len(_VISIBLE.split(",")) if _VISIBLE else int(os.environ.get("SIMULATED_DEVICES", 4))
SOURCE = Path(__file__).with_name("hooks.cpp")


def _build():
    torch = Path(importlib.util.find_spec("torch").origin).parent
    if (torch / "lib/libtorch_cuda.so").exists():  # its own hooks and ours would end the process
        raise ImportError(
            "The simulated device needs torch's CPU build, and this is a CUDA build. Install the "
            "CPU build, or run `make test-gpu` on a real GPU."
        )
    inputs = SOURCE.read_bytes() + (torch / "version.py").read_bytes() + bytes(torch)
    library = SOURCE.parent / "__pycache__" / f"hooks-{hashlib.sha256(inputs).hexdigest()[:12]}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        partial = f"{library}.{os.getpid()}"  # several processes may build at once
        command = ["g++", "-std=c++20", "-shared", "-fPIC", SOURCE, f"-I{torch}/include"]
        command += [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-lc10", "-ltorch_cpu"]
        subprocess.run([*command, "-o", partial], check=True)
        os.replace(partial, library)
    return library


if "torch" in sys.modules:
    raise ImportError("Import simulated_device before torch, which looks for CUDA only once.")
hooks = ctypes.CDLL(str(_build()))
hooks.start(COUNT)
