"""A resumed run ends with the bits of one that never stopped."""

import json
import math
import random
import shutil
from pathlib import Path

import pytest
import torch
from support import (
    TESTS,
    Augmented,
    Linear,
    Regression,
    StatefulStream,
    Stream,
    Weight,
    ask,
    at_step,
    config,
    floats,
    hard_job,
    linear,
    net,
    outcome,
    points,
    python,
    recorder,
    records,
    regression,
    steps_in,
    weights,
)
from torch import nn
from torch.utils.data import DataLoader, WeightedRandomSampler

from callback_trainer import CheckpointError


class OwnRandomOrder:
    def __init__(self):
        self.generator = random.Random(1)

    def __len__(self):
        return 14

    def __iter__(self):
        return iter(self.generator.sample(range(14), 14))


def seeded():
    return torch.Generator().manual_seed(3)


DATA = {
    "dataset": lambda: {"data": Augmented()},
    "dataset, 2 workers": lambda: {"data": Augmented(), "num_workers": 2},
    "loader": lambda: {"data": DataLoader(Augmented(), 2, shuffle=True)},
    "loader, 2 workers": lambda: {
        "data": DataLoader(Augmented(), 2, shuffle=True, num_workers=2, generator=seeded()),
    },
    "weighted sampler": lambda: {
        "data": DataLoader(
            Augmented(), 2, sampler=WeightedRandomSampler(range(1, 15), 14, generator=seeded())
        )
    },
    "sampler with its own state": lambda: {
        "data": DataLoader(Augmented(), 2, sampler=OwnRandomOrder())
    },
    "stream": lambda: {"data": Stream()},
    "stream, 2 workers": lambda: {"data": Stream(12), "num_workers": 2},
    "stream with state": lambda: {"data": StatefulStream()},
    "stream with state and a short batch": lambda: {"data": StatefulStream(11)},
    "async": lambda: {"async_save": True},
    "fp16": lambda: {"mixed_precision": "fp16"},
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", DATA)
def test_resuming_from_every_update_gives_the_same_bits(kind):
    never_saved = hard_job("plain", **DATA[kind]())
    last = never_saved.train().global_step
    hard_job("saved", save_every=1, **DATA[kind]()).train()
    assert steps_in("saved/checkpoints") == list(range(1, last + 1))
    for step in range(1, last + 1):
        resumed = hard_job(f"from-{step}", resume=f"saved/checkpoints/step-{step}", **DATA[kind]())
        torch.manual_seed(99)
        resumed.train()
        assert outcome(resumed) == outcome(never_saved), step


@pytest.mark.parametrize("kind", ["dataset", "stream", "stream with state"])
def test_pausing_after_every_update_gives_the_same_bits_and_each_step_once(kind):
    whole = hard_job("whole", **DATA[kind]())
    whole.train()
    for _ in range(9):
        paused = hard_job("paused", ("post-optimizer-step", ask("pause")), **DATA[kind]())
        paused.train()
    assert outcome(paused) == outcome(whole)
    assert records("paused") == paused.state.log_history


@pytest.mark.slow
@pytest.mark.parametrize(("step", "workers"), [(2, 0), (4, 2)])
def test_resuming_in_a_new_process(step, workers):
    whole = hard_job("whole", save_every=1)
    whole.train()
    python(
        TESTS / "job.py",
        "new",
        json.dumps({"resume": f"whole/checkpoints/step-{step}", "num_workers": workers}),
    )
    assert json.loads(Path("new.0.json").read_text()) == outcome(whole)


@pytest.mark.slow
def test_kills_at_random_moments():
    assert "Same bits after 8 kills" in python(TESTS / "kill_and_resume.py", 8)


@pytest.mark.parametrize("value", [0.1 + 0.2, 5e-324, -math.inf, math.nan, 10**30, "é\t", "\udc80"])
def test_the_history_comes_back_as_it_was_logged(value):
    note = "pre-log", lambda trainer, metrics: metrics | {"note": value}
    linear([1], note, output_dir="run", save_at_end=True).train()
    assert repr(linear([1], output_dir="run").train().log_history[0]["note"]) == repr(value)


@pytest.mark.slow
@pytest.mark.parametrize("scheduler", ["constant", "cosine"])
@pytest.mark.parametrize("event", ["pre-epoch", "post-epoch", "post-optimizer-step"])
def test_a_parameter_group_added_during_training_resumes(event, scheduler):
    def job(run, *callbacks):
        def unfreeze(trainer):
            if trainer.global_step == 3 or (event == "pre-epoch" and trainer.state.epoch == 1):
                thawed = model[0].requires_grad_().parameters()
                trainer.optimizer.add_param_group({"params": thawed, "lr": 0.1})

        model = net()
        model[0].requires_grad_(False)
        return Regression(
            config(output_dir=run, epochs=3, scheduler=scheduler),
            model=model,
            train_data=points(),
            optimizer=torch.optim.Adam(model[3].parameters()),
            callbacks=[(event, unfreeze), *callbacks],
        )

    whole = job("whole")
    whole.train()
    for _ in range(9):
        paused = job("paused", ("post-optimizer-step", ask("pause")))
        paused.train()
    assert (paused.global_step, len(paused.optimizer.param_groups)) == (9, 2)
    assert torch.equal(weights(paused), weights(whole))


def test_an_optimizer_that_was_built_with_other_groups_is_refused():
    def job(optimizer):
        return Regression(
            config(output_dir="run", save_at_end=True),
            model=net(),
            train_data=points(),
            optimizer=optimizer,
        )

    job(lambda parameters: torch.optim.SGD([{"params": [p]} for p in parameters])).train()
    with pytest.raises(CheckpointError, match="has 4 parameter groups, and this one has 1"):
        job(torch.optim.SGD).train()


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_stored_run_of_each_format_resumes(version):
    """The fixture is one weight after SGD with momentum on 1, 2, 3 of the values 1 to 5."""
    shutil.copytree(TESTS / "fixtures" / f"run-format-{version}", "run")
    trainer = format_fixture_job("run")
    trainer.train()
    weight = velocity = 0
    for value in range(1, 6):
        velocity = 0.5 * velocity + value
        weight -= 0.25 * velocity
    assert (trainer.model.w.item(), trainer.get_callback(Counter).count) == (weight, 5)
    assert [record["step"] for record in records("run")] == [1, 2, 3, 4, 5]
    assert "Resuming from" in Path("run/train.log").read_text()


def format_fixture_job(run, *callbacks):
    return Linear(
        config(output_dir=run, batch_size=1, shuffle=False, log_every=1),
        model=Weight(),
        train_data=floats(range(1, 6)),
        optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.25, momentum=0.5),
        callbacks=[Counter(), *callbacks],
    )


