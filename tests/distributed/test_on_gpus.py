"""Several processes on GPUs: how they are launched, and every built-in callback."""

import contextlib
import json
from pathlib import Path

import pytest
from devices import launch, need, script_on
from support import TESTS, free_port, started

pytestmark = [pytest.mark.gpu, pytest.mark.slow, pytest.mark.timeout(900)]
JOB = """
import json, sys, torch
from support import regression, weights

trainer = regression(device=sys.argv[1], batch_size=2)
trainer.train()
touched = getattr(sys.modules.get("simulated_device"), "devices_set", {trainer.device.index})
print(json.dumps([torch.cuda.current_device(), sorted(touched), weights(trainer).tolist()]))
"""


def two_tasks(devices, environments, code=0):
    """The last line of each. No launcher sets anything for them."""
    Path("job.py").write_text(JOB)
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    with contextlib.ExitStack() as running:
        tasks = [
            running.enter_context(
                started(*script_on("cuda", "job.py", device), **shared | environment)
            )
            for device, environment in zip(devices, environments, strict=True)
        ]
        outputs = [task.communicate(timeout=200)[0] for task in tasks]
        assert [task.returncode for task in tasks] == [code] * 2, outputs
    return [output.splitlines()[-1] for output in outputs]


def as_torchrun(rank):
    return {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "RANK": rank, "LOCAL_RANK": rank}


def as_slurm(rank):
    return {"SLURM_STEP_NUM_TASKS": "2"} | dict.fromkeys(
        ["SLURM_PROCID", "SLURM_LOCALID", "CUDA_VISIBLE_DEVICES"], rank
    )


@pytest.mark.parametrize(
    ("devices", "environment", "gpus"),
    [
        (["gpu:2,3"] * 2, as_torchrun, [2, 3]),
        (["cuda:1", "cuda:0"], as_torchrun, [1, 0]),
        (["cuda"] * 2, as_slurm, [0, 0]),
        (["cuda"] * 2, lambda rank: {"WORLD_SIZE": "2", "RANK": rank}, [0, 1]),
    ],
)
def test_each_process_trains_on_its_own_gpu_and_touches_no_other(devices, environment, gpus):
    need(max(2, max(gpus) + 1))
    first, second = map(json.loads, two_tasks(devices, map(environment, "01")))
    assert [first[:2], second[:2]] == [[gpu, [gpu]] for gpu in gpus]
    assert first[2] == second[2]


def test_two_processes_on_one_gpu_are_refused():
    for line in two_tasks(["cuda:0"] * 2, map(as_torchrun, "01"), code=1):
        assert "Ranks 0 and 1 would share one GPU" in line


@pytest.mark.parametrize(("size", "strategies"), [(1, ["ddp"]), (2, ["ddp", "fsdp"])])
def test_every_built_in_callback_resumes_exactly(tiny, tmp_path, size, strategies):
    launch(size, "cuda", TESTS / "callbacks/contract.py", tmp_path, tiny, *strategies)
    found = json.loads(Path("rank-0.json").read_text())
    assert [name for name in found for s in strategies if not found[name][s]["same"]] == []
