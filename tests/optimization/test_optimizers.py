"""Several optimizers, those that need the gradients again, and what a recipe can ask of them."""

import functools

import pytest
import torch
import torch.nn.functional as F
from support import (
    Linear,
    Regression,
    Weight,
    ask,
    at_step,
    config,
    floats,
    linear,
    net,
    points,
    regression,
    weights,
)
from torch import nn
from torch.optim import LBFGS, SGD, Adam
from torch.optim.lr_scheduler import CosineAnnealingLR, OneCycleLR, StepLR

from callback_trainer import CheckpointError, ConfigError, TrainingError, UserError


def two_optimizers(model):
    return {"body": Adam(model[0].parameters(), 0.05), "head": SGD(model[3].parameters(), 0.2, 0.5)}


def turn(update):
    return [["body"], ["head"], ["body", "head"]][update % 3]


class InTurns(Regression):
    asked = 0

    def active_optimizers(self):
        self.asked += 1
        return turn(self.global_step)

    def loss(self, batch):
        return len(self.active) * super().loss(batch)


def in_turns(*callbacks, cls=InTurns, **settings):
    defaults = {"batch_size": 2, "gradient_accumulation_steps": 3, "epochs": 2, "shuffle": False}
    return cls(
        config(**defaults | settings),
        model=net(),
        train_data=points(),
        optimizer=two_optimizers,
        scheduler=functools.partial(StepLR, step_size=2, gamma=0.5),
        callbacks=callbacks,
    )


def batches(size=6, epochs=2):
    return list(zip(*(tensor.split(size) for tensor in points().tensors), strict=True)) * epochs


def test_only_the_active_are_clipped_stepped_and_scheduled():
    trainer = in_turns(max_grad_norm=0.3, log_every=1)
    history = trainer.train().log_history
    model = net()
    optimizers = two_optimizers(model)
    schedulers = {name: StepLR(optimizer, 2, 0.5) for name, optimizer in optimizers.items()}
    for update, (x, y) in enumerate(batches()):
        model.zero_grad()
        (len(turn(update)) * F.mse_loss(model(x), y)).backward()
        for name in turn(update):
            (group,) = optimizers[name].param_groups
            assert history[update][f"learning_rate_{name}"] == group["lr"]
            nn.utils.clip_grad_norm_(group["params"], 0.3)
            optimizers[name].step()
            schedulers[name].step()
    assert torch.allclose(weights(trainer), weights(model), atol=1e-6) and trainer.asked == 8


@pytest.mark.parametrize("precision", ["no", "fp16"])
def test_they_resume_from_every_update(precision):
    whole = in_turns(mixed_precision=precision)
    whole.train()
    for _ in range(whole.global_step):
        paused = in_turns(
            ("post-optimizer-step", ask("pause")), mixed_precision=precision, output_dir="run"
        )
        paused.train()
    assert whole.global_step > 3 and torch.equal(weights(paused), weights(whole))
    with pytest.raises(CheckpointError, match="has the optimizers body, head"):
        regression(output_dir="run").train()


def test_an_overflow_in_an_inactive_optimizers_gradients_skips_nothing():
    def overflow(trainer):
        if trainer.active == ["head"]:
            trainer.model[0].weight.grad.fill_(torch.inf)

    plain, spoilt = (
        in_turns(*callbacks, mixed_precision="fp16")
        for callbacks in ([], [("post-backward", overflow)])
    )
    assert plain.train().skipped_updates == spoilt.train().skipped_updates
    assert torch.equal(weights(plain), weights(spoilt))


def test_callbacks_and_overrides_see_one_optimizer_over_all_groups():
    class OwnUpdate(InTurns):
        def optimizer_step(self):
            self.optimizer.step()
            self.scheduler.step()

    stock, own = in_turns(), in_turns(cls=OwnUpdate)
    stock.train()
    own.train()
    assert torch.equal(weights(stock), weights(own))
    assert isinstance(own.optimizer, torch.optim.Optimizer) and list(own.optimizers) == [
        "body",
        "head",
    ]
    own.optimizer.param_groups[1]["lr"] = 7
    assert own.optimizers["head"].param_groups[0]["lr"] == 7
    assert "momentum_buffer" in own.optimizer.state[own.model[3].weight]


def test_the_configs_schedule_applies_to_each():
    settings = config(scheduler="linear", max_steps=2, log_every=1)
    trainer = Regression(settings, model=net(), train_data=points(), optimizer=two_optimizers)
    last = trainer.train().log_history[-1]
    assert (last["learning_rate_body"], last["learning_rate_head"]) == (0.025, 0.1)


@pytest.mark.parametrize(
    ("answer", "parts", "message"),
    [
        (["haed"], {}, "Did you mean 'head'"),
        ([], {}, "must return some of body, head"),
        ("head", {"scheduler": {"tail": None}}, "scheduler for 'tail'"),
        (
            "head",
            {
                "callbacks": [
                    ("post-create-scheduler", lambda t, _: StepLR(t.optimizers["head"], 1))
                ]
            },
            "dict of schedulers",
        ),
    ],
)
def test_mistakes_with_names(answer, parts, message):
    cls = type("Choosing", (Regression,), {"active_optimizers": lambda self: answer})
    with pytest.raises(UserError, match=message):
        cls(config(), model=net(), train_data=points(), optimizer=two_optimizers, **parts).train()


