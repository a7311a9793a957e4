"""Recipes, configs and the registry."""

import json
from pathlib import Path

import pytest
from pydantic import ValidationError
from support import Linear, Weight, floats

from callback_trainer import ConfigError, Trainer, TrainerConfig, build_trainer

SOURCE = """
from support import Linear, Weight, floats
from callback_trainer import TrainerConfig

class MineConfig(TrainerConfig):
    title: str = ""

class Mine(Linear):
    config: MineConfig
    def create_model(self):
        return Weight()
    def create_data(self, split):
        return floats([1, 2])

class Scale:
    def __init__(self, factor, loud: bool = False, word="", quiet=True):
        self.arguments = factor, loud, word, quiet
    def pre_step_callback(self, trainer, batch):
        return batch * self.arguments[0]

def halve(trainer, loss):
    return loss / 2
"""
RECIPE = """\
# Größe
trainer: mine.py:Mine
learning_rate: 1e-4
mixed_precision: no
shuffle: no
title: no
callbacks:
  - mine.py:Scale: {factor: 1e-4, loud: no, word: no, quiet: off}
  - post-loss: mine.py:halve
"""


@pytest.fixture
def recipe():
    Path("project").mkdir()
    Path("project/mine.py").write_text(SOURCE)

    def write(text=RECIPE, name="recipe.yaml"):
        path = Path("project", name)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write


@pytest.mark.parametrize(
    "saved",
    [
        RECIPE,
        RECIPE.replace("\n", "\r\n").encode("utf-8-sig"),
        RECIPE.replace("\n", "\r").encode(),
        RECIPE.encode("utf-16"),
        RECIPE.replace("  - ", "\xa0\xa0-\xa0").replace("rate: ", "rate:\xa0"),
        RECIPE.encode("utf-16-le"),
        "---\n" + RECIPE.replace("\n", "  \n\n").rstrip(),
    ],
)
def test_numbers_flags_and_text_however_the_file_is_saved(recipe, saved):
    trainer = build_trainer(recipe(saved))
    config = trainer.config
    assert (config.learning_rate, config.mixed_precision, config.shuffle, config.title) == (
        1e-4,
        "no",
        False,
        "no",
    )
    assert trainer.callbacks[0].arguments == (1e-4, False, "no", False)
    assert trainer.callbacks[1][0] == "post-loss"


def test_json_with_tabs_and_escapes(recipe):
    text = json.dumps(
        {"trainer": "mine.py:Mine", "title": "\U0001f600\t", "learning_rate": 1e-5}, indent="\t"
    )
    config = build_trainer(recipe(text, "recipe.json")).config
    assert (config.title, config.learning_rate) == ("\U0001f600\t", 1e-5)


@pytest.mark.parametrize(
    "title", ["no", "1e-4", "007", "None", "12:30", "a: b", "#x", "é\n", "2024-01-02", ""]
)
@pytest.mark.parametrize("name", ["dumped.yaml", "dumped.json"])
def test_a_dump_is_a_recipe_and_text_stays_text(recipe, title, name):
    trainer = build_trainer(
        recipe(), [f"title={title}", "max_grad_norm=.inf" if "yaml" in name else "seed=1"]
    )
    assert trainer.config.title == title
    trainer.dump_config(name)
    assert build_trainer(name).config == trainer.config


def test_a_runs_own_recipe_goes_on_wherever_the_run_is_moved(recipe):
    build_trainer(recipe(), ["output_dir=run", "progress=false"]).train()
    Path("run").rename("moved")
    state = build_trainer("moved/config.yaml", ["epochs=2"]).train()
    assert [record["step"] for record in state.log_history] == [1, 2]


def test_a_dump_says_what_only_code_can_give():
    text = Linear(
        model=Weight(), train_data=floats([1]), callbacks=[("pre-step", lambda t: None)]
    ).dump_config()
    assert text.startswith("# Given in code, so not in this recipe: model, train_data, <lambda>")


