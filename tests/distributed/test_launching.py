"""Launchers, and how a job of several processes ends."""

import json
import os
import signal
from pathlib import Path

import pytest
from devices import launch
from support import TESTS, free_port, python, records, result, started, steps_in, torchrun, wait_for

pytestmark = pytest.mark.slow
JOB = TESTS / "job.py"
FAILING = """
import os, sys, time
from support import at_step, regression

def act(trainer):
    if trainer.rank == 1:
        raise KeyError("only on rank 1")
    if sys.argv[1] == "stuck":
        time.sleep(600)

regression(at_step(2, act), output_dir="run", batch_size=2, strategy=sys.argv[2]).train()
"""
RESTARTED = """
import os, time
from support import at_step, regression

attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
if attempt and os.environ["RANK"] == str(attempt % 2):
    time.sleep(1)  # so that the other looks for this one's address while only the old one is there

def fail(trainer):
    if attempt < 2 and trainer.rank == 1:
        os._exit(1)

regression(at_step(2 + attempt, fail), output_dir="run", batch_size=2, save_every=1).train()
"""
LATE = """
import datetime, time
import torch
import torch.distributed as dist
from support import regression

dist.distributed_c10d.default_pg_timeout = datetime.timedelta(seconds=2)  # in place of 30 minutes

def dawdle(trainer):
    time.sleep(2.5 * trainer.rank)

settings = {"output_dir": "run", "batch_size": 2, "strategy": "fsdp", "timeout_minutes": 120}
regression(("pre-create-model", dawdle), save_every=2, async_save=True, **settings).train()
groups = dist.distributed_c10d._world.pg_map
limits = {group._get_backend(torch.device("cpu")).options._timeout for group in groups}
assert len(groups) >= 3 and limits == {datetime.timedelta(minutes=121)}, (groups, limits)
"""
RECIPE = """
import os
from pathlib import Path
from support import Regression, net, points

class Job(Regression):
    def create_model(self):
        return net()
    def create_data(self, split):
        return points()
    def pre_train_callback(self):
        Path(f"pid-{self.rank}-of-{self.world_size}").write_text(str(os.getpid()))
"""


def outcomes(run):
    return [json.loads(Path(f"{run}.{rank}.json").read_text()) for rank in range(2)]


def two_nodes(*program):
    port = free_port()
    return [
        started(*torchrun(1, "--nnodes=2", f"--node-rank={n}", port=port), *program) for n in (0, 1)
    ]


def two_tasks(*program):
    """As the manual's Slurm script starts them, with no launcher that passes on a signal."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    return [started(*program, SLURM_STEP_NUM_TASKS="2", SLURM_PROCID=n, **shared) for n in "01"]


def test_two_nodes_a_signal_to_one_rank_and_accelerate_launch():
    first, second = two_nodes(JOB, "whole")
    with first as one, second as other:
        outputs = [process.communicate(timeout=120)[0] for process in (one, other)]
        assert (one.returncode, other.returncode) == (0, 0), outputs
    assert outcomes("whole")[0]["weights"] == outcomes("whole")[1]["weights"]

    # The signal reaches rank 1 alone.
    ranks = two_tasks(JOB, "run", '{"pause_at": 3}')
    with ranks[0] as one, ranks[1] as other:
        wait_for(Path("waiting-1").exists)
        other.terminate()
        Path("go").touch()
        assert [one.wait(60), other.wait(60)] == [143, 143]
    assert (steps_in("run/checkpoints"), result("run")["status"]) == ([3], "interrupted")

    options = [
        "--multi_gpu",
        "--num_processes=2",
        "--main_process_ip=127.0.0.1",
        f"--main_process_port={free_port()}",
    ]
    python("-m", "accelerate.commands.launch", *options, JOB, "run")
    for resumed, whole in zip(outcomes("run"), outcomes("whole"), strict=True):
        assert (resumed["weights"], resumed["scale"]) == (whole["weights"], whole["scale"])
    assert outcomes("run")[0]["scale"] != outcomes("run")[1]["scale"]


@pytest.mark.parametrize(
    ("others", "strategy"), [("waiting", "ddp"), ("stuck", "ddp"), ("waiting", "fsdp")]
)
def test_an_exception_on_one_rank_ends_all_and_is_recorded(others, strategy):
    Path("failing.py").write_text(FAILING)
    first, second = two_tasks("failing.py", others, strategy)
    with first as one, second as other:
        assert [one.wait(90), other.wait(90)] == [1, 1]
    error = result("run")["error"]
    assert (result("run")["status"], error["rank"], error["type"]) == ("failed", 1, "KeyError")
    assert "KeyError: 'only on rank 1'" in Path("run/train.log").read_text()


def test_torchrun_restarts_a_job_that_then_goes_on():
    Path("restarted.py").write_text(RESTARTED)
    python(*torchrun(2, "--max-restarts=2"), "restarted.py", timeout=280)
    assert (result("run")["status"], result("run")["global_step"]) == ("finished", 5)


def test_timeout_minutes_holds_from_the_constructor_on_and_for_every_group():
    Path("late.py").write_text(LATE)
    launch(2, "cpu", "late.py")
    assert result("run")["status"] == "finished"


def test_an_accelerator_made_too_early_is_refused():
    Path("early.py").write_text("""
import os, accelerate, support
accelerate.Accelerator()
os.environ.update(WORLD_SIZE="2", RANK="0", LOCAL_RANK="0", MASTER_ADDR="127.0.0.1")
support.regression()
""")
    output = python("early.py", code=1, timeout=60)
    assert "make no Accelerator before the trainer" in output


def command(*settings):
    Path("my_job.py").write_text(RECIPE)
    Path("recipe.yaml").write_text(
        "trainer: my_job.py:Job\noutput_dir: run\nbatch_size: 2\ndevice: cpu"
    )
    return "-m", "callback_trainer", "train", "recipe.yaml", "--processes", "2", *settings


def test_the_command_starts_processes_of_which_one_speaks():
    output = python(*command("log_every=1"))
    assert output.count("step 3/5 | loss") == output.count("Finished at step 5") == 1
    assert [record["step"] for record in records("run")] == [1, 2, 3, 4, 5]
    refused = python(*command("resume=false"), code=2)
    assert "already holds checkpoints" in refused and "Traceback" not in refused


def test_a_signal_to_the_command_saves():
    with started(*command("epochs=100000", "log_every=1", "progress=false")) as process:
        wait_for(
            lambda: Path("run/metrics.jsonl").exists() and Path("run/metrics.jsonl").read_text()
        )
        os.kill(process.pid, signal.SIGTERM)
        output = process.communicate(timeout=60)[0]
    assert process.returncode == 143, output
    assert steps_in("run/checkpoints") == [result("run")["global_step"]]