def test_a_parameter_without_an_optimizer_is_refused():
    def head_only(model):
        return SGD(model[3].parameters())

    trainer = Regression(config(), model=net(), train_data=points(), optimizer=head_only)
    with pytest.raises(TrainingError, match=r"No optimizer has 0.weight, 0.bias.*requires_grad_"):
        trainer.train()
    trainer.model[0].requires_grad_(False)
    assert trainer.train().global_step == 3


def sharpness_aware_step(model, gradients_again, step):
    parameters = list(model.parameters())
    norm = torch.nn.utils.get_total_norm([p.grad for p in parameters])
    nudges = [0.1 * p.grad / norm for p in parameters]
    for parameter, nudge in zip(parameters, nudges, strict=True):
        parameter.data += nudge
    loss = gradients_again()
    for parameter, nudge in zip(parameters, nudges, strict=True):
        parameter.data -= nudge
    step()
    return float(loss)


def closure_for(model, x, y, clip=None):
    def closure():
        model.zero_grad()
        loss = F.mse_loss(model(x), y)
        loss.backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        return loss.detach()

    return closure


@pytest.mark.parametrize(("precision", "tolerance"), [("no", 1e-5), ("fp16", 5e-3)])
def test_sam_takes_a_few_lines_and_logs_the_first_pass(precision, tolerance):
    again = []

    class SAM(Regression):
        def loss(self, batch):
            self.record("twice", 2 * (loss := 0.01 * super().loss(batch)))
            return loss * 100

        def optimizer_step(self):
            step = super().optimizer_step
            again.append(sharpness_aware_step(self.model, self.recompute_gradients, step))

    settings = {"batch_size": 4, "gradient_accumulation_steps": 2, "max_grad_norm": 0.5}
    settings |= {"optimizer": "sgd", "learning_rate": 0.1, "shuffle": False, "log_every": 1}
    trainer = regression(cls=SAM, mixed_precision=precision, **settings)
    trainer._loop_parts.precision.load_state_dict(
        torch.amp.GradScaler("cpu", init_scale=256).state_dict()
    )
    history = trainer.train().log_history
    model, first, second = net(), [], []
    optimizer = SGD(model.parameters(), 0.1)
    for x, y in batches(8, 1):
        closure = closure_for(model, x, y, clip=0.5)
        first.append(float(closure()))
        second.append(sharpness_aware_step(model, closure, optimizer.step))
    assert torch.allclose(weights(trainer), weights(model), atol=tolerance)
    assert again == pytest.approx(second, abs=tolerance)
    assert [record["loss"] for record in history] == pytest.approx(first, abs=tolerance)
    assert [50 * record["twice"] for record in history] == pytest.approx(first, abs=tolerance)


