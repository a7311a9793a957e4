"""Processes that stop making progress."""

import json
import os
import signal
import time
from pathlib import Path

import pytest
from support import TESTS, at_step, floats, free_port, linear, result, started, wait_for

from callback_trainer.cli.main import main

MINUTES = 0.5 / 60


def status(capsys):
    capsys.readouterr()
    main(["status", "run"])
    return capsys.readouterr().out


def log():
    return Path("run/train.log").read_text()


def test_a_stall_is_logged_with_stage_and_stack_and_shown_until_it_ends(capsys):
    def poll_for_ever(trainer):
        wait_for(lambda: "Stalled" in log())
        assert "stalled (rank 0 has made no progress" in status(capsys)

    def go_on(trainer):
        if trainer.global_step < 2:
            return
        if "progress again" in log():
            assert "running" in status(capsys)
            trainer.control.should_stop = True

    callbacks = at_step(1, poll_for_ever, "pre-loss"), ("post-step", go_on)
    settings = {"output_dir": "run", "max_steps": 10**6, "timeout_minutes": MINUTES}
    linear([1] * 9, *callbacks, stall_minutes=MINUTES, **settings).train()
    assert "in train > epoch > step > loss" in log() and "in poll_for_ever" in log()
    assert result("run")["status"] == "stopped" and not Path("run/stall.json").exists()


def test_long_evaluations_and_saves_that_make_progress_are_no_stall():
    def write_slowly(trainer):
        for _ in range(50):
            Path("scratch").write_bytes(bytes(1_000_000))
            time.sleep(0.02)

    callbacks = ("pre-eval-step", lambda trainer: time.sleep(0.02)), ("pre-save", write_slowly)
    settings = {"output_dir": "run", "stall_minutes": MINUTES, "save_at_end": True}
    linear([1], *callbacks, eval_data=floats(range(50)), **settings).train()
    assert "Stalled" not in log()


def test_a_run_that_diverges_says_so_in_status_and_exit_code(capsys):
    settings = ["max_steps=2", "batch_size=1", "learning_rate=1e38", "eval_every=null"]
    assert main(["demo", "output_dir=run", "warmup_steps=0", *settings]) == 1
    assert "diverged (the weights are not finite" in status(capsys)


def rank_of_job(rank, port, settings):
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2"}
    ranks = {"RANK": str(rank), "LOCAL_RANK": str(rank)}
    return started(TESTS / "job.py", "run", json.dumps(settings), **place, **ranks)


@pytest.mark.slow
@pytest.mark.parametrize("frozen", [False, True])
def test_a_stuck_rank_is_named_and_the_job_ends(frozen, capsys):
    port, both = free_port(), {"stall_minutes": 2 / 60, "timeout_minutes": 6 / 60}
    with (
        rank_of_job(0, port, both) as waiting,
        rank_of_job(1, port, both | {"pause_at": 3}) as stuck,
    ):
        wait_for(Path("waiting-1").exists)
        if frozen:
            os.kill(stuck.pid, signal.SIGSTOP)
        said = "rank 1 does not respond" if frozen else "rank 1 has made no progress"
        wait_for(lambda: f"stalled ({said}" in status(capsys))
        assert waiting.wait(60) == 1
        assert frozen or (stuck.wait(60) == 1 and "in wait_for_signal" in log())
        stuck.kill()
    error = result("run")["error"]
    assert error["rank"] == 1 and said in error["message"] and "timeout_minutes" in error["message"]
    assert "failed" in status(capsys)
