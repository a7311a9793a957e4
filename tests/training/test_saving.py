"""Saves, their events and their retention."""

import collections
import errno
import json
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from support import (
    ask,
    at_step,
    floats,
    linear,
    recorder,
    regression,
    result,
    steps_in,
    wait_for,
    weights,
)
from torch import nn

from callback_trainer import CheckpointError, HooksConfig, Skip, TrainingError, build_trainer
from callback_trainer.checkpoint import dcp
from callback_trainer.checkpoint.manifest import verify


def scored(*scores):
    return "post-evaluate", lambda trainer, metrics: {"eval_loss": scores[trainer.global_step - 1]}


@pytest.mark.parametrize("async_save", [False, True])
def test_retention_keeps_the_newest_and_the_best(async_save):
    scores = scored(9, 8, 7, 6, float("nan"), 4, 3, 1, 2, 2)
    intervals = {"eval_every": 1, "save_every": 1, "export_every": 3, "keep_last": 1}
    trainer = linear(
        range(10),
        scores,
        eval_data=floats([1]),
        output_dir="run",
        metric_for_best="eval_loss",
        async_save=async_save,
        **intervals,
    )
    state = trainer.train()
    assert (steps_in("run/checkpoints"), steps_in("run/exports")) == ([8, 10], [10])
    assert (state.best_metric, state.best_checkpoint.name) == (1, "step-8")
    best = {"path": "checkpoints/step-8", "step": 8, "metrics": {"eval_loss": 1}}
    assert result("run")["best_checkpoint"] == best
    assert result("run")["latest_export"]["path"] == "exports/step-10"
    assert str(Path.cwd()) not in Path("run/train_result.json").read_text()


def test_a_new_best_is_saved_without_an_interval():
    settings = {"eval_every": 1, "metric_for_best": "loss", "greater_is_better": True}
    linear(
        range(4), scored(1, 3, 2, 3), eval_data=floats([1]), output_dir="run", **settings
    ).train()
    assert steps_in("run/checkpoints") == [1, 2]


def test_retention_deletes_only_what_the_trainer_wrote():
    linear([1], output_dir="run", save_at_end=True).train()
    shutil.copytree("run/checkpoints/step-1", "run/checkpoints/step-0")
    shutil.copytree("run/checkpoints/step-1", "run/checkpoints/step-1-copy")
    for name in ("step-2", "step-3", "step-99"):
        Path("run/checkpoints", name).mkdir()
        Path("run/checkpoints", name, "notes.txt").write_text(name)
    linear([1], output_dir="run", save_every=3, keep_last=1, epochs=6).train()
    names = {path.name for path in Path("run/checkpoints").iterdir()}
    assert names == {"step-0", "step-1-copy", "step-2", "step-6", "step-99"}
    assert len(list(Path("run").rglob("notes.txt"))) == 3


def test_a_pre_callback_redirects_or_skips_and_auto_resume_follows():
    def steer(trainer, destination):
        assert destination == Path("run/checkpoints", f"step-{trainer.global_step}").absolute()
        if trainer.global_step == 1:
            raise Skip
        return f"elsewhere/{destination.name}"

    seen = []
    linear(
        [1, 2], ("pre-save", steer), *recorder(seen, "commit"), output_dir="run", save_every=1
    ).train()
    assert (steps_in("run/checkpoints"), steps_in("elsewhere"), seen) == ([], [2], [("commit", 2)])
    resumed = linear(
        [1, 2], ("pre-step", lambda trainer: pytest.fail("started over")), output_dir="run"
    )
    assert resumed.train().global_step == 2


def test_a_users_folder_is_never_replaced():
    Path("mine").mkdir()
    Path("mine/thesis.txt").write_text("years of work")
    with pytest.raises(CheckpointError, match="mine exists"):
        linear([1]).save("mine")
    assert [path.name for path in Path("mine").iterdir()] == ["thesis.txt"]


@pytest.mark.parametrize("stage", ["save", "snapshot", "export"])
def test_a_stage_called_by_hand_returns_a_whole_folder(stage):
    trainer = linear([1], output_dir="run", async_save=True)
    seen = []
    trainer.add_callback(
        "pre-commit", lambda t, path, step, kind: seen.append((verify(path).kind, step, kind))
    )
    for _ in range(2):
        folder = getattr(trainer, stage)()
    kind = stage.replace("save", "checkpoint")
    assert folder == Path(f"run/{kind}s/step-0").absolute()
    assert seen == [(kind, 0, kind)] * 2
    assert len({path.stat().st_mode for path in folder.iterdir()}) == 1


