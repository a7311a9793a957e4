"""What a transformers script finds in its output_dir, and what happens when it runs again."""

import fnmatch
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import peft
import pytest
import torch
import transformers
from devices import launch
from hf_tasks import accuracy, text, trained, trainer_for, weights
from support import TESTS, ask, at_step
from transformers.trainer_utils import get_last_checkpoint

from callback_trainer import EMA, CheckpointError

SAVING = {"save_strategy": "steps", "save_steps": 4}
TOKEN = "hf_" + "madeUpForThisTest" * 2


def noisy():
    return text(hidden_dropout_prob=0.2)


def loaded(folder):
    return transformers.AutoModelForSequenceClassification.from_pretrained(folder)


def read(path):
    return json.loads(Path(path).read_text())


def model_folders():
    return sorted(path.name for path in Path("run").glob("checkpoint-*"))


def test_the_end_of_a_usual_script(capsys):
    given = {"compute_metrics": accuracy}
    trainer = trainer_for(text, given=given, eval_strategy="epoch", hub_token=TOKEN, **SAVING)
    result = trainer.train()
    Path("run/notes.txt").write_text("mine")
    Path("run/model-00001-of-00002.safetensors").write_text("of an earlier model")
    scores = Path("run/metrics.jsonl").read_text()
    trainer.save_model()
    trainer.log_metrics("train", result.metrics)
    trainer.save_metrics("train", result.metrics)
    metrics = trainer.evaluate(trainer.eval_dataset.select(range(3)))
    trainer.save_metrics("eval", metrics)
    trainer.save_state()
    trainer.create_model_card(license="mit", tasks="text-classification")

    assert torch.equal(weights(loaded("run")), weights(trainer))
    assert transformers.AutoTokenizer.from_pretrained("run").pad_token == "w0"
    assert "***** train metrics *****" in capsys.readouterr().out
    assert read("run/all_results.json") == result.metrics | metrics
    state = transformers.TrainerState.load_from_json("run/trainer_state.json")
    assert (state.global_step, state.max_steps, state.epoch) == (12, 12, 2)
    assert state.log_history == trainer.state.log_history
    assert state.log_history[-1] == metrics | {"step": 12}
    card = huggingface_hub.ModelCard.load("run/README.md")
    assert card.data.license == "mit" and f"Accuracy: {metrics['eval_accuracy']:.4}" in card.text
    assert Path("run/notes.txt").exists() and Path("run/metrics.jsonl").read_text() == scores
    assert not [*Path("run").glob("model-*"), *Path("run").glob(".saving*")]
    files = [path for path in Path("run").rglob("*") if path.is_file()]
    assert not [path for path in files if TOKEN.encode() in path.read_bytes()]
    assert read("run/training_args.json")["average_tokens_across_devices"] is True


def test_checkpoint_folders_load_and_go_with_their_checkpoints():
    best = {"eval_strategy": "steps", "eval_steps": 4, "load_best_model_at_end": True}
    trainer = trained(text, save_total_limit=1, greater_is_better=True, **best, **SAVING)
    assert model_folders() == ["checkpoint-12", "checkpoint-4"]
    assert torch.equal(weights(loaded(trainer.state.best_model_checkpoint)), weights(trainer))
    assert read("run/checkpoint-12/trainer_state.json")["best_global_step"] == 4


def test_checkpoint_folders_follow_a_kill_and_a_return():
    first = trained(text, **SAVING)
    shutil.rmtree("run/checkpoint-12")
    trained(text, **SAVING)
    assert torch.equal(weights(loaded("run/checkpoint-12")), weights(first))
    stop = ("pre-epoch", ask("pause"))
    trainer_for(text, given={"callbacks": [stop]}, **SAVING).train("run/checkpoint-4")
    assert model_folders() == ["checkpoint-4"]
    assert len([*Path("run/set-aside").glob("*-checkpoint-*")]) == 2


@pytest.mark.parametrize("order", ["random", "group_by_length"])
def test_every_way_to_resume_gives_the_bits_of_an_unbroken_run(order):
    settings = {"train_sampling_strategy": order, "logging_steps": 1, "warmup_steps": 2, **SAVING}
    whole = trainer_for(noisy, folder="whole", **settings)
    expected = whole.train()
    ways = {
        "nothing": lambda folder: None,
        "true": lambda folder: True,
        "last": get_last_checkpoint,
        "earlier": lambda folder: f"{folder}/checkpoint-4",
    }
    for folder, way in ways.items() if order == "random" else [("nothing", ways["nothing"])]:
        trained(noisy, folder=folder, given={"callbacks": [at_step(7, ask("pause"))]}, **settings)
        steps = []
        resumed = trainer_for(noisy, folder=folder, **settings)
        resumed.add_callback("pre-step", lambda trainer, to=steps: to.append(trainer.global_step))
        result = resumed.train(resume_from_checkpoint=way(folder))
        assert steps[0] == (4 if folder == "earlier" else 7)
        assert torch.equal(weights(resumed), weights(whole))
        assert result.training_loss == expected.training_loss
        assert result.metrics["total_flos"] == expected.metrics["total_flos"]
        assert [r["step"] for r in resumed.state.log_history if "loss" in r] == [*range(1, 13)]
    elsewhere = trainer_for(noisy, folder="elsewhere", **settings)
    elsewhere.train("whole/checkpoint-8")
    assert torch.equal(weights(elsewhere), weights(whole))
    elsewhere.add_callback(at_step(5, ask("stop")))
    assert elsewhere.train("whole/checkpoint-4").global_step == 5


