"""Options, groups and schedules from the config, against plain PyTorch and across resumes."""

import math

import pytest
import torch
import torch.nn.functional as F
from devices import BOTH
from support import Regression, ask, at_step, config, net, points, weights
from torch.optim import SGD, Adam
from torch.optim.lr_scheduler import (
    CosineAnnealingLR,
    MultiStepLR,
    OneCycleLR,
    ReduceLROnPlateau,
    StepLR,
)

from callback_trainer import ConfigError

PAUSE = "post-optimizer-step", ask("pause")
GROUPS = [{"match": "*.bias", "weight_decay": 0}, {"match": "0.*", "learning_rate": 0.01}]


def job(*callbacks, parts=None, cls=Regression, **settings):
    """Three epochs of four updates."""
    defaults = {"epochs": 3, "batch_size": 5, "shuffle": False, "log_every": 1}
    settings = defaults | {"learning_rate": 0.1, "output_dir": "run"} | settings
    return cls(
        config(**settings), model=net(), train_data=points(), callbacks=callbacks, **parts or {}
    )


def paused_after_each_update(**settings):
    for _ in range(12):
        trainer = job(PAUSE, **settings)
        trainer.train()
    return trainer


def rates(trainer):
    return [record["learning_rate"] for record in trainer.train().log_history]


def per_epoch(*values):
    return pytest.approx([value for value in values for _ in range(4)])


def stepping(optimizer):
    return StepLR(optimizer, 1, 0.1)


def test_all_keys_together_equal_a_plain_loop_and_resume():
    trainer = paused_after_each_update(
        optimizer="sgd",
        optimizer_options={"momentum": 0.9, "nesterov": True},
        weight_decay=0.1,
        parameter_groups=GROUPS,
        scheduler="cosine",
        scheduler_every="epoch",
        min_learning_rate=0.004,
    )
    model = net()
    groups = [
        {"params": model[0].weight, "lr": 0.01},
        {"params": model[0].bias, "lr": 0.01, "weight_decay": 0},
        {"params": model[3].weight},
        {"params": model[3].bias, "weight_decay": 0},
    ]
    optimizer = SGD(groups, 0.1, 0.9, weight_decay=0.1, nesterov=True)
    scheduler = CosineAnnealingLR(optimizer, 3, 0.004)
    for _ in range(3):
        for x, y in torch.utils.data.DataLoader(points(), 5):
            F.mse_loss(model(x), y).backward()
            optimizer.step(), optimizer.zero_grad()
        scheduler.step()
    torch.testing.assert_close(weights(trainer).cpu(), weights(model), atol=1e-6, rtol=0)


def test_a_scheduler_of_the_users_steps_once_per_epoch_across_resumes():
    trainer = paused_after_each_update(parts={"scheduler": stepping}, scheduler_every="epoch")
    assert rates(trainer) == per_epoch(0.1, 0.01, 0.001)


def test_the_warm_up_counts_updates_and_starts_from_zero():
    trainer = job(
        scheduler="linear", scheduler_every="epoch", warmup_steps=2, min_learning_rate=0.05
    )
    assert rates(trainer) == pytest.approx([0, 0.05, 0.1, 0.1, *[0.09] * 4, *[0.07] * 4])


@pytest.mark.parametrize(
    "scheduler", [stepping, lambda o: MultiStepLR(o, [1, 2]), lambda o: CosineAnnealingLR(o, 3)]
)
def test_a_scheduler_that_looks_meant_for_epochs_needs_the_key(scheduler):
    trainer = job(parts={"scheduler": scheduler})
    with pytest.raises(ConfigError, match="scheduler_every: epoch"):
        trainer.train()
    assert trainer.global_step == 0
    assert job(parts={"scheduler": scheduler}, scheduler_every="update").train().global_step == 12


def test_trying_a_scheduler_out_changes_nothing():
    parts = {"scheduler": lambda optimizer: OneCycleLR(optimizer, 0.1, 12)}
    tried, told = job(parts=parts), job(parts=parts, scheduler_every="update", output_dir="told")
    assert rates(tried) == rates(told) and torch.equal(weights(tried), weights(told))


def test_a_raised_limit_is_refused_for_a_scheduler_made_for_the_epochs():
    trainer = job(parts={"scheduler": lambda o: CosineAnnealingLR(o, 3)}, scheduler_every="epoch")
    trainer.train()
    trainer.config.epochs = 4
    with pytest.raises(ConfigError, match="was made for"):
        trainer.train()