def test_async_save_copies_the_state_and_commits_later_on_the_training_thread(monkeypatch):
    release, seen, held = threading.Event(), [], []
    write = dcp.write_safetensors
    monkeypatch.setattr(dcp, "write_safetensors", lambda *args: release.wait(60) and write(*args))

    def committed(trainer, path, step):
        seen.append((verify(path).step, trainer.global_step, threading.current_thread()))

    def let_it_finish(trainer):
        assert steps_in("run/checkpoints") == []
        release.set()
        wait_for(lambda: not trainer._loop_parts.checkpointer.writer.is_writing())

    regression(
        at_step(2, ask("save")),
        ("post-save", lambda trainer: held.append(weights(trainer))),
        at_step(4, let_it_finish),
        ("pre-commit", committed),
        output_dir="run",
        async_save=True,
        batch_size=2,
    ).train()
    assert seen == [(2, 4, threading.current_thread())]
    other = regression()
    other.load("run/checkpoints/step-2")
    assert torch.equal(weights(other), held[0])


@pytest.mark.parametrize("goes_on", ["in a new trainer", "from memory"])
def test_an_earlier_best_never_passes_for_one_that_was_lost_in_the_background(goes_on, monkeypatch):
    release, write = threading.Event(), dcp.write_safetensors

    def fail(*args):
        release.wait(60)
        raise OSError(errno.EIO, "Input/output error")

    def spoil_the_second_save(trainer):
        trainer._loop_parts.checkpointer.finish(trainer)
        monkeypatch.setattr(dcp, "write_safetensors", fail)

    def let_it_fail(trainer):
        release.set()
        wait_for(lambda: not trainer._loop_parts.checkpointer.writer.is_writing())
        monkeypatch.setattr(dcp, "write_safetensors", write)

    def job(*callbacks):
        best = {"eval_every": 1, "metric_for_best": "loss", "load_best_at_end": True}
        settings = {"eval_data": floats([1]), "output_dir": "run", "async_save": True}
        return linear([1, 2, 3, 4], scored(2, 1, 3, 3), *callbacks, **best, **settings)

    trainer = job(at_step(2, spoil_the_second_save), at_step(3, let_it_fail))
    with pytest.raises(CheckpointError, match="step-2"):
        trainer.train()
    if goes_on == "from memory":
        with pytest.raises(TrainingError, match="there is no best checkpoint"):
            trainer.train()
    else:
        resumed = job()
        assert resumed.train().best_checkpoint.name == "step-2"
        assert weights(resumed).tolist() == pytest.approx([-0.1 * (1 + 2)])


class Holder:
    def __init__(self, state):
        self.state = state

    def post_step_callback(self, trainer):
        pass

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_many_kinds_of_state_come_back_as_they_were():
    matrix = torch.arange(6.0).view(2, 3)
    state = {
        "plain": [None, True, 2**70, 0.1, float("inf"), "=1\t\udc80é", b"\x00\xff", Path("a/b")],
        "containers": [(1, (2,)), {3}, collections.deque([1], 4), collections.Counter("aab")],
        "mappings": [
            {1: "a", (2, 3): "b"},
            {"__type__": "tuple"},
            collections.defaultdict(list, a=[1]),
        ],
        "numpy": [
            np.arange(6).reshape(2, 3).T,
            np.float32(1.5),
            np.array(2),
            np.array([]),
            np.array(["é"]),
        ],
        "torch": [
            matrix,
            matrix.T,
            matrix[0],
            torch.empty(0, 2),
            torch.tensor(True),
            torch.bfloat16,
        ],
        "more": [matrix.bfloat16(), matrix.to(torch.complex128), matrix.to_sparse(), matrix.shape],
        "a/b": torch.ones(1),
        "a": {"b": torch.zeros(1)},
    }
    linear([1], Holder(state)).save("saved")
    holder = Holder({})
    linear([1], holder).load("saved")
    assert repr(holder.state) == repr(state)


def test_state_that_cannot_be_stored_is_named_before_training_starts():
    trainer = linear([1], Holder({"log": [threading.Lock()]}))
    with pytest.raises(CheckpointError, match="Holder#1/log/0 cannot be stored: it is a lock"):
        trainer.train()
    assert trainer.global_step == 0


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (threading.Lock, "is a lock"),
        (lambda: torch.ones(1, dtype=torch.uint8).view(torch.uint4), "has the dtype torch.uint4"),
        (lambda: torch.nested.nested_tensor([torch.ones(1)]), "is nested"),
        (lambda: torch.ones(1, device="meta"), "is on the meta device"),
    ],
)
def test_a_models_state_is_checked_before_training_too(make, problem):
    class Extended(nn.Linear):
        def get_extra_state(self):
            return make()

    trainer = regression(model=Extended(4, 1))
    with pytest.raises(CheckpointError, match=f"model/_extra_state cannot be stored: it {problem}"):
        trainer.train()
    assert trainer.global_step == 0


