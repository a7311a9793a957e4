"""`Mirror` on a local folder, and on an S3 server that runs in this process."""

import json
import shutil
import signal
import threading
from pathlib import Path

import fsspec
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

from callback_trainer import CheckpointError, Mirror
from callback_trainer.checkpoint.manifest import verify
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


def contents(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def no_route(*arguments, **options):
    raise ConnectionError("no route")


def test_train_fails_if_the_last_copy_does_not_arrive_and_the_next_train_copies(monkeypatch):
    with monkeypatch.context() as patch:
        replace_upload(patch, no_route)
        with pytest.raises(CheckpointError, match="last copy did not arrive.*no route"):
            mirrored().train()
    assert steps_in("run/checkpoints") == [2, 4, 6, 8, 9]
    assert result("run")["status"] == "failed" and "last copy" in result("run")["error"]["message"]
    mirrored().train()
    assert result("run")["status"] == result("copy")["status"] == "finished"
    assert saved_in("copy") == saved_in("run") and not Path("copy/set-aside").exists()


def test_a_copy_that_arrives_cut_short_does_not_displace_the_one_before(monkeypatch):
    train_until(2, keep_last=1)
    monkeypatch.setattr(LocalFileSystem, "put_file", lambda _, a, b: Path(b).write_bytes(b"{"))
    with pytest.raises(CheckpointError, match="step-9 did not arrive whole"):
        mirrored(keep_last=1).train()
    assert verify(Path("copy/checkpoints/step-2"))


def test_a_signal_keeps_its_exit_code_if_the_last_copy_does_not_arrive(monkeypatch):
    replace_upload(monkeypatch, no_route)
    with pytest.raises(SystemExit, match="143"):
        mirrored(at_step(3, lambda trainer: signal.raise_signal(signal.SIGTERM))).train()
    assert "The last copy did not arrive" in Path("run/train.log").read_text()
    assert result("run")["status"] == "interrupted"


def test_a_run_does_not_start_afresh_beside_a_store_that_it_cannot_read(monkeypatch):
    train_until(4)
    before = contents("copy")
    monkeypatch.setattr(LocalFileSystem, "ls", no_route)
    trainer = mirrored(run="empty")
    with pytest.raises(CheckpointError, match="no route.*starting afresh would lose it"):
        trainer.train()
    assert trainer.global_step == 0 and contents("copy") == before


def test_a_folder_that_is_behind_goes_on_during_an_outage_and_loses_nothing(monkeypatch):
    train_until(2, log_every=1)
    shutil.copytree("run", "old")
    train_until(8, log_every=1)
    later_records, listing = Path("copy/metrics.jsonl").read_bytes(), LocalFileSystem.ls
    monkeypatch.setattr(LocalFileSystem, "ls", no_route)
    recover = at_step(3, lambda trainer: monkeypatch.setattr(LocalFileSystem, "ls", listing))
    mirrored(recover, run="old", log_every=1, max_steps=4).train()
    assert steps_in("copy/checkpoints") == [2, 4]
    assert verify(Path("copy/set-aside/1-checkpoints-step-8"))
    assert Path("copy/set-aside/1-metrics.jsonl").read_bytes() == later_records


def test_a_connection_that_the_server_has_closed_is_made_again(monkeypatch):
    used, listing = [], LocalFileSystem.ls

    def closes_the_first(files, path, **options):
        used.append(files)
        if files is used[0] and len(used) > 12:
            raise EOFError
        return listing(files, path, **options)

    monkeypatch.setattr(LocalFileSystem, "ls", closes_the_first)
    mirrored().train()
    assert saved_in("copy") == saved_in("run")


@pytest.mark.parametrize("name", ["state.json", "manifest.json", "tensors-0-0.safetensors"])
@pytest.mark.parametrize(
    "damage", [Path.unlink, lambda file: file.write_bytes(file.read_bytes()[::-1])]
)
def test_a_store_whose_only_copy_is_damaged_is_refused_and_left_alone(name, damage):
    train_until(2)
    damage(Path("copy/checkpoints/step-2", name))
    before = contents("copy")
    with pytest.raises(CheckpointError, match="None of its copies can be used. checkpoints/step-2"):
        mirrored(run="empty").train()
    assert contents("copy") == before


def test_a_damaged_copy_is_set_aside_and_made_again():
    train_until(4)
    Path("copy/checkpoints/step-2/manifest.json").unlink()
    mirrored().train()
    assert verify(Path("copy/checkpoints/step-2"))
    assert Path("copy/set-aside/1-checkpoints-step-2/state.json").exists()


def test_a_job_that_was_lost_during_its_first_upload_starts_again(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(CheckpointError):
        replace_upload(patch, lambda target: target.endswith("manifest.json") and no_route())
        train_until(2)
    shutil.rmtree("run")
    again = mirrored()
    again.train()
    assert outcome(again) == unbroken() and saved_in("copy") == saved_in("whole")


def test_a_copy_that_is_there_but_cannot_be_fetched_is_not_started_over(monkeypatch):
    train_until(4)
    shutil.rmtree("run")
    monkeypatch.setattr(LocalFileSystem, "get_file", lambda *arguments: 1 / 0)
    with pytest.raises(CheckpointError, match="ZeroDivisionError.*would lose it"):
        mirrored().train()
    assert steps_in("copy/checkpoints") == [2, 4]


def test_another_runs_copy_is_never_touched():
    train_until(4)
    hard_job("other", max_steps=2).train()
    for settings in ({"run": "other"}, {"run": "fresh", "resume": False}):
        with pytest.raises(CheckpointError, match="holds another run.*step 4"):
            mirrored(keep_last=1, **settings).train()
    assert steps_in("copy/checkpoints") == [2, 4]


def test_a_new_folder_does_not_fetch_the_run_of_another_program():
    train_until(4)
    before = contents("copy")
    with pytest.raises(CheckpointError, match="(?s)seed.*a URL of its own"):
        mirrored(run="second", seed=5).train()
    assert contents("copy") == before and steps_in("second/checkpoints") == []


def test_a_folder_that_was_emptied_and_used_again_holds_another_run():
    train_until(4)
    shutil.rmtree("run/checkpoints")
    with pytest.raises(CheckpointError, match="holds another run"):
        mirrored(resume=False).train()
    hard_job("run", max_steps=2).train()
    with pytest.raises(CheckpointError, match="holds another run"):
        mirrored().train()
    assert steps_in("copy/checkpoints") == [2, 4]


def test_a_run_stops_copying_when_another_has_taken_the_store():
    def other_run_starts(trainer):
        wait_for(lambda: Path("copy/train_result.json").exists())
        Path("copy/mirror-id").write_text("another")

    with pytest.raises(CheckpointError, match="Another run has begun to use it"):
        mirrored(at_step(1, other_run_starts)).train()
    assert 9 not in steps_in("copy/checkpoints")


def test_the_exports_of_a_run_without_checkpoints_are_kept():
    settings = {"save_every": None, "save_at_end": False, "export_at_end": True, "keep_last": 1}
    mirrored(max_steps=2, **settings).train()
    mirrored(run="second", seed=5, **settings).train()
    assert verify(Path("copy/set-aside/1-exports-step-2")) and steps_in("copy/exports") == [9]
    assert json.loads(Path("copy/set-aside/1-train_result.json").read_text())["global_step"] == 2


@pytest.mark.parametrize("can_rename", [True, False])
def test_going_back_in_a_store_that_cannot_copy(can_rename):
    class Server(LocalFileSystem):
        protocol, local_file = "server", False
        cp_file = fsspec.AbstractFileSystem.cp_file
        put_file = fsspec.AbstractFileSystem.put_file
        get_file = fsspec.AbstractFileSystem.get_file
        mv = LocalFileSystem.mv if can_rename else fsspec.AbstractFileSystem.mv

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("server://"))

    fsspec.register_implementation("server", Server, clobber=True)
    mirror = Mirror(f"server://{Path('a[1]').absolute()}", retries=0)
    hard_job("run", mirror, save_every=2, max_steps=4).train()
    hard_job("run", mirror, resume="run/checkpoints/step-2", max_steps=3).train()
    assert verify(Path("a[1]/checkpoints/step-3"))
    assert verify(Path("a[1]/set-aside/1-checkpoints-step-4"))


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
    mirrored().check()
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


@pytest.fixture
def endpoint(monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    import boto3
    from moto.s3.models import s3_backends
    from moto.server import ThreadedMotoServer

    s3_backends.reset()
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


@pytest.mark.filterwarnings("ignore")
def test_on_s3_with_rights_to_one_prefix_whose_name_looks_like_a_pattern(endpoint, monkeypatch):
    import s3fs

    prefix, call = "layers=[64,64]/", s3fs.S3FileSystem._call_s3

    async def limited(files, method, *arguments, **options):
        if not options.get("Key", options.get("Prefix", "")).startswith(prefix):
            raise PermissionError("Access Denied")
        try:
            return await call(files, method, *arguments, **options)
        except FileNotFoundError:  # as S3 answers those who may not list the whole bucket
            raise PermissionError("Access Denied") from None

    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", limited)
    options = {"key": "dummy-key", "secret": "dummy-secret", "endpoint_url": endpoint}
    mirror = Mirror(f"s3://bucket/{prefix}", options, retries=0)
    hard_job("run", mirror, at_step(6, ask("pause")), save_every=2, keep_last=2).train()
    back = {"resume": "run/checkpoints/step-4", "keep_last": 1}
    hard_job("run", mirror, at_step(5, ask("pause")), **back).train()
    resumed = hard_job("second", mirror)
    resumed.train()
    assert outcome(resumed) == unbroken()
    assert "Fetched checkpoints/step-5" in Path("second/train.log").read_text()


@pytest.mark.filterwarnings("ignore")
def test_a_bucket_that_does_not_exist_is_refused_and_not_created(endpoint):
    options = {"key": "dummy-key", "secret": "dummy-secret", "endpoint_url": endpoint}
    with pytest.raises(CheckpointError, match="that the bucket exists"):
        hard_job("run", Mirror("s3://bucket-typo/run", options, retries=0)).train()
    assert fsspec.filesystem("s3", **options).ls("") == ["bucket"]
