"""Building the parts, and what is said about bad ones."""

import functools
from pathlib import Path

import pytest
import torch
from support import (
    Linear,
    Regression,
    Weight,
    config,
    floats,
    linear,
    net,
    points,
    regression,
    weights,
)
from torch import nn
from torch.utils.data import DataLoader

from callback_trainer import (
    CallbackError,
    ConfigError,
    Trainer,
    TrainerConfig,
    TrainingError,
    UserError,
)


def test_post_callbacks_replace_parts_before_anything_depends_on_them():
    replacement = Weight()
    trainer = linear(
        [1],
        ("post-create-model", lambda trainer, model: replacement),
        ("post-create-data", lambda t, data, split: floats([2, 2]) if split == "train" else None),
        ("post-create-dataloader", lambda t, loader, dataset: DataLoader(dataset, 2)),
        ("post-create-optimizer", lambda t, _: torch.optim.SGD(t.model.parameters(), lr=1)),
        learning_rate=1,
    )
    assert (trainer.train().global_step, replacement.w.item()) == (1, -2)


def test_pre_init_adjusts_a_copy_of_the_config_or_of_the_default():
    class Tuned(Linear):
        def pre_init_callback(self, config):
            config.learning_rate = 0.5

    given = config()
    assert Tuned(given, model=Weight()).optimizer.param_groups[0]["lr"] == 0.5
    assert Tuned(model=Weight()).config.learning_rate == 0.5
    assert (given.learning_rate, given.output_dir) == (1e-3, None)


def test_every_keyword_of_the_constructor_may_be_none():
    parts = dict.fromkeys(["eval_data", "optimizer", "scheduler", "collate_fn", "callbacks"])
    assert Regression(config(), model=net(), train_data=points(), **parts).train().global_step == 3


def test_constructor_callbacks_get_post_init_but_not_pre_init():
    seen = []
    linear([1], ("post-init", lambda trainer: seen.append(trainer.optimizer is not None)))
    assert seen == [True]
    with pytest.raises(CallbackError, match="class-level"):
        linear([1], ("pre-init", lambda trainer: None))


def test_the_seed_comes_before_the_parts():
    class Own(Regression):
        def create_model(self):
            return nn.Linear(4, 1)

    first, again, other = (weights(Own({"seed": seed})) for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)


def test_each_trainer_gets_a_fresh_folder_which_only_training_makes():
    one, other = linear([1]), linear([1])
    assert one.config.output_dir != other.config.output_dir
    one.train()
    assert list(Path("runs").absolute().iterdir()) == [one.config.output_dir]
    names = {path.name for path in one.config.output_dir.iterdir()}
    assert names >= {"config.yaml", "train.log", "metrics.jsonl", "train_result.json"}


def test_the_default_loss_is_the_models_own():
    class Scored(Weight):
        def forward(self, x):
            return {"loss": super().forward(x)}

    trainer = Trainer(
        config(optimizer="sgd", learning_rate=1), model=Scored(), train_data=[{"x": 3.0}]
    )
    trainer.train()
    assert trainer.model.w.item() == -3


@pytest.mark.parametrize(
    "factory",
    [
        torch.optim.SGD,
        functools.partial(torch.optim.SGD, lr=0.5),
        lambda parameters: torch.optim.SGD(parameters, lr=0.5),
        lambda model: torch.optim.SGD([model.w], lr=0.5),
    ],
)
def test_optimizer_and_scheduler_factories(factory):
    trainer = Linear(
        config(learning_rate=0.5, batch_size=1),
        model=Weight(),
        train_data=floats([1, 1]),
        optimizer=factory,
        scheduler=functools.partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5),
    )
    trainer.train()
    assert trainer.model.w.item() == -0.75


def test_a_parameter_unfrozen_by_a_callback_trains():
    model = net()
    model[0].requires_grad_(False)
    before = weights(model[0])
    regression(("pre-train", lambda trainer: model.requires_grad_() and None), model=model).train()
    assert not torch.equal(before, weights(model[0]))


def test_a_loader_can_be_replaced_between_epochs():
    def grow(trainer):
        trainer.train_dataloader = DataLoader(floats([1] * (trainer.state.epoch + 1)))

    assert linear([9], ("pre-epoch", grow), epochs=3).train().global_step == 6


def test_compile_keeps_the_result():
    plain, compiled = regression(), regression(compile="aot_eager")
    plain.train()
    compiled.train()
    assert compiled.model is not compiled.unwrapped_model
    assert torch.allclose(weights(plain), weights(compiled), atol=1e-6)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_scripted_model_trains_like_the_plain_one():
    plain, scripted = regression(), regression(model=torch.jit.script(net()), save_at_end=True)
    plain.train()
    scripted.train()
    assert torch.allclose(weights(plain), weights(scripted), atol=1e-6)


def sgd():
    return torch.optim.SGD(net().parameters(), lr=0.1)


class Forgetful(Trainer):
    def __init__(self, *args, **kwargs):
        pass


