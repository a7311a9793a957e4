"""What each built-in callback does. test_contract.py has what they all must."""

import math
import re
import time
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from support import (
    ROOT,
    Linear,
    Regression,
    ask,
    at_step,
    floats,
    linear,
    recorder,
    regression,
    result,
    steps_in,
    weights,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from transformers import ViTConfig, ViTForImageClassification

from callback_trainer import (
    EMA,
    ConfigError,
    EarlyStopping,
    LoRA,
    Mixup,
    NaNGuard,
    TimeLimit,
    Track,
    Trainer,
    TrainingError,
)


def stopping(scores, *callbacks, **arguments):
    scored = (
        "post-evaluate",
        lambda t, _: {"eval_loss": scores[t.global_step - 1], "eval_f1": scores[t.global_step - 1]},
    )
    settings = {"eval_every": 1, "output_dir": "run", "save_at_end": True}
    return linear(
        [1] * len(scores),
        EarlyStopping(**arguments),
        scored,
        *callbacks,
        eval_data=floats([1]),
        **settings,
    )


@pytest.mark.parametrize(
    ("scores", "arguments", "last"),
    [
        ([5, 4, 4, 3, 9, math.nan, 9, 9], {"patience": 2}, 6),
        ([5, 4.9, 4.8, 4.7, 1], {"patience": 2, "min_delta": 0.5}, 3),
        ([1, 2, 3, 2, 9], {"patience": 1, "metric": "f1", "greater_is_better": True}, 4),
        ([1, 2, 3, 2, 9], {"patience": 1, "metric": "f1"}, 4),
    ],
)
def test_early_stopping(scores, arguments, last):
    assert stopping(scores, **arguments).train().global_step == last


def test_patience_is_counted_across_a_resume_and_an_ended_run_stays_ended():
    scores = [1, 2, 2, 2, 0, 0]
    assert stopping(scores, at_step(3, ask("stop"))).train().global_step == 3
    trainer, seen = stopping(scores), []
    assert [trainer.train().global_step for _ in range(2)] == [4, 4]
    assert stopping(scores, *recorder(seen, "step", "evaluate", "save")).train().global_step == 4
    assert seen == []
    assert stopping(scores, patience=4).train().global_step == 6


def test_early_stopping_counts_a_callbacks_evaluation_if_the_loop_makes_none():
    own = "post-epoch", lambda trainer: trainer.evaluate() and None
    settings = {"eval_data": floats([1]), "eval_every": None, "epochs": 9}
    assert linear([1], own, EarlyStopping(patience=2), **settings).train().global_step == 3


def test_patience_starts_again_for_other_evaluation_data():
    change = at_step(2, lambda trainer: setattr(trainer, "eval_data", floats([5])))
    trainer = linear(
        [1] * 9, EarlyStopping(patience=2), change, eval_data=floats([1]), eval_every=1
    )
    assert trainer.train().global_step == 4


def test_early_stopping_does_not_guess():
    with pytest.raises(ConfigError, match="greater_is_better"):
        stopping([1], metric="style").train()
    with pytest.raises(ConfigError, match="no eval_data"):
        linear([1], EarlyStopping()).train()


def test_a_time_limit_only_saves_and_the_next_run_gets_as_long(monkeypatch):
    now, seen = [0], []
    monkeypatch.setattr(
        "callback_trainer.callbacks.time_limit.time",
        type("Clock", (), {"monotonic": lambda: now[0]}),
    )
    tick = "pre-step", lambda trainer: now.__setitem__(0, now[0] + 25)
    for _ in range(2):
        linear(
            range(9),
            tick,
            TimeLimit(minutes=1),
            *recorder(seen, "evaluate", "save"),
            eval_data=floats([1]),
            output_dir="run",
        ).train()
    assert (seen, result("run")["status"]) == ([("save", 3), ("save", 6)], "stopped")


def test_mixup_blends_inputs_and_labels_alike():
    class Classifier(Regression):
        def loss(self, batch):
            seen.append(batch)
            return F.cross_entropy(self.model(batch[0]), batch[1])

    seen, data = [], list(zip(torch.eye(4), range(4), strict=True))
    regression(
        Mixup(alpha=5), cls=Classifier, model=nn.Linear(4, 4), data=data, eval_data=data, epochs=3
    ).train()
    training, evaluation = seen[::2], seen[1::2]
    assert all(torch.equal(x, y) and torch.allclose(y.sum(1), torch.ones(4)) for x, y in training)
    assert any(((y > 0) & (y < 1)).any() for _, y in training)
    assert all(y.tolist() == [0, 1, 2, 3] for _, y in evaluation)
    with pytest.raises(ConfigError, match="floating-point inputs"):
        regression(Mixup(), data=[(1, 2)]).train()


def test_mixup_leaves_a_model_its_own_loss():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    shape = {"image_size": 4, "patch_size": 4, "num_hidden_layers": 1, "num_labels": 5}
    model, image = ViTForImageClassification(ViTConfig(**sizes, **shape)), torch.randn(3, 4, 4)
    labels = torch.tensor([0, 2, 2, 4])
    expected = F.cross_entropy(model(image.expand(4, -1, -1, -1)).logits, labels).item()
    data = [{"pixel_values": image, "labels": label} for label in labels]
    state = regression(Mixup(), cls=Trainer, model=model, data=data).train()
    assert state.log_history[-1]["loss"] == pytest.approx(expected, rel=1e-4)


def test_mixup_with_hard_labels_gives_mixups_loss_on_average():
    class Likelihood(Regression):
        def loss(self, batch):
            return F.nll_loss(batch[0] + 0 * self.model(batch[0]), batch[1])

    def job(mixup):
        data = list(zip(torch.eye(32), range(32), strict=True))
        settings = {"batch_size": 32, "max_steps": 400, "log_every": 400}
        return regression(mixup, cls=Likelihood, model=nn.Linear(32, 32), data=data, **settings)

    # For a uniform share s, Mixup's loss is -(s * s + (1 - s) * (1 - s)), which averages -2/3.
    # One example in 32 is blended with itself, and has the loss -1.
    loss = job(Mixup(alpha=1, soft_labels=False)).train().log_history[-1]["loss"]
    assert loss == pytest.approx(-(31 * 2 / 3 + 1) / 32, abs=0.04)
    with pytest.raises(ConfigError, match="soft_labels=False"):
        job(Mixup()).train()


class Reporting(Linear):
    def eval_step(self, batch):
        return {"w": self.model.w}


def test_ema_is_evaluated_and_exported_and_training_keeps_its_own_weights():
    trainer = linear(
        [10, 10],
        EMA(0.5),
        cls=Reporting,
        eval_data=floats([1]),
        eval_every=1,
        export_every=2,
        output_dir="run",
    )
    assert [record["eval_w"] for record in trainer.train().log_history] == [-0.5, -1.25]
    assert (load_file("run/exports/step-2/model.safetensors")["w"], trainer.model.w) == (-1.25, -2)


@pytest.mark.parametrize("warmup", [True, False])
def test_ema_warms_its_decay_up(warmup):
    average = 0
    for n in range(1, 121):
        decay = min(0.9, max(0.5, (n + 1) / (n + 10))) if warmup else 0.9
        average = decay * average + (1 - decay) * -n
        if n == 20:
            early = average
    settings = {"eval_data": floats([1]), "eval_every": 20, "log_every": 20}
    history = linear([10] * 120, EMA(0.9, warmup), cls=Reporting, **settings).train().log_history
    assert [history[i]["eval_w"] for i in (0, -1)] == pytest.approx([early, average], rel=1e-5)


@pytest.mark.parametrize("norm", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_the_average_of_a_spectrally_normalised_layer_is_normalised(norm):
    def run(*callbacks):
        torch.manual_seed(0)
        x = torch.randn(64, 16)
        data = list(zip(x, x[:, :2] @ torch.randn(2, 16), strict=True))
        settings = {"data": data, "eval_data": data, "max_steps": 60, "learning_rate": 0.02}
        trainer = regression(*callbacks, model=norm(nn.Linear(16, 16, bias=False)), **settings)
        trainer.train()
        return trainer

    trainer = run(EMA(0.99, warmup=False))
    largest = torch.linalg.matrix_norm(trainer.predict(torch.eye(16)), 2).item()
    assert largest == pytest.approx(1, abs=0.01)
    assert torch.equal(weights(trainer), weights(run()))


def test_ema_averages_running_statistics_and_no_other_buffer():
    model, means = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1)), []
    model.register_buffer("mask", torch.tensor(-math.inf))
    note = "post-optimizer-step", lambda trainer: means.append(model[0].running_mean.clone())
    trainer = regression(EMA(0.5), note, model=model)
    trainer.train()
    exported = load_file(trainer.export() / "model.safetensors")
    assert torch.allclose(exported["0.running_mean"], means[0] / 4 + means[1] / 4 + means[2] / 2)
    assert exported["mask"] == -math.inf and torch.equal(model[0].running_mean, means[2])