@pytest.mark.parametrize("data", [Augmented, StatefulStream])
def test_no_skipped_sample_is_loaded_again(data):
    first, second = data(), data()
    hard_job("run", at_step(1, ask("pause")), data=first, epochs=1).train()
    state = hard_job("run", data=second, epochs=1).train()
    assert (state.global_step, len(second.loaded)) == (3, 8)
    assert sorted(first.loaded[:6] + second.loaded) == list(range(14))


@pytest.mark.parametrize("kind", [list, iter])
def test_another_batch_size_goes_on_with_the_examples_not_yet_seen(kind):
    seen = []
    note = "pre-step", lambda trainer, batch: seen.extend(batch.tolist())
    linear(
        kind(floats(range(11))), note, at_step(1, ask("pause")), output_dir="run", batch_size=3
    ).train()
    linear(kind(floats(range(11))), note, output_dir="run", batch_size=5).train()
    assert seen == list(range(11))


class Counter:
    def __init__(self, by=1):
        self.by, self.count = by, 0

    def post_optimizer_step_callback(self, trainer):
        self.count += self.by

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def test_two_objects_of_one_class_each_get_their_own_state_in_place():
    linear([1], Counter(2), Counter(5), output_dir="run", save_at_end=True).train()
    two, five = Counter(), Counter()
    linear([1], two, ("post-step", five.post_optimizer_step_callback), output_dir="run").train()
    assert (two.count, five.count) == (2, 5)


