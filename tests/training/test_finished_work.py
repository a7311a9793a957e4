"""What has been trained is not lost to an error, a signal, a NaN or a damaged report."""

import json
import math
import shutil
import signal
import sys
import types
from pathlib import Path

import datasets
import pytest
import torch
from support import (
    Augmented,
    StatefulStream,
    ask,
    at_step,
    floats,
    hard_job,
    linear,
    net,
    outcome,
    recorder,
    records,
    regression,
    result,
    steps_in,
)

from callback_trainer import CheckpointError, TrainingError
from callback_trainer.checkpoint import dcp


def fail(trainer):
    raise MemoryError


@pytest.mark.slow
@pytest.mark.parametrize("data", [Augmented, StatefulStream])
@pytest.mark.parametrize(
    ("event", "step", "limit"),
    [
        ("pre-log", 4, 9),
        ("post-log", 6, 9),
        ("pre-eval-step", 3, 9),
        ("post-evaluate", 9, 9),
        ("pre-export", 9, 9),
        ("pre-eval-step", 5, 5),
    ],
)
def test_an_error_between_updates_saves_and_the_resumed_run_serves_the_rest(
    data, event, step, limit
):
    def job(run, *callbacks):
        settings = {"max_steps": limit, "export_at_end": True, "metric_for_best": "loss"}
        return hard_job(run, *callbacks, data=data(13), **settings)

    whole = job("whole")
    whole.train()
    with pytest.raises(MemoryError):
        job("run", at_step(step, fail, event)).train()
    assert (steps_in("run/checkpoints")[-1], result("run")["status"]) == (step, "failed")
    resumed = job("run")
    resumed.train()
    assert outcome(resumed) == outcome(whole)
    assert (steps_in("run/exports"), resumed.state.best_step) == ([limit], whole.state.best_step)
    seen = []
    job("run", *recorder(seen, "log", "evaluate", "epoch", "save")).train()
    assert seen == []


def whose_last_save_failed(monkeypatch, async_save):
    def full(*args):
        raise CheckpointError("The disk is full.")

    trainer = linear([1, 2], output_dir="run", save_at_end=True, async_save=async_save)
    with monkeypatch.context() as patch, pytest.raises(CheckpointError, match="full"):
        patch.setattr(dcp, "write_safetensors", full)
        trainer.train()
    return trainer


@pytest.mark.parametrize("async_save", [False, True])
def test_a_save_that_failed_is_made_up_for(async_save, monkeypatch):
    trainer = whose_last_save_failed(monkeypatch, async_save)
    trainer.train()
    assert (steps_in("run/checkpoints"), result("run")["status"]) == ([2], "finished")


def test_an_error_saves_the_last_update_although_a_save_of_the_run_before_failed(monkeypatch):
    trainer = whose_last_save_failed(monkeypatch, async_save=True)
    trainer.config.epochs = 3
    trainer.add_callback(at_step(5, fail, "pre-step"))
    with pytest.raises(MemoryError):
        trainer.train()
    assert steps_in("run/checkpoints")[-1:] == [5]