def test_training_weights_are_back_when_evaluation_raises():
    trainer = linear(
        [10], EMA(0.5), ("pre-eval-step", lambda trainer: 1 / 0), eval_data=floats([1])
    )
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    assert trainer.model.w == -1


@pytest.mark.parametrize("precision", ["no", "fp16"])
def test_nan_guard_skips_names_and_keeps_the_batch(precision, capsys):
    trainer = linear(
        [1, 1, 1, math.nan, 1, 1],
        NaNGuard(),
        gradient_accumulation_steps=2,
        output_dir="run",
        mixed_precision=precision,
    )
    state = trainer.train()
    assert (state.global_step, state.skipped_updates, trainer.model.w.item()) == (
        2,
        1,
        pytest.approx(-0.2),
    )
    assert "skipped step 2: the loss on rank 0 is not finite" in capsys.readouterr().err
    (kept,) = Path("run/nan").iterdir()
    assert torch.load(kept).isnan().all()


def test_nan_guard_sees_gradients_and_undoes_running_statistics(capsys):
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1))
    spoil = (
        "pre-step",
        lambda t, batch: (batch[0] * math.nan, batch[1]) if t.state.samples_seen == 8 else None,
    )
    assert regression(NaNGuard(), spoil, model=model).train().skipped_updates == 1
    assert model[0].running_mean.isfinite().all()
    root = (
        "post-loss",
        lambda t, loss: (
            loss + t.model.w.abs().sqrt().sum() if not t.state.skipped_updates else None
        ),
    )
    assert linear([1, 1], NaNGuard(), root).train().global_step == 1
    assert "a gradient is not finite" in capsys.readouterr().err


