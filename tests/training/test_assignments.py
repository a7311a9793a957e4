"""Whatever is set on a trainer after it was built works, or is refused."""

import copy
import math

import pytest
import torch
from support import (
    Linear,
    Weight,
    ask,
    at_step,
    config,
    floats,
    linear,
    net,
    points,
    regression,
    result,
    weights,
)
from torch.optim import SGD, Adam
from torch.optim.lr_scheduler import ExponentialLR, LambdaLR, StepLR

from callback_trainer import (
    CallbackError,
    CheckpointError,
    ConfigError,
    TrainerState,
    build_trainer,
)


def test_data_can_be_assigned_before_and_between_epochs():
    def next_stage(trainer):
        trainer.train_data = floats([100] * 3)

    trainer = linear([1], ("post-epoch", next_stage), epochs=2, learning_rate=1)
    trainer.train_data, trainer.eval_data = floats([5, 5]), floats([7])
    state = trainer.train()
    assert (trainer.model.w.item(), state.log_history[-1]["eval_loss"]) == (-310, 7)
    with pytest.raises(ConfigError, match="Set it in pre-epoch"):
        linear([1, 2], ("post-step", next_stage)).train()


def test_data_that_a_constructor_assigns_is_used():
    class Keeping(Linear):
        def __init__(self, config, train_data, **parts):
            self.train_data = train_data
            super().__init__(config, model=Weight(), train_data=train_data)
            self.train_data, self.eval_data = train_data, floats([7])

    assert linear([1], cls=Keeping).train().log_history[-1]["eval_loss"] == 7


def test_an_optimizer_that_is_assigned_takes_over_the_schedule():
    def replace(trainer):
        trainer.optimizer = SGD(trainer.model.parameters(), lr=8)

    trainer = linear([1] * 4, at_step(2, replace), scheduler="linear", learning_rate=1, log_every=1)
    assert [record["learning_rate"] for record in trainer.train().log_history] == [1, 0.75, 4, 2]
    assert trainer.model.w.item() == -7.75


@pytest.mark.parametrize("event", ["pre-epoch", "post-epoch"])
def test_a_run_whose_optimizer_was_replaced_resumes(event):
    def job(run, *callbacks):
        def replace(trainer):
            if trainer.state.epoch == 1:
                trainer.model[0].requires_grad_(False)
                trainer.optimizer = Adam(trainer.model[3].parameters(), lr=0.1, fused=True)

        settings = {"optimizer": "sgd", "scheduler": "cosine", "epochs": 3, "output_dir": run}
        trainer = regression((event, replace), *callbacks, **settings)
        trainer.train()
        return trainer

    for _ in range(9):
        paused = job("paused", ("post-optimizer-step", ask("pause")))
    assert isinstance(paused.optimizer, Adam) and torch.equal(
        weights(paused), weights(job("whole"))
    )


def with_new_schedule(run, make, *callbacks):
    def replace(trainer):
        if trainer.state.epoch == 1:
            trainer.optimizer = Adam(trainer.model.parameters(), lr=0.1)
            trainer.scheduler = make(trainer.optimizer)

    settings = {"optimizer": "sgd", "scheduler": "cosine", "epochs": 3, "output_dir": run}
    trainer = regression(("post-epoch", replace), *callbacks, **settings)
    trainer.train()
    return trainer


@pytest.mark.parametrize("make", [lambda optimizer: StepLR(optimizer, 2, 0.5), lambda _: None])
def test_a_run_whose_scheduler_was_replaced_resumes_and_goes_back(make):
    for _ in range(9):
        paused = with_new_schedule("paused", make, ("post-optimizer-step", ask("pause")))
    whole = weights(with_new_schedule("whole", make))
    assert torch.equal(weights(paused), whole)
    paused.load("paused/checkpoints/step-2")
    for _ in range(7):
        paused.train()
    assert torch.equal(weights(paused), whole)


