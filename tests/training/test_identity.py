"""A run is never taken for another, and the same program is never refused."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support import (
    Augmented,
    Regression,
    StatefulStream,
    Stream,
    ask,
    at_step,
    config,
    floats,
    linear,
    net,
    points,
    regression,
    steps_in,
    weights,
)
from torch import nn
from torch.utils.data import Subset, TensorDataset

from callback_trainer import EMA, CheckpointError, EarlyStopping, TimeLimit

RUN = {"output_dir": "run", "save_at_end": True}


def files(folder="run"):
    paths = [path for path in Path(folder).rglob("*") if path.is_file()]
    return {path: path.read_bytes() for path in paths if path.name not in ("train.log", ".lock")}


def pause(step):
    return at_step(step, ask("pause"))


class Scaled(nn.Module):
    def __init__(self, scale=1.0, activation=torch.tanh):
        super().__init__()
        self.layer, self.scale, self.activation = nn.Linear(4, 1), scale, activation

    def forward(self, x):
        return self.scale * self.activation(self.layer(x))


def with_relu():
    model = net()
    model[1] = nn.ReLU()
    return model


OTHER_RUNS = {
    "fold": ({"data": Subset(points(), range(10))}, {"data": Subset(points(), range(10, 20))}),
    "targets": ({}, {"data": TensorDataset(points().tensors[0], -points().tensors[1])}),
    "size": ({}, {"data": points(24)}),
    "evaluation": ({"eval_data": points(5)}, {"eval_data": points(6)}),
    "seed": ({}, {"seed": 1}),
    "activation": ({}, {"model": with_relu()}),
    "dropout": ({}, {"model": net(0.5)}),
    "attribute": ({"model": Scaled()}, {"model": Scaled(scale=2.0)}),
    "function": ({"model": Scaled()}, {"model": Scaled(activation=torch.relu)}),
}


@pytest.mark.parametrize("change", OTHER_RUNS)
def test_another_run_is_refused_and_nothing_changes(change):
    first, second = OTHER_RUNS[change]
    regression(**RUN, **first).train()
    before = files()
    with pytest.raises(CheckpointError, match="of another run.*output_dir.*allow_changes"):
        regression(**RUN, **second, epochs=3, keep_last=1).train()
    assert files() == before


def test_the_refusal_says_what_differs():
    regression(**RUN).train()
    words = r"model had p 0.0 in 2, and has 0.5.*data had 20 examples, and has 24.*\[model, train_d"
    with pytest.raises(CheckpointError, match=words):
        regression(**RUN, model=net(0.5), data=points(24)).train()


def test_load_refuses_other_data_but_serves_a_trainer_that_only_evaluates():
    trained = regression(**RUN)
    trained.train()
    with pytest.raises(CheckpointError, match="of another run"):
        regression(data=points(24)).load("run/checkpoints/step-3")
    reader = Regression(config(seed=5), model=net(seed=5), eval_data=points(7))
    reader.load("run/checkpoints/step-3")
    assert reader.evaluate() == trained.evaluate(points(7))


@pytest.mark.parametrize("action", ["train", "save"])
def test_a_loaded_run_does_not_replace_the_one_in_the_folder(action):
    regression(**RUN).train()
    regression(output_dir="other", save_at_end=True, learning_rate=0.1, epochs=2).train()
    before, second = files(), regression(**RUN, epochs=3, keep_last=1)
    second.load("other/checkpoints/step-6")
    with pytest.raises(CheckpointError, match="checkpoints of another run"):
        getattr(second, action)()
    assert files() == before


def test_the_export_of_a_run_that_saved_nothing_is_set_aside():
    for rate in (0.1, 0.2):
        regression(output_dir="run", export_at_end=True, learning_rate=rate).train()
    assert steps_in("run/exports") == [3] and Path("run/set-aside/1-exports-step-3").is_dir()


@pytest.mark.parametrize(
    ("callbacks", "settings", "words"),
    [
        ([], {"learning_rate": 0.1}, "learning_rate was 0.001, and is 0.1"),
        ([], {"batch_size": 4}, "batch_size was 8, and is 4"),
        ([], {"max_grad_norm": 1.0}, "max_grad_norm was None"),
        ([], {"epochs": 1}, "epochs was 2, and is 1"),
        ([], {"cls": type("OtherLoss", (Regression,), {})}, "trainer was Regression"),
        ([EMA()], {}, "callbacks was"),
        ([], {"data": points(24), "allow_changes": "train_data"}, "had 20 examples"),
    ],
)
def test_a_finished_run_refuses_other_settings(callbacks, settings, words):
    regression(**RUN, epochs=2).train()
    before, again = files(), regression(*callbacks, **RUN | {"epochs": 2} | settings)
    for _ in range(2):
        with pytest.raises(CheckpointError, match=f"has finished.*{words}.*raise epochs"):
            again.train()
    assert files() == before


def test_a_finished_run_refuses_another_optimizer_in_code():
    def train(momentum):
        def make(parameters):
            return torch.optim.SGD(parameters, 0.1, momentum)

        Regression(config(**RUN), model=net(), train_data=points(), optimizer=make).train()

    train(0.5)
    train(0.5)
    with pytest.raises(CheckpointError, match="momentum was 0.5, and is 0.9"):
        train(0.9)


def test_a_run_that_stopped_early_is_finished_too():
    def train(rate):
        stop = EarlyStopping(patience=1, min_delta=100)
        return regression(stop, **RUN, eval_data=points(), epochs=9, learning_rate=rate).train()

    assert train(0.1).epoch == train(0.1).epoch == 2
    with pytest.raises(CheckpointError, match="has finished.*learning_rate"):
        train(0.2)


def test_a_finished_run_takes_settings_that_change_no_result():
    first = regression(**RUN)
    first.train()
    neutral = {"log_every": 1, "keep_last": 2, "max_steps": 50, "export_at_end": True}
    again = regression(TimeLimit(hours=1), **RUN, **neutral, epochs=1)
    assert again.train().global_step == 3 and torch.equal(weights(again), weights(first))
    assert steps_in("run/exports") == [3]


class OwnGenerator(Augmented):
    def __init__(self):
        super().__init__()
        self.generator = np.random.default_rng()

    def __getitem__(self, index):
        x, y = self.data[index]
        return x + self.generator.normal(), y


@pytest.mark.parametrize("data", [Augmented, OwnGenerator, Stream, StatefulStream])
def test_a_requeued_job_is_not_refused(data):
    def start(folder, *callbacks):
        torch.seed()  # the initial weights are not seeded
        settings = {"output_dir": folder, "seed": None, "epochs": 2, "batch_size": 2}
        return regression(*callbacks, model=Scaled(), data=data(), eval_data=data(), **settings)

    start("run", pause(3)).train()
    shutil.move("run", "moved")
    assert start("moved").train().samples_seen == 28


def test_a_named_model_is_known_by_its_weights_wherever_it_lies():
    import transformers

    def train(folder, steps):
        model = transformers.BertForSequenceClassification.from_pretrained(folder)  # a new head
        rows = [{"input_ids": torch.tensor([1, 2]), "labels": torch.tensor(0)}] * 8
        trainer = Regression.__base__(config(**RUN, max_steps=steps), model=model, train_data=rows)
        return trainer.train().samples_seen

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 8}
    for name in ("base", "other"):
        transformers.BertModel(transformers.BertConfig(**sizes)).save_pretrained(name)
    train("base", 1)
    with pytest.raises(CheckpointError, match="loaded from base, and is now loaded from other"):
        train("other", 2)
    shutil.move("base", "moved")
    assert train("moved", 2) == 16
    shutil.move("other", "base")
    shutil.rmtree("moved")
    shutil.move("base", "moved")
    with pytest.raises(CheckpointError, match="has other weights by now"):
        train("moved", 3)


def seen_by(values, *callbacks, **settings):
    seen = []
    note = "pre-step", lambda trainer, batch: seen.extend(batch.int().tolist())
    linear(values, note, *callbacks, **RUN | {"shuffle": True} | settings).train()
    return seen


def test_rows_that_are_added_join_the_rest_of_the_epoch():
    first = seen_by(range(12), pause(5))
    second = seen_by(range(15), pause(9), allow_changes=["train_data"])
    assert sorted(first + second + seen_by(range(15))) == list(range(15))


def test_another_seed_leaves_the_order_of_the_open_epoch_alone():
    first = seen_by(range(12), pause(5), epochs=2)
    rest = seen_by(range(12), epochs=2, seed=1, allow_changes=["seed"])
    assert sorted(first + rest[:7]) == list(range(12))
    assert rest[7:] == seen_by(range(12), epochs=2, seed=1, output_dir="other")[12:]


def test_the_best_score_and_patience_start_again_for_new_evaluation_data():
    def train(value, epochs, **settings):
        settings |= {"metric_for_best": "loss", "eval_data": floats([value]), "epochs": epochs}
        return linear([1], EarlyStopping(patience=2), **RUN, **settings).train()

    assert (train(1, 9).epoch, train(1, 9).best_step) == (3, 1)
    state = train(5, 9, allow_changes=["eval_data"])
    assert (state.epoch, state.best_step, state.best_metric) == (6, 4, 5)


def test_evaluation_data_that_is_assigned_in_a_run_starts_the_best_again():
    def harder(trainer):
        trainer.eval_data = floats([1 if trainer.state.epoch < 2 else 5])

    settings = {"metric_for_best": "loss", "eval_data": floats([1]), "epochs": 4}
    state = linear([1], ("pre-epoch", harder), **RUN, **settings).train()
    assert (state.best_step, state.best_metric) == (3, 5)


@pytest.mark.parametrize("stop", range(1, 8))
def test_a_program_of_two_phases_can_be_started_again(stop):
    def program(folder, *callbacks):
        trainer = linear([1, 2], *callbacks, output_dir=folder, save_at_end=True, epochs=1)
        if trainer.train().epoch >= 1 and not (callbacks and trainer.global_step == stop):
            trainer.train_data, trainer.config.epochs = floats([10, 200, 3000]), 3
            trainer.train()
        return trainer.model.w.item()

    program("run", pause(stop))
    assert program("run") == program("unbroken") == pytest.approx(-642.3)


def test_data_that_pre_epoch_draws_is_drawn_again_after_a_resume():
    def draw(trainer):
        trainer.train_data = list(torch.rand(4))

    def train(folder, *callbacks):
        trainer = linear([1], ("pre-epoch", draw), *callbacks, output_dir=folder, epochs=2)
        trainer.add_callback("post-step", lambda trainer: torch.rand(1) is None or None)
        trainer.train()
        return trainer.model.w.item()

    train("run", pause(6))
    assert train("run") == train("unbroken")


def test_an_untrained_model_does_not_pass_for_the_run_in_its_folder():
    regression(**RUN).train()
    with pytest.raises(CheckpointError, match="holds a trained run.*load_weights"):
        regression(**RUN).evaluate(points())


def test_a_program_that_evaluates_first_can_be_started_again():
    def program(*callbacks):
        trainer = regression(*callbacks, **RUN, eval_data=points())
        return trainer.evaluate(), trainer.train().global_step

    before, _ = program(pause(1))
    assert program() == (before, 3)


def test_a_checkpoint_names_its_run():
    regression(**RUN, save_every=1).train()
    regression(output_dir="other", save_at_end=True).train()
    states = sorted(Path().glob("*/checkpoints/*/state.json"))
    other, *own = (json.loads(file.read_text())["run_id"] for file in states)
    assert len(own) == 3 and set(own) == {own[0]} != {other}
