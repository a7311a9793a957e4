"""`Mirror` on a local folder, and on an S3 server that runs in this process."""

import shutil
import signal
import threading
from pathlib import Path

import pytest
from fsspec.implementations.local import LocalFileSystem
from support import (
    Augmented,
    Drift,
    Regression,
    ask,
    at_step,
    free_port,
    hard_job,
    net,
    outcome,
    records,
    result,
    steps_in,
    wait_for,
)

from callback_trainer import CheckpointError, Mirror, build_trainer
from callback_trainer.checkpoint.manifest import verify
from callback_trainer.cli.rehearsal import rehearse
from callback_trainer.config.credentials import hide_in_url
from callback_trainer.config.recipes import Recipe
from callback_trainer.integrations.mirror import copier


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(copier, "_LONGEST_PAUSE_SECONDS", 0.01)


def mirrored(*callbacks, run="run", **settings):
    mirror = Mirror(Path("copy").absolute().as_uri())
    return hard_job(run, mirror, *callbacks, **{"save_every": 2} | settings)


def unbroken(**settings):
    whole = hard_job("whole", **{"save_every": 2} | settings)
    whole.train()
    return outcome(whole)


def saved_in(run):
    return {kind: steps_in(Path(run, kind)) for kind in ("checkpoints", "snapshots", "exports")}


def train_until(step, **settings):
    mirrored(at_step(step, ask("pause")), **settings).train()


def replace_upload(monkeypatch, before):
    def put_file(files, source, target, upload=LocalFileSystem.put_file):
        before(target)
        upload(files, source, target)

    monkeypatch.setattr(LocalFileSystem, "put_file", put_file)


@pytest.mark.parametrize("async_save", [False, True])
def test_a_wiped_run_goes_on_to_the_same_bits_and_the_same_retention(async_save):
    settings = {"keep_last": 2, "snapshot_every": 1, "export_every": 2, "eval_every": 1}
    settings |= {"metric_for_best": "loss", "greater_is_better": True, "async_save": async_save}
    train_until(5, **settings)
    shutil.rmtree("run")
    resumed = mirrored(**settings)
    resumed.train()
    assert outcome(resumed) == unbroken(**settings)
    assert saved_in("copy") == saved_in("whole")
    assert all(verify(folder) for folder in Path("copy").glob("*/step-*"))
    assert resumed.state.best_checkpoint.is_dir()
    assert (records("copy"), result("copy")["status"]) == (records("run"), "finished")
    assert "Stopped at step 5" in Path("run/train.log").read_text()


@pytest.mark.parametrize("name", ["state.json", "manifest.json"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda file: file.write_text("{}")])
def test_the_newest_copy_that_verifies_is_fetched(name, damage, capsys):
    train_until(6)
    shutil.rmtree("run")
    damage(Path("copy/checkpoints/step-6", name))
    resumed = mirrored()
    resumed.train()
    assert "Fetched checkpoints/step-4" in capsys.readouterr().err
    assert outcome(resumed) == unbroken() and verify(Path("copy/checkpoints/step-6"))


def test_a_folder_that_is_behind_or_damaged_gets_the_copy(capsys):
    train_until(2, keep_last=1)
    shutil.copytree("run", "old")
    train_until(6, keep_last=1)
    Path("run/checkpoints/step-6/state.json").write_text("{}")
    for run in ("old", "run"):
        mirrored(run=run, max_steps=6).train()
        assert "Fetched checkpoints/step-6" in capsys.readouterr().err


def test_training_does_not_wait_for_a_slow_store_and_the_manifest_comes_last(monkeypatch):
    trained, uploads = threading.Event(), []

    def slowly(target):
        assert trained.wait(60)
        uploads.append(Path(target))

    replace_upload(monkeypatch, slowly)
    mirrored(("post-train", lambda trainer: trained.set()), keep_last=1).train()
    last_of_each = {file.parent: file.name for file in uploads}
    assert set(last_of_each.values()) == {"manifest.json"}
    assert steps_in("copy/checkpoints") == [9]
    assert "WARNING" not in Path("run/train.log").read_text()


def test_a_failing_store_is_reported_once_and_made_up_for(monkeypatch):
    failures = []

    def fail_at_first(target):
        if len(failures) < 3:
            failures.append(target)
            raise ConnectionError("no route")

    replace_upload(monkeypatch, fail_at_first)
    mirrored().train()
    assert Path("run/train.log").read_text().count("Cannot copy: ConnectionError: no route") == 1
    assert saved_in("copy") == saved_in("run")


def test_a_store_that_never_works_does_not_stop_training_and_the_next_train_copies(capsys):
    Path("copy").write_text("a file is in the way")
    assert mirrored().train().global_step == 9
    assert "The copy is not up to date" in capsys.readouterr().err
    Path("copy").unlink()
    mirrored().train()
    assert saved_in("copy") == saved_in("run")


def test_a_copy_that_is_there_but_cannot_be_fetched_is_not_started_over(monkeypatch):
    train_until(4)
    shutil.rmtree("run")
    monkeypatch.setattr(LocalFileSystem, "get_file", lambda *arguments: 1 / 0)
    with pytest.raises(CheckpointError, match="Cannot fetch the run.*would lose it"):
        mirrored().train()
    assert steps_in("copy/checkpoints") == [2, 4]


def test_another_runs_copy_is_never_touched():
    train_until(4)
    hard_job("other", max_steps=2).train()
    for settings in ({"run": "other"}, {"run": "fresh", "resume": False}):
        with pytest.raises(CheckpointError, match="holds another run.*step 4"):
            mirrored(keep_last=1, **settings).train()
    assert steps_in("copy/checkpoints") == [2, 4]