def test_a_scheduler_that_cannot_be_built_again_is_asked_for():
    def make(optimizer):
        return LambdaLR(optimizer, lambda step: 0.5**step)

    with_new_schedule("run", make, at_step(5, ask("pause")))
    with pytest.raises(CheckpointError, match="Assign such a one"):
        with_new_schedule("run", make)
    given = "pre-train", lambda trainer: setattr(trainer, "scheduler", make(trainer.optimizer))
    resumed = with_new_schedule("run", make, given)
    assert torch.equal(weights(resumed), weights(with_new_schedule("whole", make)))


@pytest.mark.parametrize("event", ["pre-epoch", "post-epoch"])
def test_a_resume_is_refused_if_data_that_was_assigned_has_not_come_back(event):
    def choose(trainer):
        trainer.train_data = floats([trainer.state.epoch, 10 * trainer.state.epoch])

    def train(*callbacks):
        trainer = linear([0, 0], (event, choose), *callbacks, epochs=2, output_dir="run")
        trainer.train()
        return trainer.model.w.item()

    train(at_step(3, ask("pause")))
    if event == "pre-epoch":
        assert train() == pytest.approx(-1.1)
    else:
        with pytest.raises(CheckpointError, match="in every pre-epoch"):
            train()


def test_another_model_can_be_swapped_in_for_evaluations():
    def job(run, *callbacks):
        def swap(trainer):
            own, trainer.model = trainer.model, copy.deepcopy(trainer.model)
            yield
            trainer.model = own

        model = net()
        model.register_buffer("mask", torch.tensor(-math.inf))
        freeze = at_step(1, lambda trainer: trainer.model[0].requires_grad_(False) and None)
        settings = {"eval_data": points(), "eval_every": 1, "output_dir": run, "model": model}
        trainer = regression(("around-evaluate", swap), freeze, *callbacks, **settings)
        trainer.train()
        return weights(trainer)

    job("paused", at_step(2, ask("pause")))
    assert torch.equal(job("paused"), job("whole")) and result("whole")["status"] == "finished"


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("state", TrainerState(), "cannot be replaced"),
        ("collate_fn", torch.stack, "Pass collate_fn="),
        ("optimizers", {}, "assign a dict of all of them"),
        ("eval_data", "a.csv", "Pass a dataset"),
    ],
)
def test_what_the_loop_would_not_read_is_refused(name, value, message):
    with pytest.raises(ConfigError, match=message):
        setattr(linear([1]), name, value)


def test_a_subclass_that_declares_train_data_trains_on_what_it_assigns():
    class Keeping(Linear):
        train_data = None

        def pre_train_callback(self):
            self.train_data = floats([100])

    trainer = linear([1], cls=Keeping, learning_rate=1)
    trainer.train()
    assert trainer.model.w.item() == -100


def test_a_scheduler_of_ones_own_must_be_replaced_along_with_its_optimizer():
    trainer = Linear(
        config(batch_size=1),
        model=Weight(),
        train_data=floats([1, 1]),
        scheduler=lambda optimizer: ExponentialLR(optimizer, 0.1),
    )
    trainer.optimizer = SGD(trainer.model.parameters(), lr=1)
    with pytest.raises(ConfigError, match="assign a new trainer.scheduler"):
        trainer.train()
    trainer.scheduler = ExponentialLR(trainer.optimizer, 0.5)
    trainer.train()
    assert trainer.model.w.item() == -1.5


def test_a_model_that_is_assigned_needs_its_optimizer():
    trainer = regression()
    trainer.model = other = net(seed=5)
    with pytest.raises(ConfigError, match="not the final model's"):
        trainer.train()
    trainer.optimizer = SGD(other.parameters(), lr=0.1)
    trainer.train()
    loaded = regression()
    loaded.load_weights(trainer.save())
    assert torch.equal(weights(loaded), weights(other))
    assert not torch.equal(weights(other), weights(net(seed=5)))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("pre_step_callback", print, "add_callback"),
        ("post_log_callback", None, "add_callback"),
        ("pre_setp_callback", print, "set pre_step_callback on the class"),
        ("loss", print, "hides the wrapped method loss"),
    ],
)
def test_a_callback_method_on_an_instance_is_refused(name, value, message):
    trainer = linear([1])
    trainer.post_process, trainer.done_callback, trainer.pre_step = print, print, 3
    with pytest.raises(CallbackError, match=message):
        setattr(trainer, name, value)


