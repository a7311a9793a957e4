"""Loader workers under a signal to the whole job."""

from pathlib import Path

import pytest
from support import python

JOB = """
import os, signal, threading, time

threading.Thread(target=threading.Event().wait, daemon=True).start()  # as a BLAS library does

import torch
from torch.utils.data import DataLoader
from callback_trainer.data.workers import worker_loader

def signal_the_job():
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(number, lambda *args: None)
        if not (sender := os.fork()):
            os.killpg(0, number)
            os._exit(0)
        os.waitpid(sender, 0)

if __name__ == "__main__":
    for method in ("spawn", "forkserver", "fork"):
        given = DataLoader(range(20), num_workers=1, multiprocessing_context=method)
        batches = iter(worker_loader(given, 0, sum, batch_size=1))
        assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])
        signal_the_job()  # while the worker starts
        first = next(batches)
        signal_the_job()
        time.sleep(0.2)
        print(method, first + sum(batches))
"""


@pytest.mark.slow
def test_workers_outlive_signals_to_the_whole_job_however_they_were_started():
    Path("job.py").write_text(JOB)
    assert python("job.py").split("\n")[-4:] == ["spawn 190", "forkserver 190", "fork 190", ""]
