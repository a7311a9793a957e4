"""gloo's threads are batch threads, and no other thread becomes one."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from devices import launch
from support import regression

from callback_trainer.distributed.groups import batch_scheduling

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="a policy of Linux")


def in_new_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def policies(own):
    """Of a thread that starts in the block, and of the caller and its niceness afterwards."""
    os.sched_setscheduler(0, own, os.sched_param(0))
    niceness = os.nice(1)
    with pytest.raises(KeyError), batch_scheduling():
        inside = in_new_thread(lambda: os.sched_getscheduler(0))
        raise KeyError
    return inside, os.sched_getscheduler(0), os.nice(0) - niceness


def test_the_caller_gets_its_policy_back_also_after_an_error():
    assert in_new_thread(lambda: policies(os.SCHED_OTHER)) == (os.SCHED_BATCH, os.SCHED_OTHER, 0)


def test_a_policy_that_the_user_has_chosen_stays():
    assert in_new_thread(lambda: policies(os.SCHED_IDLE)) == (os.SCHED_IDLE, os.SCHED_IDLE, 0)


def test_a_sandbox_that_forbids_it_costs_nothing_else(monkeypatch):
    def forbidden(*args):
        raise PermissionError

    monkeypatch.setattr(os, "sched_setscheduler", forbidden)
    with batch_scheduling():
        assert os.sched_getscheduler(0) == os.SCHED_OTHER


def wake_ups():
    """How often gloo's worker threads have gone to sleep, by their policy."""
    counts = {os.SCHED_OTHER: 0, os.SCHED_BATCH: 0}
    for task in Path("/proc/self/task").iterdir():
        status = dict(line.split(":", 1) for line in (task / "status").read_text().splitlines())
        if "pt_gloo" in status["Name"]:
            counts[os.sched_getscheduler(int(task.name))] += int(status["voluntary_ctxt_switches"])
    return counts


def job():
    found = {}
    for strategy in ("ddp", "fsdp"):
        seen = []
        watch = "pre-step", lambda trainer, seen=seen: seen.append(wake_ups())
        regression(watch, strategy=strategy, batch_size=1, output_dir=strategy).train()
        found[strategy] = [seen[-1][policy] - seen[1][policy] for policy in seen[-1]]
    Path(f"{os.environ['RANK']}.json").write_text(json.dumps([os.sched_getscheduler(0), found]))


@pytest.mark.slow
def test_on_the_cpu_an_update_uses_only_batch_threads():
    launch(2, "cpu", __file__)
    for rank in (0, 1):
        own, found = json.loads(Path(f"{rank}.json").read_text())
        assert own == os.SCHED_OTHER
        for ordinary, batch in found.values():
            assert ordinary == 0 < batch


if __name__ == "__main__":
    job()
