"""`check`, `find_learning_rate` and `summary`."""

import itertools
import math
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from support import (
    Regression,
    StatefulStream,
    Stream,
    ask,
    at_step,
    config,
    hard_job,
    linear,
    net,
    outcome,
    points,
    regression,
    weights,
)
from tiny_lm import PAIRS, causal_lm
from torch import nn
from torch.utils.data import TensorDataset

from callback_trainer import (
    EMA,
    ConfigError,
    EarlyStopping,
    LoRA,
    Mirror,
    PrecisionChecker,
    Profile,
    Rollback,
    Text,
    Track,
    Trainer,
    TrainingError,
)


def check(trainer):
    trainer.check()


def find_rate(trainer):
    try:
        trainer.find_learning_rate(1e-4, 100, steps=20)
    except TrainingError as error:  # these jobs are noise, in which a loss need not fall
        assert "did not fall" in str(error)


both_tools = pytest.mark.parametrize("tool", [check, find_rate])


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@both_tools
@pytest.mark.parametrize("data", [lambda: None, Stream, StatefulStream])
def test_a_later_run_has_the_bits_of_one_without(tool, data):
    def job(run):
        callbacks = EMA(0.5), EarlyStopping(patience=50)
        return hard_job(run, *callbacks, data=data(), metric_for_best="loss")

    plain = job("plain")
    plain.train()
    trainer = job("run")
    settings = trainer.dump_config()
    tool(trainer)
    assert not Path("run").exists() and trainer.dump_config() == settings
    trainer.train()
    assert outcome(trainer) == outcome(plain)


@both_tools
@pytest.mark.parametrize("is_new", [True, False])
def test_a_paused_run_goes_on_and_its_folder_store_and_tracker_are_untouched(tool, is_new):
    def hello(trainer):
        trainer.log({"hello": 1, "note": Text("a")})

    def job():
        builtins = Mirror("copy"), Track(), Rollback(), Profile(start=1, steps=1)
        builtins += (PrecisionChecker(path="tensors", steps=1),)
        return hard_job("run", ("pre-train", hello), *builtins, log_every=1)

    plain = hard_job("plain", log_every=1)
    plain.train()
    trainer = job()
    with trainer.add_callback(*at_step(4, ask("pause"))):
        trainer.train()
    trainer, before = job() if is_new else trainer, files()
    tool(trainer)
    assert files() == before
    trainer.train()
    assert torch.equal(weights(trainer), weights(plain))


NOISE = np.random.default_rng(0)


@both_tools
def test_state_outside_any_state_dict_is_put_back_too(tool):
    def job():
        NOISE.bit_generator.state = np.random.default_rng(0).bit_generator.state
        calls, own = 0, random.Random(0)

        class Messy(Regression):
            scale = 1.0

            def loss(self, batch):
                type(self).scale *= 0.99
                return super().loss(batch) * self.scale * (1 + NOISE.random())

            def pre_train_callback(self):
                self.model[0].weight.register_hook(lambda gradient: gradient / 2)
                self.model[0].register_forward_hook(lambda module, args, output: output * 2)

        def shift(trainer, batch):
            nonlocal calls
            calls += 1
            trainer.model[0].bias.requires_grad_(calls < 3)
            trainer.model[3].weight.data = trainer.model[3].weight.data * 0.9
            return batch[0] + calls * own.random(), batch[1]

        return regression(("pre-step", shift), cls=Messy, epochs=2, optimizer="sgd")

    plain = job()
    plain.train()
    trainer = job()
    if tool is check:
        with pytest.raises(TrainingError, match="shift.calls changes during training"):
            trainer.check()
    else:
        tool(trainer)
    trainer.train()
    assert torch.equal(weights(trainer), weights(plain))


def test_check_reports_as_the_command_does(capsys):
    regression(eval_data=points(), progress=True).check()
    assert capsys.readouterr().err.splitlines() == [
        "ok: 4 x update, 2 x evaluate, 2 x checkpoint, 1 x export",
        "ok: a resume gives the same weights and state",
        "ok: the export, loaded afresh, gives the trainer's outputs",
    ]


@pytest.mark.parametrize("has_trained", [False, True])
def test_check_names_an_attribute_that_a_resume_loses(has_trained):
    class Counter:
        def __init__(self):
            self.count = 0

        def post_step_callback(self, trainer):
            self.count += 1

    counter = Counter()
    trainer = regression(counter)
    if has_trained:
        trainer.train()
    with pytest.raises(TrainingError, match="Counter.count changes during training"):
        trainer.check()
    assert counter.count == trainer.global_step == 3 * has_trained


