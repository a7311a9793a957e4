"""Which GPU a process takes under each launcher, and what MPS gets. No device is touched."""

import pytest
import torch

from callback_trainer import ConfigError
from callback_trainer.data.batches import Mover
from callback_trainer.distributed.launch import choose_device

TORCHRUN = {"WORLD_SIZE": 4, "RANK": 3, "LOCAL_WORLD_SIZE": 2, "LOCAL_RANK": 1}
SLURM = {"SLURM_STEP_NUM_TASKS": 8, "SLURM_PROCID": 6, "SLURM_LOCALID": 2}


@pytest.fixture
def choose(monkeypatch):
    def under(environment, gpus, setting):
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        for name, value in environment.items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        return choose_device(setting).index

    return under


@pytest.mark.parametrize(
    ("environment", "gpus", "setting", "index"),
    [
        (TORCHRUN, 4, "cuda", 1),
        (TORCHRUN, 4, "gpu:2,3", 3),
        (TORCHRUN, 4, "cuda:1", 1),
        (TORCHRUN | {"CUDA_VISIBLE_DEVICES": 5}, 1, "cuda", 0),
        (SLURM, 4, "cuda", 2),
        (SLURM, 1, "cuda", 0),
        (SLURM | {"LOCAL_RANK": 2, "LOCAL_WORLD_SIZE": 4}, 1, "cuda", 0),
        ({"WORLD_SIZE": 8, "RANK": 6}, 4, "cuda", 2),
        ({"WORLD_SIZE": 4, "RANK": 3}, 8, "gpu:4,6", 6),
        ({"OMPI_COMM_WORLD_SIZE": 2, "OMPI_COMM_WORLD_LOCAL_RANK": 1}, 2, "cuda", 1),
        (SLURM | {"WORLD_SIZE": 1}, 4, "cuda", 0),
    ],
)
def test_each_process_takes_its_own_gpu(choose, environment, gpus, setting, index):
    assert choose(environment, gpus, setting) == index


@pytest.mark.parametrize(
    ("environment", "gpus", "setting", "message"),
    [
        (TORCHRUN, 1, "cuda", "needs cuda:1, but torch sees 1"),
        (TORCHRUN, 4, "gpu:0,1,2", "lists 3 GPUs for 2 processes"),
        (SLURM, 2, "cuda", "needs cuda:2"),
        (SLURM, 4, "gpu:0,1", "lists 2 GPUs for 3 processes"),
        ({}, 4, "gpu:0,1", "lists 2 GPUs for 1 processes"),
        ({}, 0, "cuda", "torch sees 0"),
    ],
)
def test_too_few_or_too_many_gpus_are_refused(choose, environment, gpus, setting, message):
    with pytest.raises(ConfigError, match=message):
        choose(environment, gpus, setting)


def test_float64_reaches_mps_as_float32(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, device: tensor)
    batch = [torch.ones(1, dtype=dtype) for dtype in (torch.float64, torch.int64)]
    moved = Mover(torch.device("mps")).move(batch)
    assert [tensor.dtype for tensor in moved] == [torch.float32, torch.int64]