def test_nan_guard_gives_up_only_after_enough_in_a_row():
    assert linear([math.inf, 1] * 3, NaNGuard(max_in_a_row=2)).train().global_step == 3
    with pytest.raises(TrainingError, match="gives up at step 2.*2 updates in a row"):
        linear(
            [1, math.nan, math.nan, 1], NaNGuard(max_in_a_row=2, keep=1), output_dir="run"
        ).train()
    assert len(list(Path("run/nan").iterdir())) == 1


def test_track_writes_each_step_once_across_a_crash():
    settings = {"output_dir": "run", "log_every": 1, "snapshot_every": 2, "eval_data": floats([3])}
    with pytest.raises(ZeroDivisionError):
        linear([1] * 5, Track(), at_step(4, lambda trainer: 1 / 0), **settings).train()
    time.sleep(1)  # TensorBoard orders its files by the second
    linear([1] * 5, Track("tensorboard"), **settings).train()
    events = EventAccumulator("run/tensorboard").Reload()
    assert [(e.step, round(e.value, 6)) for e in events.Scalars("loss")] == [
        (n + 1, round(-0.1 * n, 6)) for n in range(5)
    ]
    assert [(e.step, e.value) for e in events.Scalars("eval_loss")] == [(5, 3)]
    assert (steps_in("run/snapshots"), steps_in("run/checkpoints")[0]) == ([2], 4)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Track("tensorbord"), "'tensorboard'"),
        (lambda: Track("aim"), "pip install aim"),
        (lambda: TimeLimit(), "needs seconds"),
        (lambda: EMA(decay=1), "less than 1"),
        (lambda: regression(LoRA(target_modules=["nothing"])), "LoRA: .*nothing"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize("package", ["callbacks", "tasks", "integrations"])
def test_no_private_attribute_of_the_trainer_is_used(package):
    files = list((ROOT / "callback_trainer" / package).rglob("*.py"))
    private = re.compile(r"trainer\._|\._loop_|\._callback_plan")
    assert len(files) > 3
    assert [file.name for file in files if private.search(file.read_text())] == []
