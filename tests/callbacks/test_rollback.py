"""`Rollback`, against a plain loop that never sees the omitted batches."""

import itertools
import json
import math
import random
import shutil
import threading
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import (
    ask,
    at_step,
    hard_job,
    net,
    outcome,
    points,
    records,
    regression,
    steps_in,
    weights,
)

from callback_trainer import Mirror, Rollback, TrainingError
from callback_trainer.callbacks.spikes import LossLevel


def poisoned(*rows, by=1e4):
    data = points(60)
    data.tensors[1][list(rows)] = by
    return data


def job(data, *callbacks, rollback=None, **settings):
    defaults = {"output_dir": "run", "batch_size": 2, "shuffle": False, "fused_optimizer": False}
    defaults |= {"log_every": 1, "save_every": 5, "learning_rate": 0.01}
    return regression(rollback or Rollback(), *callbacks, data=data, **defaults | settings)


def plain_loop(batches):
    model, (x, y) = net(), points(60).tensors
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0)
    for batch in batches:
        optimizer.zero_grad()
        F.mse_loss(model(x[2 * batch : 2 * batch + 2]), y[2 * batch : 2 * batch + 2]).backward()
        optimizer.step()
    return weights(model)


def rollbacks(run="run"):
    return [json.loads(line) for line in Path(run, "rollbacks.jsonl").read_text().splitlines()]


@pytest.mark.slow
@pytest.mark.parametrize("by", [1e4, math.nan])
@pytest.mark.parametrize(
    ("settings", "first", "end"),
    [
        ({}, 15, 18),
        ({"async_save": True, "keep_last": 1}, 15, 18),
        ({"log_every": 2, "save_every": 1, "keep_last": 1}, 16, 18),
        ({"log_every": 3, "save_every": None, "snapshot_every": 2}, 14, 18),
        ({"save_every": None, "snapshot_minutes": 1e-9}, 0, 18),
        ({"save_every": None, "rollback": Rollback(every=4)}, 16, 18),
    ],
)
def test_it_goes_back_and_leaves_out_the_batches_up_to_the_spike(settings, first, end, by):
    trainer = job(poisoned(34, by=by), **settings)
    trainer.train()
    kept = [*range(first), *range(end, 30)]
    torch.testing.assert_close(weights(trainer), plain_loop(kept))
    (entry,) = rollbacks()
    places = [entry[key]["example"] for key in ("omitted_from", "omitted_until")]
    assert (entry["spike_step"], entry["back_to"], places) == (end, first, [2 * first, 2 * end])
    assert entry["abandoned_records"][-1]["step"] == end
    assert all(record.get("loss", 0) < 10 for record in records("run"))
    assert "Rollback 1 of 3: the loss is" in Path("run/train.log").read_text()


def test_whole_epochs_can_be_left_out():
    def once(trainer, loss):
        return loss * math.nan if trainer.data_position == (2, 10) else loss

    trainer = job(points(60), ("post-loss", once), save_every=None, epochs=3)
    trainer.train()
    torch.testing.assert_close(weights(trainer), plain_loop(range(6, 30)))


def test_a_state_that_holds_the_harm_is_passed_over():
    def harm(trainer):
        if trainer.data_position == (0, 28):
            trainer.model[3].bias.grad.fill_(math.nan)

    trainer = job(points(60), ("pre-optimizer-step", harm))
    trainer.train()
    torch.testing.assert_close(weights(trainer), plain_loop([*range(10), *range(16, 30)]))


def test_after_two_failures_from_one_state_it_goes_further_back():
    def harm(trainer):
        if trainer.data_position == (0, 30) and trainer.global_step == 15:
            trainer.model[3].bias.data += 1e3

    trainer = job(points(60), ("post-optimizer-step", harm), keep_last=1)
    trainer.train()
    assert [entry["back_to"] for entry in rollbacks()] == [15, 15, 10]
    torch.testing.assert_close(weights(trainer), plain_loop([*range(10), *range(18, 30)]))


def test_it_gives_up_and_goes_on_when_it_is_allowed_more():
    data = poisoned(22, 34, 50)
    for _ in range(2):
        with pytest.raises(TrainingError, match="gives up after 2 rollbacks.*max_rollbacks"):
            job(data, rollback=Rollback(max_rollbacks=2), keep_last=1).train()
    resumed, whole = job(data, keep_last=1), job(data, output_dir="whole")
    assert resumed.train().global_step == whole.train().global_step
    assert torch.equal(weights(resumed), weights(whole))


