"""`load()` within a run, and `train()` after an error: both are a resume."""

import contextlib
import random
from pathlib import Path

import pytest
import torch
from support import (
    Augmented,
    Linear,
    StatefulStream,
    Stream,
    ask,
    at_step,
    floats,
    hard_job,
    linear,
    outcome,
    recorder,
    records,
    result,
    steps_in,
)
from torch.utils.data import DataLoader, IterableDataset

from callback_trainer import EMA, TrainingError


def once(event, step, action):
    done = []

    def act(trainer):
        if trainer.global_step == step and not done:
            done.append(step)
            action(trainer)

    return event, act


def back_to(step):
    return lambda trainer: trainer.load(trainer.run_folder / f"checkpoints/step-{step}")


@pytest.mark.slow
@pytest.mark.parametrize("data", [Augmented, Stream, StatefulStream])
@pytest.mark.parametrize(
    ("event", "step", "target"),
    [
        ("post-log", 2, 1),
        ("post-log", 8, 2),
        ("post-optimizer-step", 5, 3),
        ("post-evaluate", 6, 4),
        ("post-epoch", 6, 5),
        ("pre-epoch", 6, 2),
        ("post-save", 7, 6),
    ],
)
def test_going_back_ends_with_the_bits_and_files_of_a_run_that_did_not(data, event, step, target):
    whole = hard_job("whole", EMA(0.5), data=data(), save_every=1)
    whole.train()
    back = hard_job("back", EMA(0.5), once(event, step, back_to(target)), data=data(), save_every=1)
    back.train()
    assert outcome(back) == outcome(whole)
    assert records("back") == back.state.log_history
    assert (steps_in("back/checkpoints"), result("back")["status"]) == ([*range(1, 10)], "finished")


def test_going_back_waits_for_a_save_and_undoes_what_callbacks_froze():
    def job(run, *callbacks):
        def change(trainer):
            trainer.model[0].requires_grad_(False)
            trainer.model[2].eval()

        return hard_job(run, at_step(4, change), *callbacks, save_every=2, async_save=True)

    whole = job("whole")
    whole.train()
    back = job("back", once("post-optimizer-step", 5, back_to(2)))
    back.train()
    assert outcome(back) == outcome(whole)


class OwnOrder:
    def __init__(self):
        self.generator = random.Random(1)

    def __len__(self):
        return 4

    def __iter__(self):
        return iter(self.generator.sample(range(4), 4))


def test_a_sampler_with_its_own_state_goes_back_within_any_epoch():
    def run(folder, *callbacks):
        data = DataLoader(floats([1, 10, 100, 1000]), sampler=OwnOrder())
        settings = {"shuffle": True, "epochs": 3, "save_every": 1, "log_every": 1}
        trainer = linear(data, *callbacks, output_dir=folder, **settings)
        return [record["loss"] for record in trainer.train().log_history]

    assert run("back", once("post-log", 6, back_to(2))) == run("whole")
    # The checkpoint holds its own epoch's order. For those after it, the sampler draws again.
    far, whole = run("far", once("post-log", 10, back_to(2))), run("whole")
    assert far[:4] == whole[:4] and len(far) == len(whole)


@pytest.mark.parametrize("event", ["pre-step", "post-backward", "pre-optimizer-step"])
def test_within_a_window_load_says_when_to_call_it(event):
    with pytest.raises(TrainingError, match="between updates: in post-optimizer-step"):
        linear(range(4), once(event, 2, back_to(1)), save_every=1).train()


def test_going_back_again_and_again_is_warned_of(capsys):
    turns = iter(range(6))

    def go_back(trainer):
        if next(turns, None) is not None:
            trainer.load("run/checkpoints/step-1")

    linear([1, 2], at_step(2, go_back), save_every=1, output_dir="run").train()
    assert capsys.readouterr().err.count("it may never end") == 1


def test_an_iterator_cannot_go_back():
    with pytest.raises(TrainingError, match="cannot give its examples again"):
        linear(iter(floats(range(4))), once("post-step", 3, back_to(1)), save_every=1).train()


@pytest.mark.parametrize("in_callback", [False, True])
def test_loading_after_training_leaves_the_run_finished_until_it_goes_on(in_callback):
    callbacks = [once("post-train", 4, back_to(2))] if in_callback else []
    trainer = linear([1, 2, 4, 8], *callbacks, save_every=2, log_every=1, output_dir="run")
    trainer.train()
    if not in_callback:
        back_to(2)(trainer)
    assert trainer.model.w.item() == pytest.approx(-0.3)
    assert (result("run")["status"], result("run")["global_step"]) == ("finished", 4)
    assert records("run") == trainer.state.log_history and len(records("run")) == 4
    assert steps_in("run/checkpoints") == [2, 4]
    trainer.train()
    assert trainer.model.w.item() == pytest.approx(-1.5)
    assert [record["step"] for record in records("run")] == [1, 2, 3, 4]