def test_a_save_in_the_background_is_committed_after_an_error():
    seen = []
    callbacks = at_step(2, ask("save")), at_step(2, fail, "pre-step"), *recorder(seen, "commit")
    with pytest.raises(MemoryError):
        linear(range(5), *callbacks, output_dir="run", async_save=True).train()
    assert (seen, result("run")["latest_checkpoint"]["step"]) == ([("commit", 2)], 2)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({}, [3, 6, 9]), ({"save_every": 4}, [3, 7]), ({"snapshot_minutes": None}, [])],
)
def test_a_snapshot_comes_half_an_hour_after_the_last_save(settings, expected, monkeypatch):
    clock, seen = types.SimpleNamespace(now=0), []
    clock.monotonic = lambda: clock.now
    monkeypatch.setattr("callback_trainer.training.inbox.time", clock)
    tick = "pre-step", lambda trainer: setattr(clock, "now", clock.now + 11 * 60)
    linear(range(10), tick, *recorder(seen, "snapshot"), **settings).train()
    assert [step for _, step in seen] == expected


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("async_save", [False, True])
def test_a_state_that_is_not_finite_replaces_none_and_is_not_resumed(bad, async_save):
    settings = {"output_dir": "run", "save_every": 1, "export_every": 1, "keep_last": 1}
    spoil = at_step(
        2,
        lambda trainer: setattr(trainer.model.w, "grad", trainer.model.w.grad * bad),
        "pre-optimizer-step",
    )
    with pytest.raises(TrainingError, match="has diverged"):
        linear(
            [1, 2, 3, 4, 5], spoil, async_save=async_save, skip_nonfinite=False, **settings
        ).train()
    assert (steps_in("run/checkpoints"), steps_in("run/exports")) == ([2, 5], [2])
    assert result("run")["status"] == "diverged"
    mended = linear([1, 2, 3, 4, 5], **settings)
    mended.train()
    assert (mended.model.w.item(), result("run")["status"]) == (pytest.approx(-1.5), "finished")


def test_a_mask_of_infinities_is_no_divergence():
    model = net()
    model.register_buffer("mask", torch.tensor([0, -math.inf]))
    regression(model=model, output_dir="run", save_every=1, keep_last=1).train()
    assert (steps_in("run/checkpoints"), result("run")["status"]) == ([3], "finished")


@pytest.mark.parametrize(
    ("step", "event"), [(3, "pre-eval-step"), (9, "pre-eval-step"), (6, "post-step")]
)
def test_a_signal_does_not_wait_for_an_evaluation_which_the_resumed_run_makes(step, event):
    whole = hard_job("whole")
    whole.train()
    seen, send = [], at_step(step, lambda trainer: signal.raise_signal(signal.SIGTERM), event)
    with pytest.raises(SystemExit):
        hard_job("run", send, *recorder(seen, "eval-step")).train()
    assert seen.count(("eval-step", step)) <= 1 and steps_in("run/checkpoints") == [step]
    resumed = hard_job("run")
    resumed.train()
    assert outcome(resumed) == outcome(whole)


@pytest.mark.parametrize("run", ["other", "first"])
def test_the_same_program_with_a_path_to_resume_goes_on_from_its_own_checkpoints(run):
    linear(range(9), output_dir="first", save_every=2, max_steps=4).train()
    seen = []
    for _ in range(3):
        callbacks = ("post-optimizer-step", ask("pause")), *recorder(seen, "step")
        settings = {"output_dir": run, "resume": "first/checkpoints/step-2", "keep_last": 1}
        linear(range(9), *callbacks, **settings).train()
    assert [step for _, step in seen] == [3, 4, 5]


def test_another_learning_rate_goes_back_to_the_path_again():
    settings = {"output_dir": "run", "save_every": 2}
    linear([1] * 4, learning_rate=1, **settings).train()
    for rate in (2, 3):
        trainer = linear([1] * 4, learning_rate=rate, resume="run/checkpoints/step-2", **settings)
        trainer.train()
        assert trainer.model.w.item() == -2 - 2 * rate


def test_exiting_with_zero_is_no_failure():
    for code, status in [(0, "stopped"), (3, "failed")]:
        leave = at_step(2, lambda trainer, code=code: sys.exit(code), "post-log")
        with pytest.raises(SystemExit):
            linear(range(4), leave, log_every=1, output_dir=status).train()
        assert (result(status)["status"], steps_in(f"{status}/checkpoints")) == (status, [2])


