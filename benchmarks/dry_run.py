"""Rank 0 of a job that is not there: torch's fake process group, and tensors without values."""

import collections
import contextlib
import pickle
import weakref
from unittest import mock

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_FAKE_MODE_KEY = torch._C._TorchDispatchModeKey.FAKE
_NOT_COLLECTIVES = "waittensor", "wraptensorautograd"


def pretend_to_be_one_of(size):
    """From here on, every other rank is on another machine, and says what this one says."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
    new_group = dist.new_group

    def echo(values, value):
        values[:] = [pickle.loads(pickle.dumps(value))] * len(values)

    def fake_group(ranks=None, **options):
        return new_group(ranks)

    dist.new_group = dist.distributed_c10d.new_group = fake_group
    dist.all_gather_object = lambda values, value, group=None: echo(values, value)
    mock.patch("callback_trainer.distributed.comm._FEW", 1).start()  # a fake exchange fills nothing
    dist.gather_object = lambda value, values, dst, group=None: echo(values, value)


class DryRun(TorchDispatchMode):
    """Floating-point tensors are fake, and count as the device's memory. Token ids stay real.

    So code that looks at a batch on the host runs as it always does.
    """

    def __init__(self):
        super().__init__()
        self._fake = FakeTensorMode(allow_non_fake_inputs=True)
        self._sizes, self._in_use = {}, 0
        self.start_counting()

    def start_counting(self):
        self.peak = self._in_use
        self.calls, self.bytes = collections.Counter(), collections.Counter()

    @contextlib.contextmanager
    def running(self):
        resize = torch.UntypedStorage.resize_

        def resized(storage, size):  # this is how FSDP frees and regrows gathered weights
            resize(storage, size)
            if id(storage) in self._sizes:
                self._set_size(id(storage), size)

        with mock.patch.object(torch.UntypedStorage, "resize_", resized), self:
            yield

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if DTensor in types:
            return NotImplemented  # it comes back with the local tensors
        if torch._C._get_dispatch_mode(_FAKE_MODE_KEY):  # DTensor is working out a shape
            return func(*args, **kwargs)
        tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
        is_fake = any(isinstance(t, FakeTensor) for t in tensors) or (
            not tensors and _makes_many_floats(args, kwargs)
        )
        if is_fake and func is torch.ops.aten._local_scalar_dense.default:
            return torch.ones((), dtype=args[0].dtype).item()  # so that every check finds it finite
        if func is torch.ops.aten.new_zeros.default and len(args[1]) == 3 and args[1][1] == 1:
            # causal-lm gives its dummy logits a class, which a fake tensor cannot have.
            return torch.zeros(args[1], dtype=args[0].dtype)
        name = func.__name__.partition(".")[0].replace("_", "")
        if "c10d" in func.namespace and name not in _NOT_COLLECTIVES and tensors:
            name = name.removesuffix("base") if is_fake else "host"
            self.calls[name] += 1
            self.bytes[name] += max(t.numel() * t.element_size() for t in tensors)
        with self._fake if is_fake else contextlib.nullcontext():
            result = func(*args, **kwargs)
        for tensor in tree_leaves(result):
            if isinstance(tensor, FakeTensor):
                self._track(tensor.untyped_storage())
        return result

    def _track(self, storage):
        if id(storage) not in self._sizes:
            weakref.finalize(storage, self._forget, id(storage))
        self._set_size(id(storage), storage.nbytes())

    def _set_size(self, key, size):
        self._in_use += size - self._sizes.get(key, 0)
        self._sizes[key] = size
        self.peak = max(self.peak, self._in_use)

    def _forget(self, key):
        self._in_use -= self._sizes.pop(key)


def _makes_many_floats(args, kwargs):
    """Scalars, such as an optimizer's count of steps, keep their values."""
    has_shape = args and isinstance(args[0], list | tuple) and len(args[0]) > 0
    if kwargs.get("device") == torch.device("meta"):
        return False
    return bool(has_shape) and (kwargs.get("dtype") or torch.float32).is_floating_point
