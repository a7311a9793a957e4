"""Odd mounts, lost terminals, URLs for folders, and text that a terminal would obey."""

import errno
import fcntl
import io
import os
import stat
import sys
from pathlib import Path

import pytest
from support import at_step, linear, steps_in

from callback_trainer import CheckpointError, UserError, build_trainer
from callback_trainer.cli.main import main


def failing_with(code):
    def fail(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    return fail


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_without_locks_a_run_works_and_a_second_one_is_still_refused(monkeypatch, code):
    def intrude(trainer):
        with pytest.raises(CheckpointError, match="Another train"):
            linear([1], output_dir="run").train()

    monkeypatch.setattr(fcntl, "flock", failing_with(code))
    linear([1, 2], at_step(1, intrude), output_dir="run", save_at_end=True).train()
    assert linear([1, 2], output_dir="run", epochs=2).train().global_step == 4


def test_saves_need_neither_modes_nor_a_flush_of_folders(monkeypatch):
    def files_only(descriptor, fsync=os.fsync):
        is_folder = stat.S_ISDIR(os.fstat(descriptor).st_mode)
        (failing_with(errno.EINVAL) if is_folder else fsync)(descriptor)

    monkeypatch.setattr(os, "fsync", files_only)
    for name in ("chmod", "fchmod"):
        monkeypatch.setattr(os, name, failing_with(errno.EPERM))
    linear([1, 2], output_dir="run", save_at_end=True, export_at_end=True).train()
    assert (steps_in("run/checkpoints"), steps_in("run/exports")) == ([2], [2])


def closed_stream():
    stream = io.StringIO()
    stream.close()
    return stream


@pytest.mark.parametrize("make", [closed_stream, lambda: None])
def test_a_run_without_stderr_only_stops_printing(monkeypatch, make):
    monkeypatch.setattr(sys, "stderr", make())
    linear([1, 2], output_dir="run", progress=True, log_every=1).train()
    assert "Finished at step 2" in Path("run/train.log").read_text()


@pytest.mark.parametrize("connect", [os.pipe, os.openpty])
def test_a_run_outlives_its_pipe_or_terminal_and_leaves_nothing_to_flush(monkeypatch, connect):
    reader, writer = connect()
    with open(writer, "w", buffering=1) as stream, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stream)
        hang_up = at_step(1, lambda trainer: os.close(reader))
        linear([1, 2, 3], hang_up, output_dir="run", progress=True, log_every=1).train()
        print("a later line of the program", file=stream, flush=True)
    assert "Finished at step 3" in Path("run/train.log").read_text()


def test_names_and_messages_stay_text_on_the_terminal_in_the_log_and_in_status(capsys):
    def misbehave(trainer):
        trainer.record("a\x1b[2J\nb\u202e", 1.0)
        trainer.report("one\n2030-01-01 00:00:00 ERROR   two\r\x07")
        if trainer.global_step:
            raise RuntimeError("red\x1b[31m\nstatus     finished")

    with pytest.raises(RuntimeError):
        linear(
            [1, 2], ("pre-step", misbehave), output_dir="run", progress=True, log_every=1
        ).train()
    main(["status", "run"])
    printed, log = capsys.readouterr(), Path("run/train.log").read_bytes().decode()
    for text in (printed.out, printed.err, log):
        assert r"a\x1b[2J\nb\u202e" in text and not set(text) & set("\x1b\r\x07\u202e")
    assert "\n2030" not in log and "\nstatus" not in printed.out


LONG = "k" * 200_000


@pytest.mark.parametrize(
    "recipe",
    [
        {LONG: 1},
        {"trainer": LONG},
        {"optimizer": LONG},
        {"device": LONG},
        {"log_every": LONG},
        {"callbacks": [LONG]},
        {"callbacks": [{"EMA": {LONG: 1}}]},
        {"callbacks": [[1] * 9_000]},
        {"hooks": {LONG: "a:b"}},
    ],
    ids=range(9),
)
def test_a_refusal_is_short_however_long_its_cause(recipe):
    with pytest.raises(UserError) as refusal:
        build_trainer({"trainer": "demo"} | recipe)
    assert len(str(refusal.value)) < 2_000 and str(refusal.value).endswith((".", "?"))


def test_aliases_cannot_multiply_a_long_text():
    Path("recipe.yaml").write_text(f"a: &a {LONG}\nb: [{'*a, ' * 9_000}]\n")
    with pytest.raises(UserError, match="line 2: it expands"):
        build_trainer("recipe.yaml")


URL = "s3://name:secret@bucket/run"


@pytest.mark.parametrize(
    "use",
    [
        lambda: linear([1], output_dir=URL).train(),
        lambda: linear([1], output_dir=Path(URL)).train(),
        lambda: build_trainer({"trainer": "demo"}, [f"output_dir={URL}"]),
        lambda: linear([1], resume=URL).train(),
        lambda: linear([1]).save(URL),
        lambda: linear([1]).export(URL),
        lambda: linear([1]).load(URL),
    ],
)
def test_a_url_never_becomes_a_local_folder(use):
    with pytest.raises(ValueError, match=r"s3://\.\.\. is a URL.*Mirror") as refusal:
        use()
    assert "secret" not in str(refusal.value) and not Path("s3:").exists()