BOMB = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 30)
)
DEEP_ALIASES = "a0: &a0 []\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 99))
HEAD = "trainer: mine.py:Mine\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            HEAD + "learning_rte: 1",
            "line 2: Unknown key 'learning_rte'. Did you mean 'learning_rate'",
        ),
        (HEAD + "batch_size: 0", "line 2: batch_size: .*greater than 0"),
        (HEAD + "batch_size: true", "batch_size takes a number"),
        (HEAD + "learning_rate: 0,001", "line 2: learning_rate: .*'0,001'"),
        (HEAD + "optimizer: adamv", "line 2: optimizer: .*'adamw?'"),
        (HEAD + "save_every: 0", "positive count of updates, 'epoch', or null"),
        (HEAD + "device: tpu", "no device"),
        (HEAD + "seed: 1\nseed: 2", "line 3: the key 'seed' is already set on line 2"),
        ('{"seed": 1,\n"seed": 2}', "line 2: the key 'seed'"),
        (HEAD + "seed: [1\nepochs: 2", "line 3"),
        (HEAD + "\tseed: 1", "line 2.*tabs"),
        (HEAD + "seed: \x01", "line 2.*control character"),
        (HEAD.encode() + b"title: \xe9", "line 2.*UTF-8"),
        (HEAD + "seed: !!python/object/apply:os.getpid []", "line 2.*constructor"),
        (HEAD + "---\nseed: 1", "line 2"),
        ("", "is empty"),
        ("- a", "holds a list"),
        ("seed: 1", "no `trainer` key"),
        ("trainer: dmeo", "line 1: There is no trainer named 'dmeo'.*'demo'"),
        ("trainer: mine.py:Mien", "'Mine'"),
        ("trainer: mine.py", "no import path"),
        ("trainer: yours.py:Mine", "no file .*project/yours.py"),
        ("trainer: nowhere.at.all:Mine", "no module"),
        ("trainer: mine.py:Scale", "not a subclass of Trainer"),
        (HEAD + "callbacks: [{mine.py:Scale: {factr: 1}}]", "no argument 'factr'.*'factor'"),
        (HEAD + "callbacks: [mine.py:Scale]", "missing .*'factor'"),
        (HEAD + "callbacks: [{mine.py:Scale: {factor: 1, loud: maybe}}]", "loud.*boolean"),
        (HEAD + "callbacks: [mine.py:halve]", "needs an event"),
        (HEAD + "callbacks: [3]", "names no callback"),
        pytest.param("#" * 1_000_001, "over 1 MB", id="large"),
        pytest.param("a: " + "[" * 400_000, "nests more than", id="deep"),
        pytest.param(BOMB, "expands to over", id="aliases"),
        pytest.param(DEEP_ALIASES, "nests more than", id="deep aliases"),
        ("a: &a [*a]", "expands to over"),
    ],
)
@pytest.mark.timeout(60)
def test_a_bad_recipe_gets_cause_and_line(recipe, text, message):
    with pytest.raises(ConfigError, match=message):
        build_trainer(recipe(text))


def test_aliases_and_the_name_form_of_a_callback_work(recipe):
    text = HEAD + "callbacks:\n- &one {name: mine.py:Scale, factor: 2}\n- {<<: *one, factor: 3}"
    assert [callback.arguments[0] for callback in build_trainer(recipe(text)).callbacks] == [2, 3]


def test_a_missing_recipe():
    with pytest.raises(ConfigError, match="Cannot read the recipe nothing.yaml"):
        build_trainer("nothing.yaml")


def test_the_config_suggests_keys_also_on_assignment_and_in_subclasses():
    class Extended(TrainerConfig):
        temperature: float = 1.0

    with pytest.raises(ValidationError, match="Did you mean 'temperature'"):
        Extended(temprature=2)
    with pytest.raises(ValueError, match="Did you mean 'max_steps'"):
        TrainerConfig().max_step = 2
    with pytest.raises(ValidationError, match="greater than 0"):
        TrainerConfig().max_steps = -1


def test_the_defaults_are_the_contracts():
    expected = {
        "batch_size": 8,
        "gradient_accumulation_steps": 1,
        "shuffle": True,
        "num_workers": 0,
    }
    expected |= {
        "seed": 0,
        "optimizer": "adamw",
        "learning_rate": 1e-3,
        "weight_decay": 0,
        "resume": "auto",
    }
    expected |= {
        "scheduler": "constant",
        "log_every": 50,
        "eval_every": "epoch",
        "save_at_end": True,
    }
    assert TrainerConfig().model_dump().items() >= expected.items()


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("CPU", "cpu"),
        ("gpu", "cuda"),
        ("GPU:0, 1", "cuda:0,1"),
        ("Cuda:1", "cuda:1"),
        ([0, 2], "cuda:0,2"),
    ],
)
def test_device_spellings(given, meant):
    assert TrainerConfig(device=given).device == meant


def test_names_register_are_not_inherited_and_cannot_be_taken():
    def run_cell():
        class Named(Linear):
            name = ("first-name", "second-name")

        return Named

    run_cell()
    latest = run_cell()

    class Heir(latest):
        pass

    assert Heir.name is None
    assert type(build_trainer({"trainer": "second-name"}, model=Weight())) is latest
    for taken in ("first-name", "demo"):
        with pytest.raises(ConfigError, match="is taken by"):
            type("Other", (Trainer,), {"name": taken})
