import os
import signal

import pytest

# The tests run two at a time, and so do the processes that they start.
os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", TOKENIZERS_PARALLELISM="false")

# A shell starts a background job with Ctrl-C ignored, and the tests' processes would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class GpuModule(pytest.Module):
    """A GPU machine may lack the optional libraries, and no GPU test needs one."""

    def collect(self):
        try:
            return list(super().collect())
        except self.CollectError as error:
            if not isinstance(error.__cause__, ModuleNotFoundError):
                raise
            pytest.skip(f"needs {error.__cause__.name}")


def pytest_pycollect_makemodule(module_path, parent):
    if parent.config.option.markexpr == "gpu":
        return GpuModule.from_parent(parent, path=module_path)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    from tiny_lm import make_model

    return make_model(tmp_path_factory.mktemp("tiny-gpt2"))