def test_a_healthy_run_keeps_its_bits():
    outcomes = []
    for run, callbacks in [("run", [Rollback(every=2)]), ("plain", [])]:
        trainer = hard_job(run, *callbacks, log_every=1)
        trainer.train()
        outcomes.append(outcome(trainer))
    assert outcomes[0] == outcomes[1]


class Killed(KeyboardInterrupt):
    """Nothing is saved for it."""


def spike(trainer, loss):
    return loss * 1e4 if trainer.data_position == (2, 6) else loss


@pytest.mark.parametrize(
    "stop", ["kill", *(pytest.param(s, marks=pytest.mark.slow) for s in ("pause", "wipe"))]
)
def test_a_run_that_is_stopped_anywhere_in_a_rollback_resumes_to_the_same_bits(stop):
    settings = {"log_every": 1, "save_every": 3, "keep_last": 1, "epochs": 4}
    whole = hard_job("whole", Rollback(), ("post-loss", spike), **settings)
    whole.train()
    assert [(entry["spike_step"], entry["back_to"]) for entry in rollbacks("whole")] == [(8, 6)]

    def make(*more):
        copy = [Mirror("copy")] if stop == "wipe" else []
        return hard_job("run", Rollback(), ("post-loss", spike), *copy, *more, **settings)

    for at in range(12):
        events = itertools.count()

        def interrupt(trainer, at=at, events=events):
            if trainer.state.epoch >= 2 and next(events) == at:
                ask("pause")(trainer)
                if stop != "pause":
                    raise Killed

        names = ("pre-log", "pre-load", "post-load", "pre-epoch", "pre-save", "post-save")
        try:
            make(*((name, interrupt) for name in names)).train()
        except Killed:
            if stop == "wipe":
                wait_for_copier()
                shutil.rmtree("run")
        resumed = make()
        resumed.train()
        assert outcome(resumed) == outcome(whole), at
        assert len(rollbacks()) == 1
        for folder in ("run", "copy"):
            shutil.rmtree(folder, ignore_errors=True)


def wait_for_copier():
    for thread in threading.enumerate():
        if thread.name == "callback-trainer-mirror":
            thread.join()


def test_a_rollback_that_was_cut_short_is_completed_even_if_the_spike_does_not_come_again():
    def die(trainer):
        raise Killed

    settings = {"log_every": 3, "save_every": 1}
    faulty, sound = poisoned(34), points(60)
    faulty.fingerprint = sound.fingerprint = "the same rows, read once with a fault"
    with pytest.raises(Killed):
        job(faulty, ("pre-load", die), **settings).train()
    resumed = job(sound, **settings)
    resumed.train()
    torch.testing.assert_close(weights(resumed), plain_loop([*range(15), *range(18, 30)]))


def test_it_can_join_a_run_that_has_begun():
    settings = {"output_dir": "run", "batch_size": 2, "shuffle": False, "learning_rate": 0.01}
    data = poisoned(18, by=math.nan)
    regression(at_step(7, ask("pause")), data=data, **settings).train()
    job(data, save_every=None).train()
    assert [entry["back_to"] for entry in rollbacks()] == [7]


def test_retention_spares_one_state_in_reserve_and_no_more():
    job(points(60), keep_last=1).train()
    assert steps_in("run/checkpoints") == [25, 30]


def test_it_needs_a_log():
    with pytest.raises(ValueError, match="log_every is null"):
        job(points(), log_every=None).train()


def first_spike(losses):
    level = LossLevel()
    for index, loss in enumerate(losses):
        if loss > level.limit(10):
            return index
        level.add(loss)


@pytest.mark.parametrize("offset", [0, -3, -100])
def test_a_spike_stands_out_from_a_falling_loss_of_either_sign(offset):
    draw = random.Random(0)
    curve = [offset + 3 + 8 * math.exp(-n / 40) + draw.gauss(0, 0.05) for n in range(300)]
    assert first_spike(curve) is None
    for at in (30, 100, 250):
        assert first_spike([*curve[:at], curve[at] + 5]) == at
    assert first_spike([*curve, *(curve[-1] + 0.05 * 1.2**n for n in range(30))]) > 300


def test_the_noise_of_single_examples_is_no_spike():
    draw = random.Random(0)
    assert all(first_spike(draw.gauss(0, 1) ** 2 for _ in range(200)) is None for _ in range(10))
