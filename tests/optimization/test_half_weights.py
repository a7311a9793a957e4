"""Updates that are too small for 16-bit weights add up in float32 copies."""

import pytest
import torch
from support import Linear, Regression, Weight, ask, at_step, config, floats, net, points, weights
from torch.optim import LBFGS, SGD

from callback_trainer import ConfigError


class Half(Regression):
    def loss(self, batch):
        return super().loss([each.to(self.model[0].weight.dtype) for each in batch])


class ByHand(Linear):
    def optimizer_step(self):
        self.optimizer.step()


class Nested(SGD):
    def step(self):
        super().step()


def small_steps(*callbacks, cls=Linear, dtype=torch.bfloat16, **parts):
    """64 steps of 2**-13 from 1. Each alone rounds away."""
    model = Weight()
    model.w.data.fill_(1)
    settings = config(batch_size=1, learning_rate=2**-13, **{} if parts else {"optimizer": "sgd"})
    data = floats([1] * 64)
    return cls(settings, model=model.to(dtype), train_data=data, callbacks=callbacks, **parts)


@pytest.mark.parametrize(
    "how",
    [
        {},
        {"dtype": torch.float16},
        {"cls": ByHand},
        {"optimizer": Nested},
        {"optimizer": lambda parameters: SGD(parameters, 2**-13)},
    ],
)
def test_small_updates_add_up(how):
    trainer = small_steps(**how)
    trainer.train()
    assert trainer.model.w.item() == 1 - 2**-7
    assert trainer.optimizer.param_groups[0]["params"][0] is trainer.model.w


def test_a_check_leaves_nothing_in_the_copies():
    trainer = small_steps()
    trainer.check()
    trainer.train()
    assert trainer.model.w.item() == 1 - 2**-7


def test_a_weight_that_a_callback_sets_holds():
    trainer = small_steps(at_step(32, lambda trainer: trainer.model.w.data.fill_(0.75)))
    trainer.train()
    assert trainer.model.w.item() == 0.75 - 2**-8


@pytest.mark.parametrize("name", ["AdamW", "Adagrad", "Adafactor"])
def test_the_weights_are_those_of_a_plain_loop_with_copies_also_after_resumes(name):
    def job(*callbacks):
        settings = config(
            optimizer=name, fused_optimizer=False, batch_size=5, shuffle=False, output_dir="run"
        )
        settings.device = "cpu"
        return Half(settings, model=net().bfloat16(), train_data=points(), callbacks=callbacks)

    for _ in range(4):
        trainer = job(("post-optimizer-step", ask("pause")))
        trainer.train()
    model, wide = net().bfloat16(), net().bfloat16().float()
    optimizer = getattr(torch.optim, name)(wide.parameters(), 1e-3, weight_decay=0)
    for x, y in torch.utils.data.DataLoader(points(), 5):
        model.zero_grad()
        torch.nn.functional.mse_loss(model(x.bfloat16()), y.bfloat16()).backward()
        for narrow, copy in zip(model.parameters(), wide.parameters(), strict=True):
            copy.grad = narrow.grad.float()
        optimizer.step()
        model.load_state_dict(wide.state_dict())
    assert trainer.global_step == 4 and torch.equal(weights(trainer), weights(model))
    ours, theirs = trainer.optimizer.state[trainer.model[0].bias], optimizer.state[wide[0].bias]
    assert all(torch.equal(ours[key], value) for key, value in theirs.items())


def test_a_run_that_was_stored_without_copies_goes_on():
    def job(*callbacks):
        settings = config(output_dir="run", batch_size=5)
        return Half(settings, model=net().bfloat16(), train_data=points(), callbacks=callbacks)

    def as_stored(trainer):
        trainer._loop_parts.optimizers.by_name["default"].master_weights.copies.clear()
        trainer.optimizer.load_state_dict(trainer.optimizer.state_dict())  # rounds the moments
        trainer.control.should_pause = True

    job(at_step(2, as_stored)).train()
    trainer = job()
    trainer.train()
    state = trainer.optimizer.state[trainer.model[0].bias]
    assert (state["step"], state["exp_avg"].dtype) == (4, torch.float32)


def test_a_failed_step_gives_the_parameters_back():
    class Failing(SGD):
        def step(self):
            raise ZeroDivisionError

    trainer = small_steps(optimizer=Failing)
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    assert trainer.optimizer.param_groups[0]["params"][0] is trainer.model.w


def test_an_optimizer_that_cannot_step_copies_is_refused():
    class Remembering(SGD):
        def __init__(self, parameters, lr):
            super().__init__(parameters, lr)
            self.rates = dict.fromkeys(parameters, lr)

    for optimizer in (LBFGS, Remembering):
        with pytest.raises(ConfigError, match=r"16-bit.*model\.float"):
            small_steps(optimizer=optimizer)