@pytest.mark.parametrize("accumulation", [1, 3])
def test_lbfgs_works_as_it_comes_and_resumes(accumulation):
    make = functools.partial(LBFGS, max_iter=4, line_search_fn="strong_wolfe")
    data = [(x.double(), y.double()) for x, y in points(18)]
    settings = {"batch_size": 9 // accumulation, "gradient_accumulation_steps": accumulation}
    for _ in range(2):
        trainer = Regression(
            config(shuffle=False, output_dir="run", **settings),
            model=net().double(),
            train_data=data,
            optimizer=make,
            callbacks=[at_step(1, ask("pause"))],
        )
        trainer.train()
    model = net().double()
    optimizer = make(model.parameters())
    for x, y in zip(*(tensor.double().split(9) for tensor in points(18).tensors), strict=True):
        optimizer.step(closure_for(model, x, y))
    assert torch.allclose(weights(trainer), weights(model), atol=1e-9)


@pytest.mark.parametrize("owner", ["trainer", "callback"])
def test_each_batch_runs_again_with_what_pre_step_left_for_it(owner):
    class Factor:
        def pre_step_callback(self, trainer, batch):
            (trainer if owner == "trainer" else self).factor = batch.item()
            return [batch]

    class Twice(Linear):
        def loss(self, batch):
            batch[0] = batch[0] * (self if owner == "trainer" else factor).factor
            return self.model(batch[0])

        def optimizer_step(self):
            self.recompute_gradients()
            super().optimizer_step()

    factor = Factor()
    trainer = linear([2, 4], factor, cls=Twice, gradient_accumulation_steps=2, learning_rate=1)
    trainer.train()
    assert trainer.model.w.item() == -(2 * 2 + 4 * 4) / 2


def test_gradients_can_be_made_again_only_in_the_update():
    with pytest.raises(TrainingError, match="call it in optimizer_step"):
        linear([1], ("post-loss", lambda trainer: trainer.recompute_gradients())).train()


class Averaging(SGD):
    """Trains on the weights plus one, as schedule-free optimizers train on another point."""

    def __init__(self, parameters):
        super().__init__(parameters, lr=1)
        self.param_groups[0]["is_training"] = False

    def train(self, mode=True):
        (group,) = self.param_groups
        if group["is_training"] != mode:
            group["params"][0].data += 1 if mode else -1
            group["is_training"] = mode

    def eval(self):
        self.train(False)


def test_an_optimizers_own_modes_are_followed_through_evaluation_export_and_resume():
    class Showing(Linear):
        def eval_step(self, batch):
            return {"w": self.model.w}

    for callbacks in ([at_step(1, ask("pause"))], []):
        trainer = Showing(
            config(batch_size=1, shuffle=False, eval_every=1, export_every=1, output_dir="run"),
            model=Weight(),
            train_data=floats([2, 3, 1]),
            eval_data=floats([1]),
            optimizer=Averaging,
            callbacks=[*callbacks, ("pre-step", lambda t: t.record("w", t.model.w))],
        )
        history = trainer.train().log_history
    assert [record["eval_w"] for record in history] == [-2, -5, -6]
    assert (history[-1]["w"], trainer.model.w.item()) == (pytest.approx((1 - 1 - 4) / 3), -6)
    trainer.load_weights("run/exports/step-2")
    assert trainer.model.w.item() == -5


def test_an_optimizer_with_modes_that_is_assigned_later_hears_train():
    def replace(trainer):
        trainer.optimizer = Averaging(trainer.model.parameters())
        assert trainer.optimizer.param_groups[0]["is_training"]

    trainer = linear([1, 2], at_step(1, replace), learning_rate=1)
    trainer.train()
    assert trainer.model.w.item() == -3


def test_the_choice_of_optimizers_can_be_made_by_a_callback():
    trainer = in_turns(cls=Regression)
    trainer.add_callback("post-active-optimizers", lambda trainer, names: ["head"])
    trainer.train()
    assert torch.equal(trainer.model[0].weight, net()[0].weight)
    assert not torch.equal(trainer.model[3].weight, net()[3].weight)
    with pytest.raises(ConfigError, match="assign a dict of all of them"):
        trainer.optimizers["head"] = SGD(trainer.model.parameters())
    with pytest.raises(ConfigError, match="assign a dict of all of them"):
        trainer.optimizers = {}


def test_the_configs_rate_may_be_the_peak_of_one_cycle(capsys):
    Linear(
        config(learning_rate=0.3),
        model=Weight(),
        scheduler=lambda optimizer: OneCycleLR(optimizer, 0.3, total_steps=9),
    )
    assert not capsys.readouterr().err


class Tiny(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.hidden = nn.Embedding(3, 4), nn.Linear(4, 4)
        self.norm, self.head = nn.LayerNorm((1, 4)), nn.Linear(4, 1)

    def forward(self, x):
        return self.head(self.norm(self.hidden(x + self.table.weight[1])[:, None]))[:, 0]


def test_muon_takes_the_hidden_matrices_and_no_decay_spares_biases_and_norms():
    settings = {"learning_rate": 0.05, "weight_decay": 0.5, "no_decay": True, "shuffle": False}
    trainer = regression(model=Tiny(), optimizer="muon", fused_optimizer=False, **settings)
    trainer.train()
    model = Tiny()
    spared = [model.hidden.bias, *model.norm.parameters(), model.head.bias]
    groups = [
        {"params": [model.table.weight, model.head.weight]},
        {"params": spared, "weight_decay": 0},
    ]
    optimizers = [
        torch.optim.Muon([model.hidden.weight], 0.05, 0.5, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(groups, 0.05, weight_decay=0.5),
    ]
    for x, y in batches(8, 1):
        closure_for(model, x, y)()
        for optimizer in optimizers:
            optimizer.step()
    assert torch.equal(weights(trainer), weights(model))
    with pytest.raises(ConfigError, match="hidden matrices"):
        regression(model=nn.Linear(4, 1), optimizer="muon")


def test_warmup_ratio_and_wsd():
    trainer = linear([1] * 30, scheduler="wsd", warmup_ratio=0.05, learning_rate=6, log_every=1)
    rates = [record["learning_rate"] for record in trainer.train().log_history]
    assert rates == pytest.approx([0, 3, *[6] * 26, 4, 2])
    with pytest.raises(ConfigError, match="not both"):
        linear([1], warmup_ratio=0.1, warmup_steps=2)


@pytest.mark.parametrize(
    "schedule", [CosineAnnealingLR, lambda optimizer, steps: OneCycleLR(optimizer, 0.1, steps)]
)
def test_a_torch_schedule_follows_a_raised_limit_or_says_that_it_cannot(schedule):
    class Scheduled(Linear):
        def create_scheduler(self):
            return schedule(self.optimizer, self.total_steps)

    def job(run, steps):
        trainer = linear(
            [1], cls=Scheduled, max_steps=steps, output_dir=run, save_at_end=True, log_every=1
        )
        return trainer, [record["learning_rate"] for record in trainer.train().log_history]

    short, _ = job("raised", 10)
    assert job("raised", 20)[1][10:] == pytest.approx(job("whole", 20)[1][10:])
    short.config.max_steps = 30
    with pytest.raises(ConfigError, match="made for 10 updates"):
        short.train()