def test_running_again_in_the_same_folder(capsys):
    first = trainer_for(text, **SAVING)
    result = first.train()
    again = trainer_for(text, **SAVING)
    untrained = again.evaluate()["eval_loss"]  # of the model that it was given
    assert untrained > first.evaluate()["eval_loss"]
    assert again.train()[:2] == result[:2] and torch.equal(weights(again), weights(first))
    assert "already finished" in capsys.readouterr().err
    for other in ({"learning_rate": 0.1}, {"warmup_steps": 1}, {"label_smoothing_factor": 0.1}):
        with pytest.raises(CheckpointError, match="another output_dir"):
            trained(text, **SAVING, **other)
    with pytest.raises(CheckpointError, match="starting afresh would replace"):
        trainer_for(text, **SAVING).train(resume_from_checkpoint=False)
    assert trained(text, num_train_epochs=3, **SAVING).state.global_step == 18


def test_without_checkpoints_a_script_starts_afresh():
    trained(text).save_model()
    second = trained(text, learning_rate=0.1)
    second.save_model()
    assert torch.equal(weights(loaded("run")), weights(second))
    with pytest.raises(CheckpointError, match="no checkpoint in"):
        trainer_for(text).train(resume_from_checkpoint=True)


def test_a_run_of_transformers_own_is_left_alone():
    trained(text, transformers, **SAVING)
    for start in (None, True, "run/checkpoint-4"):
        with pytest.raises(CheckpointError, match="written by transformers' own Trainer"):
            trainer_for(text, **SAVING).train(start)
    with pytest.raises(CheckpointError, match="written by transformers' own Trainer"):
        trainer_for(text, folder="new").train("run/checkpoint-4")


def test_save_model_exports_adapters_and_averages():
    text()[0].save_pretrained("base")
    lora = peft.get_peft_model(loaded("base"), peft.LoraConfig(task_type="SEQ_CLS"))
    trainer = trained(text, given={"model": lora})
    trainer.save_model("adapters")
    restored = peft.PeftModel.from_pretrained(loaded("base"), "adapters")
    assert torch.equal(weights(restored), weights(trainer))

    averaged = trained(text, folder="ema", given={"callbacks": [EMA(0.9)]})
    averaged.save_model("average")
    scored = trainer_for(text, folder="scored", given={"model": loaded("average")})
    assert not torch.equal(weights(scored), weights(averaged))
    assert scored.evaluate()["eval_loss"] == pytest.approx(averaged.evaluate()["eval_loss"])


@pytest.fixture
def mock_hub(monkeypatch):
    hub = SimpleNamespace(repositories=[], uploads=[], is_down=False)

    class Api:
        def create_repo(self, name, **options):
            hub.repositories.append((name, options))
            return SimpleNamespace(repo_id=f"account/{name}")

        def upload_folder(self, folder_path, ignore_patterns, **options):
            if hub.is_down:
                raise ConnectionError("no route")
            found = (p for p in Path(folder_path).rglob("*") if p.is_file())
            names = {path.relative_to(folder_path).as_posix() for path in found}
            names -= {name for each in ignore_patterns for name in fnmatch.filter(names, each)}
            hub.uploads.append((names, options))
            return "a commit"

    monkeypatch.setattr(huggingface_hub, "HfApi", Api)
    return hub


def test_pushing_sends_the_model_and_none_of_the_runs_files(mock_hub):
    settings = {"push_to_hub": True, "hub_token": TOKEN, "hub_private_repo": True}
    trainer = trained(text, hub_revision="dev", **settings, **SAVING)
    assert trainer.push_to_hub("Done", tags="tiny", license="mit") == "a commit"
    assert mock_hub.repositories[0] == ("run", {"token": TOKEN, "private": True, "exist_ok": True})
    model = {"config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"}
    assert [names for names, _ in mock_hub.uploads] == [model] * 3 + [model | {"README.md"}]
    assert mock_hub.uploads[-1][1] == {
        "repo_id": "account/run",
        "commit_message": "Done",
        "token": TOKEN,
        "revision": "dev",
        "run_as_future": False,
    }
    assert "tiny" in huggingface_hub.ModelCard.load("run/README.md").data.tags
    trainer.save_model()
    assert len(mock_hub.uploads) == 5


def test_a_hub_that_is_down_does_not_end_the_training(mock_hub, capsys):
    mock_hub.is_down = True
    assert trained(text, push_to_hub=True, **SAVING).state.global_step == 12
    assert "Step 4 was not pushed to the Hub: no route" in capsys.readouterr().err


def test_a_check_leaves_the_folder_and_the_hub_alone(mock_hub):
    trainer = trainer_for(text, push_to_hub=True, **SAVING)
    trainer.check()
    assert (mock_hub.repositories, [*Path("run").iterdir()], trainer.state.log_history) == ([],) * 3
    trainer.train()
    assert torch.equal(weights(trainer), weights(trained(text, folder="plain")))


@pytest.mark.slow
def test_two_processes(tmp_path):
    assert "all agree" in launch(2, "cpu", TESTS / "hf/on_processes.py", tmp_path)
