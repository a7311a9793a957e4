"""`trace_callbacks`, `check` and `plot`."""

import json
import math
import sys
from pathlib import Path

import pytest
import torch
from support import floats, linear, regression, weights

from callback_trainer import CallbackMixin, Skip, callback_wrapper, trace_callbacks
from callback_trainer.cli.main import main
from callback_trainer.diagnostics import trace as tracing
from callback_trainer.diagnostics.plot import plot_runs


class Thing(CallbackMixin):
    @callback_wrapper
    def step(self, items, factor=1):
        return [item * factor for item in items]


def test_a_slow_callback_tops_the_trace(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(tracing, "time", type("Clock", (), {"perf_counter": lambda: now[0]}))

    def slow(trainer):
        now[0] += 5

    def enclosing(trainer):
        now[0] += 1
        yield
        now[0] += 1

    trainer = regression(("post-loss", slow), ("around-step", enclosing))
    with trace_callbacks(trainer) as trace:
        trainer.train()
    found = [(t.name, t.calls, t.own_seconds) for t in trace.tallies[:2]]
    assert found == [("post-loss slow", 3, 15), ("around-step enclosing", 3, 6)]
    assert next((t.seconds, t.own_seconds) for t in trace.tallies if t.name == "train") == (21, 0)
    assert trace.table().splitlines()[1].split() == ["post-loss", "slow", "3", "15000.0", "15000.0"]


def test_it_says_what_each_callback_did_and_leaves_nothing_behind():
    def replaces(self, items, factor):
        return items, 3

    def edits(self, items):
        items[0].add_(1)

    def appends(self, result):
        result.append(None)

    def replaces_result(self, result, items):
        return result[:1]

    def watches(self, items):
        return items

    def skips(self, items):
        if len(items) > 1:
            raise Skip
        yield

    thing = Thing()
    with trace_callbacks(thing) as trace:
        for callback in (replaces, edits, watches):
            thing.add_callback("pre-step", callback)
        thing.add_callback("around-step", skips)
        thing.add_callback("post-step", appends)
        thing.add_callback("post-step", replaces_result)
        assert (thing.step([torch.ones(1)]), thing.step([torch.ones(1)] * 2)) == ([6], None)
    thing.step([torch.ones(1)])
    assert {t.callback: dict(t.changes) for t in trace.tallies} == {
        "": {},
        "replaces": {"replaced factor": 2},
        "edits": {"changed items in place": 2},
        "watches": {},
        "skips": {"skipped the call": 1},
        "appends": {"changed result in place": 1},
        "replaces_result": {"replaced result": 1},
    }


def test_the_timeline_is_bounded_and_the_profiler_gets_the_names():
    plain = regression()
    plain.train()
    traced = regression(("pre-step", lambda trainer: None))
    with (
        torch.profiler.profile(acc_events=True) as profile,
        trace_callbacks(traced, max_events=5) as trace,
    ):
        traced.train()
    trace.save("timeline.json")
    events = json.loads(Path("timeline.json").read_text())["traceEvents"]
    assert (len(events), events[-1]["name"], events[-1]["ph"]) == (5, "train", "X")
    assert all(
        events[-1]["ts"] <= event["ts"] and event["dur"] <= events[-1]["dur"] for event in events
    )
    assert {event.name for event in profile.events()} >= {
        "step",
        "optimizer-step",
        "pre-step <lambda>",
    }
    assert torch.equal(weights(plain), weights(traced))


def test_the_trace_flag(capsys):
    assert main(["demo", "width=8", "max_steps=2", "output_dir=run", "--trace"]) == 0
    assert "replaced batch (2x)" in capsys.readouterr().out
    assert json.loads(Path("run/trace-rank-0.json").read_text())["traceEvents"]


SOURCE = """
import time
from support import Drift, Regression, net, points

class Job(Regression):
    def create_model(self):
        return net(0.1)
    def create_data(self, split):
        return points()

class Timer:
    def pre_step_callback(self, trainer):
        self.started = time.time()

class Forgetful:
    def __init__(self):
        self.seen = 0
    def post_loss_callback(self, trainer, loss):
        self.seen += 1
        return loss * self.seen

class Uploader:
    def post_commit_callback(self, trainer, path):
        path.upload()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("callbacks", "code", "expected"),
    [
        (
            "job.py:Drift, job.py:Timer, EMA",
            0,
            ["ok: 4 x update, 2 x evaluate, 2 x checkpoint, 1 x export", "ok: a resume"],
        ),
        (
            "job.py:Timer, job.py:Forgetful",
            1,
            ["FAILED: Forgetful.seen changes", "FAILED: the resumed run"],
        ),
        (
            "job.py:Uploader",
            1,
            ["path.upload()", "post-commit callback Uploader", "FAILED: the run crashed"],
        ),
    ],
)
def test_check(callbacks, code, expected, capsys):
    Path("job.py").write_text(SOURCE)
    Path("recipe.yaml").write_text(
        f"trainer: job.py:Job\noutput_dir: run\ncallbacks: [{callbacks}]"
    )
    assert main(["check", "recipe.yaml"]) == code
    printed = capsys.readouterr().out
    assert [text for text in expected if text not in printed] == []
    assert "Timer" not in printed and not Path("run").exists()


def test_plot_draws_each_runs_curves(capsys, monkeypatch):
    linear([1, 1, math.nan], eval_data=floats([3]), log_every=1, output_dir="_a$^$").train()
    linear([2], output_dir="b").train()
    with Path("b/metrics.jsonl").open("a") as file:
        file.write('{"step": 2, "l')
    figure = plot_runs([Path("_a$^$"), Path("b")], Path("both.png"))
    assert [axes.get_title() for axes in figure.axes] == [
        "loss",
        "eval_loss",
        "learning rate",
        "samples per second",
    ]
    assert list(figure.axes[0].lines[0].get_ydata())[:2] == pytest.approx([0, -0.1])
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["_a$^$", "b"]
    assert (main(["plot", "b"]), main(["plot", "."])) == (0, 2)
    assert Path("b/plot.png").read_bytes().startswith(b"\x89PNG")
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert main(["plot", "b"]) == 2
    assert "'plot' extra" in capsys.readouterr().err