def test_a_misspelt_callback_method_is_refused_in_the_constructor_too():
    class Misspelt(Linear):
        def post_init_callback(self):
            self.pre_setp_callback = print

    with pytest.raises(CallbackError, match="pre_step_callback"):
        linear([1], cls=Misspelt)


def factory(parameters):
    return SGD(parameters, lr=0.5, weight_decay=0.1)


@pytest.mark.parametrize(
    "key", [{"learning_rate": 1e-3}, {"weight_decay": 0}, {"optimizer": "adamw"}]
)
def test_a_key_beside_a_factory_is_refused_even_at_its_default(key):
    with pytest.raises(ConfigError, match=f"sets {next(iter(key))} to"):
        Linear(key, model=Weight(), optimizer=factory)


def test_a_dumped_recipe_sets_every_default_and_still_goes_with_its_factory():
    Linear(model=Weight(), optimizer=factory).dump_config("dumped.yaml")
    trainer = build_trainer("dumped.yaml", model=Weight(), optimizer=factory)
    assert trainer.optimizer.param_groups[0]["lr"] == 0.5


def test_a_key_that_an_override_never_reads_is_refused():
    class Own(Linear):
        def create_optimizer(self):
            return torch.optim.SGD(self.model.parameters(), 10 * self.config.learning_rate)

        def create_scheduler(self):
            return None

    assert linear([1], cls=Own, learning_rate=0.2).train().log_history[-1]["learning_rate"] == 2
    for key, value in {"scheduler": "cosine", "warmup_steps": 2, "weight_decay": 0.1}.items():
        with pytest.raises(ConfigError, match=f"sets {key} to {value}.*self.config.{key}"):
            linear([1], cls=Own, **{key: value})


def test_a_key_that_changes_during_the_run_is_refused():
    change = at_step(2, lambda trainer: setattr(trainer.config, "weight_decay", 0.3))
    trainer = linear(range(9), change, log_every=3)
    with pytest.raises(ConfigError, match="config.weight_decay was changed after"):
        trainer.train()
    assert trainer.global_step == 3


@pytest.mark.parametrize("stop", [None, 2, 5, 7])
def test_a_schedule_stretches_when_the_data_grows(stop):
    def grow(trainer):
        trainer.train_data = floats([1] * (trainer.state.epoch + 1))

    settings = {"epochs": 4, "scheduler": "linear", "learning_rate": 1, "log_every": 1}
    for callbacks in ([at_step(stop, ask("pause"))], []):
        state = linear([1], ("pre-epoch", grow), *callbacks, output_dir="run", **settings).train()
    # The run's length as each epoch sees it: 4, 1 + 3 * 2, 3 + 2 * 3 and 6 + 4.
    totals = [4, 7, 7, 9, 9, 9, 10, 10, 10, 10]
    expected = [1 - step / total for step, total in enumerate(totals)]
    assert [record["learning_rate"] for record in state.log_history] == pytest.approx(expected)


def test_a_schedule_ends_with_the_run_after_a_resume_with_larger_batches():
    settings = {"scheduler": "linear", "learning_rate": 1, "log_every": 1, "output_dir": "run"}
    linear([1] * 12, at_step(8, ask("pause")), **settings).train()
    state = linear([1] * 12, batch_size=2, **settings).train()
    assert [record["learning_rate"] for record in state.log_history[8:]] == pytest.approx(
        [0.2, 0.1]
    )