def test_a_crash_in_a_check_is_raised_and_undone():
    trainer = regression(("post-export", lambda trainer: 1 / 0))
    with pytest.raises(ZeroDivisionError):
        trainer.check()
    assert trainer.global_step == 0 and torch.equal(weights(trainer), weights(net()))


@both_tools
def test_a_callback_of_transformers_is_put_back_too(tool):
    stopping = transformers.EarlyStoppingCallback(9, early_stopping_threshold=9)
    trainer = regression(stopping, eval_data=points(), metric_for_best="loss")
    tool(trainer)
    assert stopping.early_stopping_patience_counter == 0


def test_a_language_model_with_adapters(tiny):
    def job():
        return causal_lm(tiny, PAIRS, LoRA(rank=2, dropout=0.1), batch_size=2, max_steps=3)

    plain = job()
    plain.train()
    trainer = job()
    before = files()
    trainer.check()
    assert files() == before
    trainer.train()
    assert torch.equal(weights(trainer), weights(plain))


@both_tools
def test_an_iterator_is_refused_before_it_is_read(tool):
    trainer = regression()
    trainer.unlabelled = itertools.cycle([1, 2])
    with pytest.raises(TrainingError, match="trainer.unlabelled, an iterator"):
        trainer.check() if tool is check else trainer.find_learning_rate()
    assert next(trainer.unlabelled) == 1


def test_a_trial_within_a_run_is_refused():
    with pytest.raises(TrainingError, match="before train"):
        regression(("pre-train", check)).train()


class Bowl(Trainer):
    def loss(self, batch):
        return (self.model.w - 1).square().sum()


def test_the_rate_finder_follows_plain_gradient_descent():
    curve = linear([1] * 7, cls=Bowl, scheduler="cosine", warmup_steps=3).find_learning_rate(
        1e-3, 100, steps=51
    )
    error, losses = 1.0, []
    for rate in curve.rates:
        losses.append(error**2)
        error *= 1 - 2 * rate
    assert curve.rates == pytest.approx([10 ** (n / 10 - 3) for n in range(len(losses))])
    assert curve.losses[:26] == pytest.approx(losses[:26], rel=1e-3)
    assert 0.03 < curve.suggestion < 0.2  # descent diverges from a rate of 1
    curve.plot("rates.png")
    assert Path("rates.png").read_bytes().startswith(b"\x89PNG")


def test_the_suggested_rate_trains_and_the_search_ends_when_the_loss_shoots_up():
    x = torch.randn(256, 4, generator=torch.Generator().manual_seed(0))
    data = TensorDataset(x, x.sum(1, keepdim=True))
    settings = {"optimizer": "sgd", "batch_size": 16, "gradient_accumulation_steps": 2}
    curve = regression(data=data, **settings).find_learning_rate(highest=1e4)
    assert len(curve.losses) < 100 and all(map(math.isfinite, curve.losses))
    trainer = regression(data=data, learning_rate=curve.suggestion, epochs=8, **settings)
    assert trainer.train().log_history[-1]["loss"] < curve.losses[0] / 10


def test_groups_keep_their_ratio_under_a_scheduler_of_fixed_length():
    model = net()
    groups = [{"params": model[0].parameters(), "lr": 1}, {"params": model[3].parameters()}]
    optimizer = torch.optim.SGD(groups, lr=0.1)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, [1, 0.1], total_steps=3)

    def compare(trainer):
        first, second = (group["lr"] for group in trainer.optimizer.param_groups)
        assert second == pytest.approx(first / 10)

    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    trainer = Regression(
        config(), train_data=points(), callbacks=[("post-optimizer-step", compare)], **parts
    )
    find_rate(trainer)
    assert trainer.scheduler is scheduler and trainer.train().global_step == 3


def test_no_rate_is_suggested_where_the_loss_does_not_fall():
    with pytest.raises(TrainingError, match="did not fall"):
        linear([1] * 7, cls=Bowl).find_learning_rate(2, 100)
    with pytest.raises(ConfigError, match="lowest < highest"):
        linear([1]).find_learning_rate(1, 0.1)


def test_the_summary_counts_a_shared_weight_once():
    model = nn.Sequential(nn.Sequential(nn.Linear(40, 40), nn.Dropout().eval()), nn.Linear(40, 40))
    model[1].weight = model[0][0].weight
    model[1].bias.requires_grad_(False)
    trainer = regression(model=model)
    assert [line.split() for line in trainer.summary().splitlines()[1:]] == [
        ["0", "Sequential", "1,640", "1,640", "train"],
        ["0.0", "Linear", "1,640", "1,640", "train"],
        ["0.1", "Dropout", "0", "0", "eval"],
        ["1", "Linear", "1,640", "1,600", "train"],
        ["(all)", "Sequential", "1,680", "1,640", "train"],
    ]
    assert "Dropout" not in trainer.summary(depth=1)