def test_callbacks_that_came_or_went_are_named(capsys):
    class Other(Counter):
        pass

    linear([1], Counter(), output_dir="run", save_at_end=True).train()
    linear([1], Other(), output_dir="run").train()
    warnings = capsys.readouterr().err
    assert "state for Counter#1, which this run lacks" in warnings
    assert "no state for Other#1" in warnings


def test_a_subclass_adds_state_and_pre_train_does_not_wipe_it():
    class Summing(Linear):
        def pre_train_callback(self):
            self.total = 0

        def pre_step_callback(self, batch):
            self.total += batch.item()

        def state_dict(self):
            return super().state_dict() | {"total": self.total}

        def load_state_dict(self, state):
            super().load_state_dict(state)
            self.total = state["total"]

    linear([1, 2, 4], at_step(2, ask("pause")), cls=Summing, output_dir="run").train()
    resumed = linear([1, 2, 4], cls=Summing, output_dir="run")
    resumed.train()
    assert resumed.total == 7


def test_what_a_callback_froze_or_set_stays_so():
    def freeze(trainer):
        trainer.model[0].requires_grad_(False)
        trainer.model[2].eval()
        trainer.optimizer.param_groups[0]["lr"] = 0.3

    def run(folder, *callbacks):
        trainer = regression(
            at_step(1, freeze), *callbacks, model=net(0.5), output_dir=folder, batch_size=4
        )
        trainer.train()
        return weights(trainer)

    run("paused", at_step(2, ask("pause")))
    assert torch.equal(run("paused"), run("whole"))


def test_a_changed_interval_holds_and_is_logged():
    linear(range(7), at_step(4, ask("stop")), output_dir="run", save_every=4).train()
    linear(range(7), output_dir="run", save_every=2).train()
    assert steps_in("run/checkpoints") == [4, 6]
    assert "save_every changed: 4 -> 2" in Path("run/train.log").read_text()


@pytest.mark.parametrize(
    ("before", "after", "rates"),
    [
        ({}, {"learning_rate": 0.4}, [0.4, 0.4]),
        ({"scheduler": "linear"}, {"scheduler": "linear", "learning_rate": 0.4}, [0.2, 0.1]),
        ({"scheduler": "linear"}, {"scheduler": "linear", "epochs": 2}, [0.075, 0.0625]),
        ({"scheduler": "linear"}, {}, [0.1, 0.1]),
        ({}, {"optimizer": "adam", "learning_rate": 0.3}, [0.3, 0.3]),
    ],
)
def test_the_new_config_wins_over_the_restored_rate(before, after, rates):
    linear(range(4), at_step(2, ask("pause")), output_dir="run", log_every=1, **before).train()
    history = linear(range(4), output_dir="run", log_every=1, **after).train().log_history
    assert [record["learning_rate"] for record in history[2:4]] == pytest.approx(rates)


def test_new_hyperparameters_in_code_win_too():
    def job(*callbacks, scheduler, **group):
        return Regression(
            config(output_dir="run", batch_size=4, log_every=1),
            model=net(),
            train_data=points(),
            optimizer=lambda parameters: torch.optim.SGD(parameters, **group),
            scheduler=scheduler,
            callbacks=callbacks,
        )

    def halving(optimizer):
        return torch.optim.lr_scheduler.MultiStepLR(optimizer, [1], 0.5)

    job(at_step(2, ask("pause")), scheduler=halving, lr=0.2).train()
    resumed = job(at_step(3, ask("pause")), scheduler=halving, lr=0.4, weight_decay=0.1)
    assert resumed.train().log_history[-1]["learning_rate"] == 0.2
    assert resumed.optimizer.param_groups[0]["weight_decay"] == 0.1
    other = job(
        scheduler=lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), lr=0.4
    )
    assert other.train().log_history[3]["learning_rate"] == 0.05