# Training again after an error


class Place(IterableDataset):
    place = 0

    def __iter__(self):
        while self.place < 7:
            self.place += 1
            yield torch.tensor(2.0 ** (self.place - 1))
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class Again:
    def __iter__(self):
        return iter(floats(2**n for n in range(7)))


def at_call(event, number, error):
    calls = []

    def fail(trainer):
        calls.append(None)
        if len(calls) == number:
            raise error

    return event, fail


def summary(trainer):
    keys = ("step", "loss", "eval_loss", "copy")
    return {
        "weight": trainer.model.w.item(),
        "progress": (trainer.global_step, trainer.state.epoch, trainer.state.samples_seen),
        "history": [[record.get(key) for key in keys] for record in records(trainer.run_folder)],
        "exports": steps_in(trainer.run_folder / "exports"),
        "status": result(trainer.run_folder)["status"],
    }


def busy(data, *callbacks, **settings):
    copy = "pre-step", lambda trainer, batch: trainer.record("copy", batch.mean())
    intervals = dict.fromkeys(["log_every", "eval_every", "export_every", "save_every"], 2)
    settings = intervals | {"gradient_accumulation_steps": 2, "save_at_end": True} | settings
    return linear(data, copy, *callbacks, eval_data=floats([1, 3]), **settings)


STAGES = ["step", "loss", "backward", "optimizer-step", "log", "evaluate", "eval-step", "export"]
EVENTS = [f"{kind}-{s}" for s in (*STAGES, "save", "commit", "epoch") for kind in ("pre", "post")]


@pytest.mark.slow
@pytest.mark.parametrize("event", EVENTS)
@pytest.mark.parametrize(
    ("data", "error", "limits"),
    [
        (lambda: list(Again()), KeyboardInterrupt, {"epochs": 2}),
        (Place, MemoryError, {"max_steps": 7}),
        (Again, MemoryError, {"epochs": 2, "async_save": True}),
    ],
)
def test_training_again_loses_no_example_and_serves_what_was_due(event, data, error, limits):
    whole = busy(data(), **limits)
    whole.train()
    trainer = busy(data(), at_call(event, 2, error), **limits)
    with pytest.raises(error):
        trainer.train()
    after_the_error = {trainer.global_step} & set(steps_in(trainer.run_folder / "checkpoints"))
    trainer.train()
    assert summary(trainer) == summary(whole)
    saved = [set(steps_in(each.run_folder / "checkpoints")) for each in (trainer, whole)]
    assert saved[0] == saved[1] | after_the_error


@pytest.mark.parametrize("interruption", [at_call("post-backward", 4, MemoryError), None])
def test_an_iterator_keeps_what_was_read_and_not_used(interruption):
    trainer = busy(iter(Again()), interruption or at_step(1, ask("pause")))
    with contextlib.suppress(MemoryError):
        trainer.train()
    assert (trainer.global_step, trainer.train().global_step) == (1, 4)
    assert trainer.model.w.item() == pytest.approx(-0.1 * (1.5 + 6 + 24 + 64))


def test_a_generator_that_has_raised_does_not_pass_for_finished():
    def examples():
        yield from floats([1, 2])
        raise OSError("the disk is gone")

    trainer = linear(examples())
    with pytest.raises(OSError, match="disk"):
        trainer.train()
    with pytest.raises(TrainingError, match="Run the program again"):
        trainer.train()


def test_an_update_is_not_made_twice_if_its_override_fails_after_the_optimizer():
    class Late(Linear):
        def optimizer_step(self):
            super().optimizer_step()
            if self.model.w < -0.25 and not Path("failed").exists():
                Path("failed").touch()
                raise MemoryError

    trainer = linear([1, 2, 4], cls=Late)
    with pytest.raises(MemoryError):
        trainer.train()
    assert (trainer.train().global_step, trainer.model.w.item()) == (3, pytest.approx(-0.7))


def test_post_epoch_is_made_up_for_when_the_last_evaluation_failed():
    seen = []
    failure = at_call("pre-eval-step", 1, MemoryError)
    trainer = linear(
        range(5), failure, *recorder(seen, "evaluate", "epoch"), eval_data=floats([1]), max_steps=3
    )
    with pytest.raises(MemoryError):
        trainer.train()
    trainer.train()
    assert seen == [("evaluate", 3), ("epoch", 3)]
