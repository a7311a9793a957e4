"""`Track` against the trackers' own local stores."""

import contextlib
import json
import math
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest
from accelerate import tracking
from support import at_step, floats, linear

from callback_trainer import ConfigError, Histogram, Image, Table, Text, Track, TrainingError
from callback_trainer.integrations.trackers import outbox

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
def service(monkeypatch):
    """A tracker that raises `error` while that is set."""

    class Service(tracking.GeneralTracker):
        name, requires_logging_directory, tracker = "service", False, None
        error, seconds, tries, steps = None, 0, [], []

        def __init__(self, project):
            self.answer()

        def answer(self):
            self.tries.append(self.error)
            if self.error:
                time.sleep(self.seconds)
                raise self.error

        def log(self, values, step):
            self.answer()
            self.steps.extend([step] if "loss" in values else [])

        def finish(self):
            self.answer()

    monkeypatch.setitem(tracking.LOGGER_TYPE_TO_CLASS, "service", Service)
    return Service


def failing(service, error, step):
    return at_step(step, lambda trainer: setattr(service, "error", error))


@pytest.mark.parametrize("error", [ConnectionError("no route"), RuntimeError("busy")])
def test_a_tracker_gets_what_it_missed_while_it_failed(service, error, capsys):
    job("service", failing(service, error, 2), failing(service, None, 4), max_steps=5).train()
    assert sorted(service.steps) == [1, 2, 3, 4, 5]
    shown = capsys.readouterr().err
    assert shown.count("Track: service failed") == 1 and "lacks" not in shown


def test_a_tracker_that_is_down_at_the_start_is_started_later(service):
    service.error = ConnectionError("no route")
    job("service", failing(service, None, 3), max_steps=4).train()
    assert service.steps == [1, 2, 3, 4]


def test_a_tracker_that_hangs_to_the_end_is_left_alone_and_reported(service, monkeypatch, capsys):
    monkeypatch.setattr(outbox, "_SLOW_SECONDS", 0)
    monkeypatch.setattr(outbox, "_PAUSE_FACTOR", 1e6)
    service.seconds = 0.01
    trainer = job("service", failing(service, TimeoutError("slow"), 2), max_steps=6)
    assert trainer.train().global_step == 6
    assert len(list(filter(None, service.tries))) == 3  # at step 2, at the end, and to finish
    assert "lacks values of steps 2 to 6: TimeoutError: slow" in capsys.readouterr().err


def test_a_wrong_set_up_is_refused_before_training_but_never_a_resumed_run(service):
    service.error = RuntimeError("not logged in")
    trainer = job("service")
    with pytest.raises(ConfigError, match="cannot start service: RuntimeError: not logged in"):
        trainer.train()
    assert trainer.global_step == 0
    linear([1] * 9, output_dir="run", save_at_end=True, max_steps=1).train()
    assert job("service").train().global_step == 2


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


def test_names_that_mlflow_refuses_arrive_under_plainer_ones(mlflow):
    numbers = {"acc@1": 1.0, "a+": 2.0, "a*": 3.0, "../up": 4.0, "kept/as is": 5.0}
    job("mlflow", ("post-log", lambda trainer, metrics: metrics | numbers)).train()
    (run,) = runs_in(mlflow)
    for value, name in enumerate(["acc_at_1", "a_", "a__", "___up", "kept/as is"], 1):
        history = mlflow.MlflowClient().get_metric_history(run.info.run_id, name)
        assert [(metric.step, metric.value) for metric in history] == [(1, value), (2, value)]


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
    with contextlib.suppress(ZeroDivisionError, SystemExit, TrainingError):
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
        job("wandb", at_step(4, log_media), max_steps=4).train()
    finally:
        wandb.teardown()
    (run_id,) = json.loads(Path("run/trackers.json").read_text()).values()
    assert endings == [(run_id, 1), (run_id, 0)]
    kinds = {folder.name for folder in tmp_path.glob("wandb/offline-*/files/media/*")}
    assert kinds == {"images", "html", "table"}
    assert "Track:" not in Path("run/train.log").read_text()


def log_media(trainer):
    trainer.log(
        {
            "my/picture": Image([[0.0, 1.0]]),
            "spread": Histogram([0, 1, 1, 4], bins=2),
            "answer": Text("<img src=x>\n\n![a](b)"),
            "rows": Table([{"a": "=1", "b": "<b>"}, {"a": 2}]),
        }
    )


def test_tensorboard_gets_media_in_its_own_forms(capsys):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorboard.plugin_util import markdown_to_safe_html

    job("tensorboard", at_step(1, log_media)).train()
    events = EventAccumulator("run/tensorboard").Reload()
    assert [(e.step, e.width, e.height) for e in events.Images("my/picture")] == [(1, 2, 1)]
    assert events.Histograms("spread")[0].histogram_value.bucket == [3, 1]
    answer, rows = (
        markdown_to_safe_html(events.Tensors(f"{name}/text_summary")[0].tensor_proto.string_val[0])
        for name in ("answer", "rows")
    )
    assert answer == "<pre>&lt;img src=x&gt;\n\n![a](b)</pre>"
    assert "<td>=1</td><td>&lt;b&gt;</td>" in rows
    assert "Track:" not in capsys.readouterr().err


def test_mlflow_gets_media_as_artifacts(mlflow):
    job("mlflow", at_step(1, log_media)).train()
    (folder,) = Path("mlruns").rglob("step-1")
    names = sorted(file.name for file in folder.iterdir())
    assert names == ["answer.txt", "my_2Fpicture.png", "rows.csv", "spread.json"]
    assert '"\'=1"' in (folder / "rows.csv").read_text()


def test_a_tracker_without_a_form_for_media_gets_the_rest(notebook, capsys):
    job("notebook", at_step(1, log_media)).train()
    assert {(1, "answer"), (1, "loss"), (2, "loss")} <= set(notebook)
    assert "has no form for the Image 'my/picture'" in capsys.readouterr().err
