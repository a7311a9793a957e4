"""The mixin together with torch's modules and compiler, and with a type checker."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from callback_trainer import CallbackError, CallbackMixin, callback_wrapper


def make_net(order):
    class Net(*[CallbackMixin, nn.Module][::order]):
        callbacks = [("post-forward", lambda self, result: result + 1)]

        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.tensor(3.0))

        @callback_wrapper
        def forward(self, x):
            return x * self.weight

        def pre_forward_callback(self, x):
            return x * 2

    return Net()


@pytest.mark.parametrize("order", [1, -1])
def test_a_module_fires_on_forward_and_compiles_whole(order):
    net = make_net(order)
    assert net(torch.tensor(1.0)) == copy.deepcopy(net)(torch.tensor(1.0)) == 7
    assert list(net.state_dict()) == ["weight"]
    compiled = torch.compile(net, fullgraph=True, backend="aot_eager")
    assert compiled(torch.tensor(1.0)) == 7
    with net.add_callback("post-forward", lambda self, result: -result):
        assert compiled(torch.tensor(1.0)) == -7
    assert compiled(torch.tensor(1.0)) == 7


def test_a_chain_of_overrides_compiles_whole_and_fires_once():
    def hiding(method):  # no functools.wraps, so the wrapper underneath cannot be found
        return lambda self, x: method(self, x)

    class Deeper(type(make_net(1))):
        @hiding
        @callback_wrapper
        def forward(self, x):
            return 10 * super().forward(x)

    compiled = torch.compile(Deeper(), fullgraph=True, backend="eager")
    assert compiled(torch.tensor(1.0)) == Deeper()(torch.tensor(1.0)) == 61


def test_an_empty_tensor_replaces_the_result():
    net = make_net(1)
    net.add_callback("post-forward", lambda self, result: torch.empty(0))
    assert net(torch.tensor(1.0)).shape == (0,)


def test_a_submodule_named_like_a_wrapped_method_is_an_error():
    class Net(CallbackMixin, nn.Module):
        def __init__(self):
            super().__init__()
            self.loss = nn.MSELoss()

        @callback_wrapper
        def loss(self, x):
            return x

    with pytest.raises(CallbackError, match="hides the wrapped method loss"):
        Net()


def test_mypy_sees_through_the_wrapper(tmp_path):
    (tmp_path / "typed.py").write_text("""
from callback_trainer.core.mixin import CallbackMixin
from callback_trainer.core.wrapper import callback_wrapper

class Thing(CallbackMixin):
    def __init__(self, size: int) -> None: ...
    @callback_wrapper("step")
    def step(self, batch: int) -> str: return ""
    @callback_wrapper
    def bare(self) -> bytes: return b""

reveal_type(Thing(1).step(1))
reveal_type(Thing(1).bare())
Thing(1).step("wrong")
Thing("wrong")
""")
    # torch's types play no part here, and reading them takes a minute.
    (tmp_path / "mypy.ini").write_text(
        f"[mypy]\nmypy_path={Path(__file__).parents[2]}\nfollow_imports=skip\n"
        "[mypy-callback_trainer.core.*]\nfollow_imports=silent\n"
    )
    done = subprocess.run(
        [sys.executable, "-m", "mypy", "typed.py"], cwd=tmp_path, capture_output=True, text=True
    )
    report = done.stdout.replace("builtins.", "")
    assert 'Revealed type is "str"' in report
    assert 'Revealed type is "bytes"' in report
    assert report.count("[arg-type]") == 2