def test_a_search_for_the_rate_leaves_a_schedule_by_epoch_as_it_was():
    trainer = job(parts={"scheduler": stepping}, scheduler_every="epoch")
    trainer.find_learning_rate()
    assert rates(trainer) == per_epoch(0.1, 0.01, 0.001)


def test_a_new_unit_wins():
    parts = {"scheduler": stepping}
    job(at_step(5, ask("pause")), parts=parts, scheduler_every="update").train()
    assert rates(job(parts=parts, scheduler_every="epoch"))[5:] == pytest.approx(
        [0.01] * 3 + [0.001] * 4
    )


def test_a_new_floor_and_rate_win():
    job(at_step(6, ask("pause")), scheduler="cosine").train()
    found = rates(job(scheduler="cosine", min_learning_rate=0.02, learning_rate=0.2))[6:]
    wanted = [0.02 + 0.09 * (1 + math.cos(math.pi * step / 12)) for step in range(6, 12)]
    assert found == pytest.approx(wanted)


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [("adamw", {"betas": (0.5, 0.6), "amsgrad": True}), ("rmsprop", {"momentum": 0.5})],
)
def test_new_options_win(optimizer, options):
    job(at_step(2, ask("pause")), optimizer=optimizer).train()
    trainer = job(optimizer=optimizer, optimizer_options=options)
    assert trainer.train().global_step == 12
    assert {key: trainer.optimizer.param_groups[0][key] for key in options} == options


def test_new_patterns_win_and_the_moments_stay():
    def settings_of_first_bias(stop, **settings):
        trainer = job(at_step(stop, ask("pause")), weight_decay=0.1, **settings)
        trainer.train()
        bias = trainer.model[0].bias
        (group,) = (g for g in trainer.optimizer.param_groups if bias in set(g["params"]))
        return group["lr"], group["weight_decay"], trainer.optimizer.state[bias]["step"].item()

    assert settings_of_first_bias(2) == (0.1, 0.1, 2)
    assert settings_of_first_bias(3, parameter_groups=GROUPS) == (0.01, 0, 3)
    other = {"match": "0.bias", "learning_rate": 0.3}
    assert settings_of_first_bias(5, parameter_groups=other) == (0.3, 0.1, 5)
    assert settings_of_first_bias(6) == (0.1, 0.1, 6)


def test_muon_and_adamw_each_take_their_options_and_patterns():
    options = {"momentum": 0.5, "betas": [0.8, 0.9]}
    trainer = job(optimizer="muon", optimizer_options=options, parameter_groups=GROUPS)
    (muon,), adamw = (each.param_groups for each in trainer.optimizers.values())
    assert (muon["momentum"], muon["lr"], adamw[0]["betas"]) == (0.5, 0.01, (0.8, 0.9))


class OwnOptimizer(Regression):
    def create_optimizer(self):
        return Adam(self.model.parameters(), 0.1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer_options": {"momentum": 0.9}}, "no argument of AdamW"),
        ({"optimizer_options": {"lr": 0.9}}, "Set learning_rate"),
        ({"optimizer_options": {"betas": [2, 2]}}, "Invalid beta"),
        ({"optimizer_options": {"eps": 0.1}, "cls": OwnOptimizer}, "optimizer_options"),
        ({"parameter_groups": GROUPS, "cls": OwnOptimizer}, "parameter_groups"),
        ({"parameter_groups": GROUPS, "parts": {"optimizer": lambda p: SGD(p)}}, "own groups"),
        ({"parameter_groups": {"match": "bias", "weight_decay": 0}}, "no parameter.*0.bias"),
        ({"parameter_groups": GROUPS, "no_decay": True}, "no effect"),
        ({"min_learning_rate": 0.01}, "rate that falls"),
        ({"min_learning_rate": 1, "scheduler": "cosine"}, "above"),
        ({"min_learning_rate": 0.01, "parts": {"scheduler": stepping}}, "Remove one"),
        (
            {
                "scheduler_every": "epoch",
                "parts": {"scheduler": ReduceLROnPlateau, "eval_data": points()},
            },
            "no effect",
        ),
    ],
)
def test_a_setting_without_effect_is_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        job(**settings).train()


@pytest.mark.parametrize("device", BOTH)
def test_step_counters_return_to_the_host_without_the_fused_kernel(device):
    job(at_step(2, ask("pause")), device=device).train()
    trainer = job(fused_optimizer=False, device=device)
    trainer.train()
    assert {state["step"].device.type for state in trainer.optimizer.state.values()} == {"cpu"}
