"""Damaged checkpoints, and faults in the middle of a save."""

import errno
import itertools
import json
import os
import resource
import shutil
import threading
from pathlib import Path

import pytest
from support import hard_job, linear, outcome, regression, result, steps_in
from torch import nn

from callback_trainer import CheckpointError
from callback_trainer.checkpoint import tensor_files
from callback_trainer.checkpoint.manifest import verify

FILES = ["manifest.json", "state.json", "rank-0.json", "tensors.json", "tensors-0-0.safetensors"]


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) * 3 // 4] ^= 1
    path.write_bytes(data)


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


@pytest.mark.parametrize("damage", [flip, truncate, Path.unlink])
@pytest.mark.parametrize("name", FILES)
def test_a_damaged_checkpoint_is_named_and_the_older_one_used(name, damage, capsys):
    whole = hard_job("run", save_every=5)
    whole.train()
    damage(Path("run/checkpoints/step-9", name))
    resumed = hard_job("run", keep_last=1)
    resumed.train()
    message = capsys.readouterr().err
    assert "Cannot resume from checkpoints/step-9" in message and name in message
    assert "Resuming from " + str(Path("run/checkpoints/step-5").absolute()) in message
    assert outcome(resumed) == outcome(whole)
    assert verify(Path("run/checkpoints/step-9")).step == 9


def test_if_none_verifies_it_refuses_and_keeps_them():
    linear([1, 2], output_dir="run", save_every=1).train()
    for step in (1, 2):
        flip(Path(f"run/checkpoints/step-{step}/state.json"))
    with pytest.raises(CheckpointError, match="No checkpoint.*step-2.*step-1"):
        linear([1, 2], output_dir="run").train()
    assert (steps_in("run/checkpoints"), result("run")["status"]) == ([1, 2], "finished")


def test_a_newer_format_is_refused_and_not_passed_over():
    linear([1, 2], output_dir="run", save_every=1).train()
    manifest = Path("run/checkpoints/step-2/manifest.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 4}))
    with pytest.raises(CheckpointError, match="step-2/manifest.json has format version 4.*Upgrade"):
        linear([1, 2], output_dir="run").train()


def test_another_model_is_refused_before_anything_changes():
    regression(output_dir="run", save_at_end=True).train()
    recipe = Path("run/config.yaml").read_text()
    other = regression(model=nn.Sequential(nn.Linear(4, 1)), output_dir="run", epochs=2)
    with pytest.raises(
        CheckpointError,
        match=r"step-3 is a checkpoint of another run.*had out_features 8 in 0, and has 1",
    ):
        other.train()
    assert (other.global_step, result("run")["status"]) == (0, "finished")
    assert Path("run/config.yaml").read_text() == recipe


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("nowhere", "no such folder"),
        ("run", "no manifest.json"),
        ("run/exports/step-1", "is an export"),
    ],
)
def test_a_path_that_is_no_checkpoint(path, message):
    linear([1], output_dir="run", export_every=1).train()
    with pytest.raises(CheckpointError, match=f"{path}.*{message}"):
        linear([1], resume=path).train()


@pytest.mark.parametrize(
    "settings", [{"save_every": 1}, {"save_every": 1, "async_save": True}, {"export_every": 1}]
)
def test_a_full_disk_is_explained_and_the_earlier_checkpoint_loads(settings):
    def job(**more):
        model = nn.Sequential(nn.Linear(4, 30_000), nn.Linear(30_000, 1))
        return regression(model=model, output_dir="run", keep_last=1, **more)

    job(max_steps=1, save_at_end=True).train()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, limits[1]))  # the kernel refuses the write
    try:
        with pytest.raises(
            CheckpointError, match="Cannot write .*step-2.*safetensors: .*Free some space"
        ):
            job(**settings).train()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.name for path in Path("run").glob("*/*step-*")] == ["step-1"]
    assert result("run")["status"] == "failed"
    assert job().train().global_step == 3


def test_a_read_only_folder_is_explained(monkeypatch):
    def refuse(path, *args, **kwargs):  # the tests may run as root, whom no permission stops
        raise OSError(errno.EROFS, os.strerror(errno.EROFS), str(path))

    monkeypatch.setattr(Path, "mkdir", refuse)
    with pytest.raises(
        CheckpointError, match="Cannot write .*run: Read-only file system.*writable"
    ):
        linear([1], output_dir="run").train()


class Killed(BaseException):
    """From here on the process does nothing more to the disk."""


OPERATIONS = [
    *((os, name) for name in ("mkdir", "rename", "replace", "unlink", "rmdir", "fsync")),
    (Path, "write_text"),
    (tensor_files, "save_file"),
]


@pytest.mark.slow
@pytest.mark.parametrize(
    "fault", [Killed(), OSError(errno.EIO, "Input/output error")], ids=["kill", "error"]
)
@pytest.mark.parametrize("again", [False, True], ids=["new step", "same step"])
def test_a_fault_at_each_write_rename_and_delete_leaves_an_exact_resume(fault, again):
    settings = {"save_every": 2, "keep_last": 1, "epochs": 2}
    whole = hard_job("whole", **settings)
    whole.train()

    def inject(patch, at, calls):
        def failing(original):
            def operation(*args, **kwargs):
                if threading.current_thread() is not threading.main_thread():  # the heartbeat
                    return original(*args, **kwargs)
                calls.append(original)
                if len(calls) == at or (len(calls) > at and isinstance(fault, Killed)):
                    raise fault
                return original(*args, **kwargs)

            return operation

        for holder, name in OPERATIONS:
            patch.setattr(holder, name, failing(getattr(holder, name)))

    for at in itertools.count(1):
        calls, saves = [], []
        with pytest.MonkeyPatch.context() as patch:

            def faulty_save(trainer, at=at, calls=calls, saves=saves, patch=patch):
                if trainer.global_step == 4 and not saves:
                    saves.append(4)
                    if again:
                        trainer.save()
                    inject(patch, at, calls)
                yield
                if saves and calls:
                    raise Killed

            with pytest.raises((Killed, CheckpointError)):
                hard_job("run", ("around-save", faulty_save), **settings).train()
        assert all(verify(path) for path in Path("run/checkpoints").glob("step-*"))
        steps = []
        resumed = hard_job(
            "run",
            ("post-load", lambda t, *, _=0, steps=steps: steps.append(t.global_step)),
            **settings,
        )
        resumed.train()
        assert steps[0] in ((4,) if again else (2, 4))
        assert outcome(resumed) == outcome(whole), at
        assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-6"]
        shutil.rmtree("run")
        if len(calls) < at:
            break
    assert at > 20
