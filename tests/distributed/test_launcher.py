"""How the command waits for its processes, with small programs in the place of trainers."""

import os
import signal
import sys
from pathlib import Path

import pytest

from callback_trainer.cli import launcher

pytestmark = [pytest.mark.slow, pytest.mark.timeout(60)]
START = """
import os, pathlib, signal, sys, time
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGINT])
pathlib.Path(sys.argv[1]).touch()
while not (os.path.exists("0") and os.path.exists("1")):
    time.sleep(0.01)
"""
SAVES_SLOWLY = """
number = signal.sigwait([signal.SIGTERM, signal.SIGINT])
time.sleep(1)
pathlib.Path("saved").write_text(repr([int(number), *signal.sigpending()]))
"""


@pytest.fixture
def run(monkeypatch):
    monkeypatch.setattr(launcher, "_SECONDS_AFTER_A_KILL", 0.1)
    return lambda *programs: launcher.run_together(
        [
            ([sys.executable, "-S", "-c", START + program, str(rank)], dict(os.environ))
            for rank, program in enumerate(programs)
        ]
    )


@pytest.mark.parametrize("number", [int(signal.SIGTERM), int(signal.SIGINT)])
def test_a_signal_is_passed_on_once_and_the_last_process_may_take_its_time(run, number):
    quick = f"os.kill(os.getppid(), {number}); sys.exit(128 + signal.sigwait([{number}]))"
    assert run(SAVES_SLOWLY, quick) == 128 + number
    assert Path("saved").read_text() == f"[{number}]"


def test_after_an_error_the_others_are_asked_to_end_and_may_take_their_time(run):
    assert run(SAVES_SLOWLY, "sys.exit(2)") == 2
    assert Path("saved").read_text() == "[15]"


def test_those_that_wait_for_a_killed_process_are_killed(run):
    assert run("time.sleep(600)", "os.kill(os.getpid(), 9)") == 128 + 9