@pytest.mark.parametrize("padding", range(4))
def test_complex_tensors_load_wherever_they_lie_in_the_file(padding):
    def job(values):
        model = nn.Linear(4, 1)
        model.register_buffer("p" * (1 + 4 * padding), values)
        model.register_buffer("a", torch.zeros(padding, dtype=torch.float64))
        return regression(model=model)

    values = torch.randn(9, dtype=torch.complex128).conj()
    saved, other = job(values), job(torch.zeros(9, dtype=torch.complex128))
    other.load(saved.save())
    assert torch.equal(next(other.model.buffers()), values)
    with pytest.raises(CheckpointError, match="safetensors lacks the dtype torch.complex128"):
        saved.export()


def test_loading_unpickles_nothing(monkeypatch):
    import pickle

    saved = regression(output_dir="run", save_at_end=True)
    saved.train()
    folder = Path("run/checkpoints/step-3")
    assert {path.suffix for path in folder.iterdir()} == {".json", ".safetensors"}
    for module, name in [
        (pickle, "load"),
        (pickle, "loads"),
        (pickle, "Unpickler"),
        (torch, "load"),
    ]:
        monkeypatch.setattr(module, name, None)
    other = regression()
    other.load(folder)
    assert torch.equal(weights(other), weights(saved))


def test_large_states_are_split_over_files(monkeypatch):
    monkeypatch.setattr(dcp, "_FILE_BYTES", 200)
    saved, other = regression(), regression()
    saved.train()
    assert len(list(saved.save("saved").glob("*.safetensors"))) > 2
    other.load("saved")
    assert torch.equal(weights(other), weights(saved))


@pytest.mark.parametrize("async_save", [False, True])
def test_hooks_fire_10_2_4_and_1_times(async_save):
    calls = collections.defaultdict(list)

    class Hook:
        def __init__(self, name):
            self.name = name

        def connect_trainer(self, trainer):
            calls["connect"].append(self.name)

        def __call__(self, **keywords):
            calls[self.name].append(keywords)

    shared = Hook("any")
    hooks = HooksConfig(
        after_train_step=Hook("step"),
        after_save_dcp=[Hook("dcp"), shared],
        after_save_snapshot=Hook("snapshot"),
        after_save_hf=[Hook("hf"), shared],
    )
    intervals = {"save_every": 5, "snapshot_every": 2, "export_every": 10, "async_save": async_save}
    linear([1] * 10, hooks=hooks, output_dir="run", **intervals).train()
    assert [len(calls[name]) for name in ("step", "dcp", "snapshot", "hf")] == [10, 2, 4, 1]
    assert sorted(calls["connect"]) == ["any", "dcp", "hf", "snapshot", "step"]
    position = {"step": 5, "epoch": 0, "total_step": 10, "total_epoch": 1}
    assert calls["dcp"][0] == {"checkpoint": Path("run/checkpoints/step-5").absolute(), **position}
    fifth = calls["step"][4]
    assert fifth.pop("loss_log") == pytest.approx({"loss": -0.4, "local_loss": -0.4})
    assert fifth.pop("other_log").items() >= {"learning_rate": 0.1, "samples_seen": 5}.items()
    assert fifth == position
    assert steps_in("run/snapshots") == [8]


def test_a_hooks_signature_is_checked_at_construction():
    with pytest.raises(ValueError, match="must accept the keywords checkpoint, step"):
        HooksConfig(after_save_dcp=lambda path: None)
    with pytest.raises(ValueError, match="'after_save_dcp'"):
        HooksConfig(after_save_dpc=print)


def test_hooks_from_a_recipe_survive_its_dump():
    Path("project").mkdir()
    Path("project/my_hooks.py").write_text("""
class Upload:
    def connect_trainer(self, trainer):
        self.trainer = trainer
    def __call__(self, checkpoint, **position):
        self.trainer.uploaded = checkpoint.name

def count(**keywords):
    pass
""")
    recipe = {"trainer": "support:Linear", "batch_size": 1}
    recipe["hooks"] = {
        "after_save_dcp": "my_hooks.py:Upload",
        "after_train_step": ["my_hooks.py:count"],
    }
    Path("project/recipe.json").write_text(json.dumps(recipe))
    parts = {"model": linear([1]).model, "train_data": floats([1])}
    build_trainer("project/recipe.json", **parts).dump_config("dumped.yaml")
    trainer = build_trainer("dumped.yaml", **parts)
    trainer.train()
    assert trainer.uploaded == "step-1"
    assert trainer.config.hooks.after_train_step[0].__name__ == "count"