def test_a_run_that_has_lost_its_id_or_its_whole_folder_still_knows_its_copy():
    def wipe_once_copied(trainer):
        wait_for(lambda: Path("copy/checkpoints/step-6/manifest.json").exists())
        Path("run").rename("gone")

    train_until(4)
    Path("run/mirror-id").unlink()
    mirrored(at_step(7, wipe_once_copied)).train()
    assert steps_in("copy/checkpoints") == [2, 4, 6, 8, 9]
    assert "Finished" in Path("run/train.log").read_text()


def test_a_rehearsal_leaves_the_store_alone():
    train_until(4)
    small = {"trainer": "demo", "batch_size": 1, "callbacks": [{"Mirror": {"url": "copy"}}]}
    assert rehearse(Recipe.read(small), Path("scratch").absolute(), pause=True).crash == ""
    assert steps_in("copy/checkpoints") == [2, 4]


def test_going_back_sets_later_copies_aside_but_loading_at_the_end_does_not():
    mirrored(("post-train", lambda trainer: trainer.load("run/checkpoints/step-2"))).train()
    assert steps_in("copy/checkpoints") == [2, 4, 6, 8, 9]
    mirrored(resume="run/checkpoints/step-4", max_steps=5).train()
    assert steps_in("copy/checkpoints") == [2, 4, 5]
    assert verify(Path("copy/set-aside/1-checkpoints-step-9")).step == 9


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        (at_step(3, lambda trainer: signal.raise_signal(signal.SIGTERM)), "interrupted"),
        (("pre-evaluate", lambda trainer: 1 / 0), "failed"),
    ],
)
def test_the_save_that_ends_a_run_is_copied(ending, status):
    with pytest.raises((SystemExit, ZeroDivisionError)):
        mirrored(ending, save_every=None).train()
    assert saved_in("copy") == saved_in("run") != saved_in("nowhere")
    assert result("copy")["status"] == status


def test_saves_elsewhere_and_by_hand_are_copied_too():
    trainer = mirrored(
        ("pre-save", lambda t, destination: Path(f"far/{t.global_step}")), max_steps=2
    )
    trainer.train()
    trainer.export()
    assert saved_in("copy") == {"checkpoints": [2], "snapshots": [], "exports": [2]}


@pytest.mark.parametrize(
    ("url", "message"), [("s4://x", "cannot use s4://"), (" ", "needs a URL"), ("run", "itself")]
)
def test_a_url_that_cannot_work_is_refused(url, message):
    with pytest.raises(ValueError, match=message):
        hard_job("run", Mirror(url)).train()


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("s3://key:se/cr@t@bucket/run", "s3://<hidden>@bucket/run"),
        ("https://token@host/run?sig=abc", "https://<hidden>@host/run?<hidden>"),
        ("sftp://me@host:22/run@2", "sftp://me@host:22/run@2"),
        ("abfs://container@account.net/run", "abfs://container@account.net/run"),
    ],
)
def test_credentials_in_urls(url, shown):
    assert hide_in_url(url) == shown


@pytest.fixture
def endpoint(monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    import boto3
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", port := free_port(), verbose=False)
    server.start()
    url = f"http://127.0.0.1:{port}"
    keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy"}
    boto3.client("s3", "us-east-1", endpoint_url=url, **keys).create_bucket(Bucket="bucket")
    yield url
    server.stop()


@pytest.mark.filterwarnings("ignore")  # the server's and the clients' own
def test_on_s3_and_no_credential_is_written_down(endpoint, capsys):
    in_url = Mirror("s3://dummy-key:dummy-secret@bucket/run", {"endpoint_url": endpoint})
    options = {"key": "dummy-key", "secret": "dummy-secret", "endpoint_url": endpoint}
    in_recipe = {"Mirror": {"url": "s3://bucket/run", "options": options}}
    settings = {"save_every": 2, "keep_last": 1}
    first = hard_job("first", in_url, at_step(4, ask("pause")), **settings)
    first.train()
    second = Regression(
        hard_job("second", **settings).config.model_dump() | {"callbacks": [in_recipe]},
        model=net(0.2),
        train_data=Augmented(),
        eval_data=Augmented(5),
        callbacks=[Drift()],
    )
    second.train()
    assert outcome(second) == unbroken()
    written = [file.read_bytes() for file in Path().rglob("*") if file.is_file()]
    shown = f"{capsys.readouterr()} {in_url} {second.dump_config()} {second.config}"
    assert "Fetched checkpoints/step-4" in shown
    assert not any(b"dummy-" in content for content in [*written, shown.encode()])


def test_a_written_recipe_still_runs_and_says_what_it_lacks(capsys):
    mirror = {"Mirror": {"url": "copy", "options": {"password": "hush", "auto_mkdir": True}}}
    recipe = {"trainer": "demo", "output_dir": "run", "callbacks": [mirror]}
    text = build_trainer(recipe).dump_config("dumped.yaml")
    assert "hush" not in text and "auto_mkdir: true" in text
    hard_job("run", build_trainer("dumped.yaml").get_callback(Mirror), max_steps=1).train()
    assert "hides credentials" in capsys.readouterr().err and steps_in("copy/checkpoints") == [1]


@pytest.mark.parametrize(
    "spec", [{"Mirror": "s3://key:hush@bucket"}, {"Mirror": None, "options": {"secret": "hush"}}]
)
def test_a_recipe_with_a_mistake_is_refused_without_its_credentials(spec):
    with pytest.raises(ValueError, match="'Mirror'.*names no callback") as refusal:
        build_trainer({"trainer": "demo", "callbacks": [spec]})
    assert "hush" not in str(refusal.value)