@pytest.mark.parametrize("shuffled", [False, True])
def test_a_datasets_stream_loses_no_example_to_a_pause_or_an_error(shuffled):
    def seen_by(*runs):
        seen = []
        for callbacks in runs:
            rows = datasets.Dataset.from_dict({"n": list(range(24))}).to_iterable_dataset(3)
            rows = (rows.shuffle(seed=1, buffer_size=7) if shuffled else rows).map(dict)
            take = "pre-step", lambda trainer, batch: seen.extend(batch["n"].tolist()) or batch["n"]
            settings = {"output_dir": str(len(runs)), "batch_size": 4, "epochs": 2}
            trainer = linear(rows, *callbacks, take, **settings)
            try:
                trainer.train()
            except MemoryError:
                trainer.callbacks.remove(callbacks[0])
                trainer.train()
        return seen

    broken = seen_by([at_step(2, ask("pause"))], [at_step(8, fail, "pre-step")])
    assert broken == seen_by([]) and len(broken) == 48


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("train_result.json", lambda text: text[:40]),
        ("train_result.json", lambda text: '{"latest_checkpoint": {"path": 3}}'),
        ("train_result.json", lambda text: "[" * 100_000),
        ("metrics.jsonl", lambda text: text[:-9]),
        ("metrics.jsonl", lambda text: text.replace("\n", "\r\n")),
        ("metrics.jsonl", lambda text: "\ufeff" + text + '{"step": Infinity}\n\0\0'),
        ("metrics.jsonl", lambda text: text.replace('"step": 3,', '"step":3 ,')),
    ],
)
def test_a_damaged_report_blocks_no_resume_and_costs_no_record(name, damage):
    linear(range(5), output_dir="run", log_every=1, save_at_end=True, max_steps=3).train()
    file = Path("run", name)
    file.write_bytes(damage(file.read_text()).encode())
    history = linear(range(5), output_dir="run", log_every=1).train().log_history
    assert [record["step"] for record in history] == [1, 2, 3, 4, 5]
    assert [
        json.loads(line) for line in Path("run/metrics.jsonl").read_bytes().splitlines()
    ] == history


def test_a_removed_run_folder_is_reported_and_made_again(capsys):
    remove = at_step(2, lambda trainer: shutil.rmtree("run"))
    linear(range(4), remove, output_dir="run", log_every=1, save_at_end=True).train()
    assert "seems to have been removed" in capsys.readouterr().err
    assert (len(records("run")), steps_in("run/checkpoints")) == (4, [4])
    assert result("run")["status"] == "finished"


def test_a_checkpoint_without_its_run_resumes_with_its_last_record():
    linear(floats(range(4)), output_dir="run", log_every=1, save_every=2).train()
    shutil.move("run/checkpoints/step-2", "alone")
    shutil.rmtree("run")
    history = linear(range(4), resume="alone", log_every=1).train().log_history
    assert [record["step"] for record in history] == [2, 3, 4]


@pytest.mark.parametrize("name", ["metrics.jsonl", "state.json"])
def test_a_failed_read_erases_nothing(name, monkeypatch):
    settings = {"output_dir": "run", "log_every": 1, "save_at_end": True}
    linear([1, 2], **settings).train()
    read_bytes = Path.read_bytes

    def fail(path):
        if path.name == name:
            raise OSError(5, "Input/output error")
        return read_bytes(path)

    with monkeypatch.context() as patch, pytest.raises(CheckpointError, match="Cannot read"):
        patch.setattr(Path, "read_bytes", fail)
        linear([1, 2], epochs=2, **settings).train()
    linear([1, 2], epochs=2, **settings).train()
    assert [record["step"] for record in records("run")] == [1, 2, 3, 4]


def test_a_first_ctrl_c_does_not_abort_the_save_that_sigterm_asked_for():
    term = "post-step", lambda trainer: signal.raise_signal(signal.SIGTERM)
    ctrl_c = "pre-save", lambda trainer: signal.raise_signal(signal.SIGINT)
    with pytest.raises(SystemExit):
        linear([1, 2], term, ctrl_c, output_dir="run").train()
    assert steps_in("run/checkpoints") == [1]
