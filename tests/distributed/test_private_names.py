"""A private name that torch has renamed costs a fast path, or gives a clear error."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from callback_trainer import UserError
from callback_trainer._compat import distributed as compat
from callback_trainer.distributed.dtensor import scale_gradients
from callback_trainer.distributed.placement.meta_init import allocate
from callback_trainer.distributed.strategy.ddp_overlap import Overlap


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (dist.Reducer, "_rebuild_buckets"),
        (dist.Reducer, "_push_all_rebuilt_params"),
        (dist.Reducer, "prepare_for_backward"),
        (nn.parallel.DistributedDataParallel, "_remove_autograd_hooks"),
        (torch._C._functions, "AccumulateGrad"),
    ],
)
def test_without_a_part_of_the_reducer_no_overlap_is_planned(monkeypatch, owner, name):
    weight = torch.ones(2, requires_grad=True)
    assert Overlap().plan(weight.sum(), [weight]) > 0
    monkeypatch.delattr(owner, name)
    assert Overlap().plan(weight.sum(), [weight]) == 0


def test_gradients_are_scaled_without_the_joint_kernel(monkeypatch):
    monkeypatch.delattr(torch, "_foreach_mul_")
    weight = nn.Parameter(torch.ones(2))
    weight.grad = torch.tensor([2.0, 4.0])
    scale_gradients([weight], 0.5)
    assert weight.grad.tolist() == [1, 2]


def test_the_list_of_process_groups_may_be_missing(monkeypatch):
    monkeypatch.delattr(dist.distributed_c10d, "_world")
    assert compat.process_groups() == []


def test_a_name_without_a_substitute_gives_an_error_that_names_it(monkeypatch):
    model = nn.Linear(1, 1, device="meta")
    monkeypatch.delattr(nn.Module, "_apply")
    with pytest.raises(UserError, match=r"meta device needs Linear._apply, which torch 2\S+ lacks"):
        allocate(model, {}, torch.device("cpu"))
    with pytest.raises(UserError, match=r"sharded model needs Linear._get_fsdp_state"):
        compat.initialize_fsdp(model)