@pytest.mark.parametrize(
    ("settings", "parts", "message"),
    [
        ({}, {"model": None}, "no model.*create_model"),
        ({}, {"model": nn.ReLU()}, "no parameter to train"),
        ({}, {"model": nn.LazyLinear(1)}, "one batch first"),
        ({}, {"train_data": points().tensors}, r"20 rows each.*TensorDataset\(x, y\)"),
        ({}, {"train_data": None}, "no train_data"),
        ({}, {"train_data": []}, "train_data is empty"),
        ({}, {"eval_data": DataLoader([])}, "eval_data is empty"),
        ({}, {"train_data": iter([])}, "gave no example"),
        ({"epochs": 2}, {"train_data": iter(points())}, "runs dry"),
        ({}, {"train_data": "data.csv"}, "train_data is a str"),
        ({}, {"train_data": DataLoader(points(), 99, drop_last=True)}, "drop_last"),
        ({"batch_size": 8}, {"train_data": DataLoader(points(), 4)}, "batch_size to 8.*has 4"),
        ({"shuffle": True}, {"train_data": DataLoader(points())}, "shuffle"),
        ({"num_workers": 1}, {"train_data": DataLoader(points())}, "num_workers"),
        ({"shuffle": True}, {"train_data": iter(points())}, "its own order"),
        ({}, {"train_data": DataLoader(points()), "collate_fn": list}, "collate_fn"),
        ({}, {"train_data": DataLoader(points(), sampler=iter([0]))}, "__len__"),
        ({}, {"optimizer": sgd()}, "not the final model's"),
        ({"learning_rate": 0.2}, {"optimizer": sgd()}, "learning_rate to 0.2"),
        ({}, {"scheduler": torch.optim.lr_scheduler.StepLR(sgd(), 1)}, "another optimizer"),
        ({"warmup_steps": 2}, {"scheduler": lambda optimizer: None}, "warmup_steps"),
        ({"scheduler": "linear"}, {"train_data": iter(points())}, "Set max_steps"),
        ({"eval_every": 2}, {}, "no eval_data"),
        ({"metric_for_best": "loss"}, {}, "no eval_data"),
        (
            {"metric_for_best": "eval_los", "greater_is_better": False},
            {"eval_data": points()},
            "'eval_loss'",
        ),
        ({"greater_is_better": True}, {}, "metric_for_best"),
        ({"compile": "inducter"}, {}, "backend"),
        ({"mixed_precision": "fp16"}, {"model": net().half()}, "float32"),
        ({}, {"callbacks": print}, "takes a list"),
    ],
)
def test_bad_parts_get_a_message(settings, parts, message):
    with pytest.raises(UserError, match=message):
        Regression(config(**settings), **{"model": net(), "train_data": points(), **parts}).train()


def test_constructor_mistakes():
    with pytest.raises(ConfigError, match="super"):
        Forgetful()
    with pytest.raises(ConfigError, match="model=..."):
        Trainer(net())
    with pytest.raises(ConfigError, match="'learning_rate'"):
        Trainer({"learning_rat": 1})


def test_a_setting_changed_too_late_is_refused_and_a_limit_is_not():
    trainer = linear(range(4), scheduler="linear", log_every=1)
    trainer.config.max_steps = 2
    assert [record["learning_rate"] for record in trainer.train().log_history] == [0.1, 0.05]
    trainer.config.batch_size = 2
    with pytest.raises(ConfigError, match="pre-init"):
        trainer.train()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda loss: loss.item(), "scalar tensor, not float"),
        (lambda loss: loss.expand(3), r"shape \(3,\).*mean"),
        (lambda loss: loss.detach(), "no gradient"),
    ],
)
def test_a_bad_loss_gets_a_message(spoil, message):
    with pytest.raises(TrainingError, match=message):
        linear([1], ("post-loss", lambda trainer, loss: spoil(loss))).train()


def test_the_default_loss_says_what_it_needs():
    with pytest.raises(TrainingError, match="define loss"):
        regression(cls=Trainer).train()
    with pytest.raises(TrainingError, match="no `loss`"):
        regression(cls=Trainer, data=[{"input": torch.zeros(4)}]).train()


@pytest.mark.parametrize(("name", "value"), [("loss", 1), ("many", torch.ones(2)), ("text", "a")])
def test_what_cannot_be_recorded(name, value):
    with pytest.raises(TrainingError, match=name):
        linear([1]).record(name, value)


@pytest.mark.skipif(torch.cuda.is_available() or torch.mps.is_available(), reason="has a GPU")
@pytest.mark.parametrize("device", ["cuda", "CUDA:1", "gpu", "GPU:0,1", "mps"])
def test_a_missing_device_is_an_error(device):
    with pytest.raises(ConfigError, match="device: cpu"):
        Linear(TrainerConfig(device=device), model=Weight())


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("ACCELERATE_USE_DEEPSPEED", "true", "DeepSpeed.*strategy: fsdp"),
        ("ACCELERATE_USE_FSDP", "true", "strategy: fsdp"),
        ("ACCELERATE_MIXED_PRECISION", "fp16", "config alone"),
        ("WORLD_SIZE", "2", "cannot connect.*torchrun"),
        ("SLURM_STEP_NUM_TASKS", "2", "cannot connect.*torchrun"),
    ],
)
def test_what_a_launcher_asks_for_is_not_ignored(monkeypatch, variable, value, message):
    monkeypatch.setenv(variable, value)
    with pytest.raises(ConfigError, match=message):
        linear([1], mixed_precision="bf16")


def test_a_launchers_precision_is_adopted(monkeypatch):
    linear([1])
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    assert linear([1]).config.mixed_precision == "bf16"


def test_a_gpu_without_bf16_is_refused(monkeypatch):
    from callback_trainer.optimization.precision import Precision

    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda emulated: False)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Old GPU")
    with pytest.raises(ConfigError, match="Old GPU has no bf16.*fp16"):
        Precision("bf16", torch.device("cuda"))
