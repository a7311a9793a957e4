"""`Track` against the trackers' own local stores."""

import contextlib
import json
import math
import shutil
import signal
import sys
from pathlib import Path

import pytest
from accelerate import tracking
from support import at_step, floats, linear

from callback_trainer import Track

pytestmark = pytest.mark.filterwarnings("ignore")  # the trackers' own deprecations


def job(tracker, *callbacks, **settings):
    defaults = {"output_dir": "run", "log_every": 1, "save_at_end": True, "max_steps": 2}
    return linear([1] * 9, Track(tracker), *callbacks, **defaults | settings)


@pytest.fixture
def notebook(monkeypatch):
    rows = []

    class Notebook(tracking.GeneralTracker):
        name, requires_logging_directory, tracker = "notebook", False, None

        def __init__(self, project):
            pass

        def log(self, values, step):
            rows.extend((step, name) for name in values)

    monkeypatch.setitem(tracking.LOGGER_TYPE_TO_CLASS, "notebook", Notebook)
    return rows


def test_a_registered_tracker_gets_each_number_of_the_history_once(notebook):
    def note(trainer):
        trainer.record("size", 1.0)

    for steps in (3, 6):
        extra = ("post-commit", note)
        trainer = job(
            "notebook", extra, max_steps=steps, log_every=2, save_every=1, eval_data=floats([1])
        )
        trainer.train()
    history = [(r["step"], name) for r in trainer.state.log_history for name in r if name != "step"]
    assert len(set(notebook)) == len(notebook) and set(history) <= set(notebook)
    assert [step for step, name in notebook if name == "loss"] == [2, 3, 4, 6]


@pytest.fixture
def mlflow(monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    module = pytest.importorskip("mlflow")
    module.set_tracking_uri((tmp_path / "mlruns").as_uri())
    return module


def runs_in(mlflow):
    return mlflow.search_runs(experiment_names=["callback_trainer"], output_format="list")


def test_a_resumed_run_goes_on_with_its_mlflow_run_and_a_branch_gets_its_own(mlflow):
    job("mlflow").train()
    job("mlflow", max_steps=4).train()
    (run,) = runs_in(mlflow)
    losses = mlflow.MlflowClient().get_metric_history(run.info.run_id, "loss")
    assert [loss.step for loss in losses] == [1, 2, 3, 4]
    assert (run.data.params["max_steps"], run.data.tags["resumed.max_steps"]) == ("2", "4")
    job("mlflow", max_steps=5, output_dir="branch", resume="run/checkpoints/step-2").train()
    assert len(runs_in(mlflow)) == 2


def test_a_lost_mlflow_run_does_not_prevent_a_resume(mlflow, capsys):
    job("mlflow").train()
    (run,) = runs_in(mlflow)
    shutil.rmtree(Path("mlruns", run.info.experiment_id, run.info.run_id))
    assert job("mlflow", max_steps=4).train().global_step == 4
    assert f"takes over from {run.info.run_id}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        (lambda trainer: 1 / 0, "FAILED"),
        (lambda trainer: trainer.model.w.data.fill_(math.nan), "FAILED"),
        (lambda trainer: sys.exit(3), "FAILED"),
        (lambda trainer: sys.exit(0), "FINISHED"),
        (lambda trainer: signal.raise_signal(signal.SIGTERM), "KILLED"),
    ],
)
def test_mlflow_shows_how_the_run_ended(mlflow, ending, status):
    with contextlib.suppress(ZeroDivisionError, SystemExit):
        job("mlflow", at_step(1, ending)).train()
    assert [run.info.status for run in runs_in(mlflow)] == [status]


@pytest.mark.slow
def test_wandb_goes_on_with_its_run_and_shows_a_failure(monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    wandb = pytest.importorskip("wandb")
    endings, finish = [], wandb.Run.finish

    def noted_finish(run, exit_code):
        endings.append((run.id, exit_code))
        finish(run, exit_code)

    monkeypatch.setattr(wandb.Run, "finish", noted_finish)
    try:
        with pytest.raises(ZeroDivisionError):
            job("wandb", at_step(3, lambda trainer: 1 / 0), max_steps=4, save_every=1).train()
        job("wandb", max_steps=4).train()
    finally:
        wandb.teardown()
    (run_id,) = json.loads(Path("run/trackers.json").read_text()).values()
    assert endings == [(run_id, 1), (run_id, 0)]
