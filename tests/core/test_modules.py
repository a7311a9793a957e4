"""The mixin together with torch's modules and compiler."""

import copy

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