def test_a_finished_run_says_so_unless_its_limits_are_raised(capsys):
    def run(folder, **limits):
        seen = []
        trainer = hard_job(
            folder, *recorder(seen, "step", "epoch", "save"), scheduler="constant", **limits
        )
        trainer.train()
        return seen, weights(trainer)

    _, first = run("run", max_steps=4)
    seen, again = run("run", max_steps=4)
    assert seen == [] and torch.equal(first, again)
    assert "already finished, at step 4" in capsys.readouterr().err
    assert torch.equal(run("run")[1], run("whole")[1])


def test_what_a_crashed_run_logged_after_its_checkpoint_is_not_kept_twice():
    def crash(trainer):
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        linear(range(6), at_step(5, crash), output_dir="run", log_every=1, snapshot_every=3).train()
    with Path("run/metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "lo')
    linear(range(6), output_dir="run", log_every=1).train()
    assert [record["step"] for record in records("run")] == [1, 2, 3, 4, 5, 6]


def test_a_moved_run_goes_on():
    whole = hard_job("whole", metric_for_best="loss")
    whole.train()
    hard_job("here", at_step(4, ask("pause")), metric_for_best="loss").train()
    Path("here").rename("there")
    moved = hard_job("there", metric_for_best="loss")
    assert (
        moved.train().best_checkpoint
        == Path("there/checkpoints", whole.state.best_checkpoint.name).absolute()
    )
    assert outcome(moved) == outcome(whole)


def test_resume_false_and_a_foreign_checkpoint_leave_a_folder_as_it_is():
    for run in ("run", "other"):
        linear([1], output_dir=run, save_at_end=True).train()
    before = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    for resume in (False, "other/checkpoints/step-1"):
        with pytest.raises(CheckpointError, match="already holds checkpoints"):
            linear([1, 2], output_dir="run", resume=resume).train()
    assert before == {path: path.read_bytes() for path in before}


def test_going_back_to_an_earlier_checkpoint_sets_later_ones_aside():
    linear(range(4), output_dir="run", save_every=1).train()
    linear(
        range(4), output_dir="run", resume="run/checkpoints/step-1", max_steps=2, save_every=1
    ).train()
    assert steps_in("run/checkpoints") == [1, 2]
    assert len(list(Path("run/set-aside").iterdir())) == 3


def test_starting_over_keeps_the_earlier_metrics():
    for _ in range(2):
        linear([1], output_dir="run").train()
    assert (
        len(records("run"))
        == len(Path("run/set-aside/1-metrics.jsonl").read_text().splitlines())
        == 1
    )


def test_save_and_load_by_hand():
    first = hard_job(
        "first", at_step(4, lambda trainer: trainer.save("mine") and None, "post-optimizer-step")
    )
    first.train()
    second = hard_job("second")
    second.load("mine")
    assert second.global_step == 4
    second.train()
    assert outcome(second)["weights"] == outcome(first)["weights"]


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 1)
        self.second.weight = self.first.weight

    def forward(self, x):
        return self.head(self.second(self.first(x)))


def test_tied_and_compiled_models_keep_the_plain_models_keys():
    from safetensors.torch import load_file

    model = Tied()
    model.head = torch.compile(model.head, backend="eager")
    saved = regression(
        model=model, compile="eager", output_dir="run", save_at_end=True, export_every=9
    )
    saved.train()
    plain, exported = Tied(), Tied()
    regression(model=plain, output_dir="run").train()
    exported.load_state_dict(load_file("run/exports/step-3/model.safetensors"))
    assert plain.second.weight is plain.first.weight
    assert torch.equal(weights(plain), weights(saved)) and torch.equal(
        weights(exported), weights(saved)
    )


def test_an_unknown_state_of_the_epoch_is_refused(monkeypatch):
    agenda = {"epoch": "ajar", "wanted": [], "done": []}
    with monkeypatch.context() as patch:
        patch.setattr("callback_trainer.training.triggers.Triggers.state_dict", lambda _: agenda)
        saved = linear([1, 2]).save()
    with pytest.raises(CheckpointError, match="unknown state 'ajar'"):
        linear([1, 2]).load(saved)
