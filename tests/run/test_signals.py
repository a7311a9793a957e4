"""Real processes: signals, the lock, and telling a killed run from a live one."""

import faulthandler
import json
import os
import signal
from pathlib import Path

import pytest
from support import (
    TESTS,
    at_step,
    hard_job,
    linear,
    outcome,
    recorder,
    result,
    started,
    steps_in,
    wait_for,
)

from callback_trainer import CheckpointError
from callback_trainer.cli.main import main


@pytest.fixture(autouse=True)
def as_without_nohup():
    earlier = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, earlier)


def waiting_job(**settings):
    return started(TESTS / "job.py", "run", json.dumps({"pause_at": 2, **settings}))


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_signal_to_the_whole_job_saves_and_the_run_resumes_exactly(number):
    with waiting_job(num_workers=2, async_save=True, save_at_end=False) as process:
        wait_for(Path("waiting-0").exists)
        os.killpg(process.pid, number)
        Path("go").touch()
        output = process.communicate(timeout=60)[0]
    assert process.returncode == 128 + number, output
    assert "To resume" in output and "Traceback" not in output
    assert (steps_in("run/checkpoints"), result("run")["status"]) == ([2], "interrupted")
    whole = hard_job("whole")
    whole.train()
    resumed = hard_job("run")
    resumed.train()
    assert outcome(resumed) == outcome(whole)


def send(number):
    return lambda trainer: signal.raise_signal(number)


def test_a_signal_only_saves_and_earlier_handlers_come_back():
    seen = []
    earlier = signal.signal(signal.SIGTERM, print)
    try:
        with pytest.raises(SystemExit) as exit:
            hard_job(
                "run", at_step(1, send(signal.SIGTERM)), *recorder(seen, "log", "evaluate", "save")
            ).train()
        assert signal.getsignal(signal.SIGTERM) is print
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGTERM, earlier)
    assert (exit.value.code, seen) == (143, [("save", 1)])


def test_a_schedulers_warning_saves_and_stops():
    with pytest.raises(SystemExit) as exit:
        hard_job("run", at_step(1, send(signal.SIGUSR1))).train()
    assert (exit.value.code, steps_in("run/checkpoints")) == (128 + signal.SIGUSR1, [1])
    assert signal.getsignal(signal.SIGUSR1) is signal.SIG_DFL


def test_a_signal_that_the_program_ignores_or_handles_is_left_to_it():
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    senders = [at_step(1, send(number)) for number in (signal.SIGHUP, signal.SIGUSR1)]
    with open("stack", "w") as file:
        faulthandler.register(signal.SIGUSR1, file)
        try:
            assert linear([1, 2], *senders).train().global_step == 2
        finally:
            faulthandler.unregister(signal.SIGUSR1)
    assert "test_signals.py" in Path("stack").read_text()


def test_a_signal_in_the_last_update_lets_the_run_finish_and_still_exits():
    with pytest.raises(SystemExit):
        hard_job("run", at_step(9, send(signal.SIGTERM))).train()
    assert (result("run")["status"], steps_in("run/checkpoints")) == ("finished", [9])


def test_a_second_ctrl_c_does_not_wait():
    interrupt = at_step(1, send(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        linear([1, 2], interrupt, interrupt, output_dir="run").train()
    assert (result("run")["status"], steps_in("run/checkpoints")) == ("interrupted", [])


@pytest.mark.slow
def test_a_live_run_beats_and_holds_its_folder_and_a_killed_one_does_neither(capsys):
    with waiting_job(num_workers=2, save_every=1) as process:
        wait_for(Path("waiting-0").exists)
        first = result("run")["heartbeat"]
        wait_for(lambda: result("run")["heartbeat"] > first)
        assert main(["status", "run"]) == 0
        assert f"running (process {process.pid}" in capsys.readouterr().out
        with pytest.raises(CheckpointError, match="Another train"):
            hard_job("run").train()
        process.kill()
        process.wait()
        main(["status", "run"])
        assert "killed" in capsys.readouterr().out
        assert hard_job("run").train().global_step == 9  # while its workers linger


def test_a_second_train_in_the_same_process_is_refused_too():
    with pytest.raises(CheckpointError, match="Another train"):
        linear(
            [1], ("pre-step", lambda _: linear([1], output_dir="run").train()), output_dir="run"
        ).train()


def test_an_error_is_in_the_result_the_log_and_the_status(capsys):
    with pytest.raises(ZeroDivisionError):
        linear([1, 2], at_step(1, lambda trainer: 1 / 0), output_dir="run").train()
    assert (result("run")["status"], result("run")["global_step"]) == ("failed", 1)
    assert "raised in Linear's post-optimizer-step callback" in Path("run/train.log").read_text()
    main(["status", "run"])
    assert "ZeroDivisionError: division by zero" in capsys.readouterr().out
