"""`make test-gpu` and `make test-simulated`. Each test also runs on the CPU in `make test`."""

import sys
import time
from unittest import mock

import pytest
import torch
import transformers
from devices import BOTH, refusing_syncs
from support import (
    Regression,
    ask,
    at_step,
    config,
    hard_job,
    net,
    outcome,
    points,
    regression,
    weights,
)
from tiny_lm import PAIRS, causal_lm
from torch import Tensor
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate

from callback_trainer import EMA, LoRA, Trainer, build_trainer
from callback_trainer.tasks.demo import bigram_loss

pytestmark = pytest.mark.parametrize("device", BOTH)


@pytest.mark.parametrize("precision", ["no", "bf16", "fp16"])
def test_the_demo_learns(device, precision):
    small = {"max_steps": 12, "warmup_steps": 0, "width": 16, "context": 8, "batch_size": 4}
    if device == "cuda" and "simulated_device" not in sys.modules:
        small = {}
    else:
        small["eval_batch_size"] = 1024
    trainer = build_trainer(
        {"trainer": "demo", "device": device, "mixed_precision": precision, **small}
    )
    bar = trainer.evaluate()["eval_loss"] if small else bigram_loss(trainer.config.context)
    last = trainer.train().log_history[-1]
    assert last["eval_loss"] < bar and last["peak_memory_mb"] > 0
    assert trainer.optimizer.defaults["fused"]


@pytest.mark.parametrize("async_save", [False, True])
def test_resume_restores_the_devices_generator(device, async_save):
    settings = {"device": device, "async_save": async_save}
    whole = hard_job("whole", **settings)
    whole.train()
    hard_job("paused", at_step(4, ask("pause")), **settings).train()
    resumed = hard_job("paused", **settings)
    resumed.train()
    assert outcome(resumed) == outcome(whole)


PREFERENCES = [{"prompt": p["prompt"], "chosen": p["completion"], "rejected": "?"} for p in PAIRS]
TASKS = {
    "regression": lambda tiny, *callbacks, **settings: regression(*callbacks, **settings),
    "causal-lm": lambda tiny, *callbacks, **settings: causal_lm(
        tiny, PAIRS, *callbacks, **settings
    ),
    "packed": lambda tiny, *callbacks, **settings: causal_lm(
        tiny, PAIRS * 4, *callbacks, packing=True, max_length=40, **settings
    ),
    "dpo": lambda tiny, *callbacks, **settings: causal_lm(
        tiny, PREFERENCES, LoRA(), *callbacks, trainer="dpo", **settings
    ),
}


@pytest.mark.parametrize("precision", ["no", "bf16"])
@pytest.mark.parametrize("task", TASKS)
def test_nothing_synchronises_between_logs(device, precision, task, tiny):
    settings = {"device": device, "mixed_precision": precision, "max_grad_norm": 1.0}
    settings |= {"batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 5, "log_every": 5}
    settings |= {"skip_nonfinite": False}
    copy = "post-loss", lambda trainer, loss: trainer.record("copy", loss)
    with refusing_syncs(device) as watch:
        (record,) = TASKS[task](tiny, copy, *watch, **settings).train().log_history
    assert record["copy"] == pytest.approx(record["loss"])


@pytest.mark.parametrize("precision", ["no", "bf16"])
def test_an_update_that_is_not_finite_is_skipped(device, precision):
    data = points(24)
    data.tensors[0][9] = torch.nan
    settings = {"device": device, "mixed_precision": precision, "shuffle": False}
    skipping = regression(data=data, **settings)
    assert skipping.train().skipped_updates == 1
    without = regression(data=Subset(data, [*range(8), *range(16, 24)]), **settings)
    without.train()
    assert torch.equal(weights(skipping), weights(without))


def test_a_tensor_dataset_on_the_device_needs_no_sync(device):
    data = TensorDataset(*(tensor.to(device) for tensor in points().tensors))
    with refusing_syncs(device) as watch:
        settings = {"device": device, "batch_size": 2, "max_steps": 5, "skip_nonfinite": False}
        trainer = regression(*watch, data=data, **settings)
        trainer.train()
    on_host = regression(batch_size=2, max_steps=5)
    on_host.train()
    torch.testing.assert_close(weights(trainer).cpu(), weights(on_host), atol=1e-5, rtol=0)


@pytest.mark.parametrize("saved_on", BOTH)
def test_state_resumes_where_its_owner_keeps_it(device, saved_on):
    class Counting(Regression):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.kept = {"beside": torch.zeros(2, device=self.device), "host": torch.zeros(2)}

        def pre_step_callback(self, batch):
            self.kept["beside"] += batch[0].new_ones(2)
            self.kept["host"] += torch.ones(2)

        def state_dict(self):
            return self.kept

        def load_state_dict(self, state):
            self.kept = state

    settings = {"cls": Counting, "output_dir": "run", "batch_size": 2, "save_at_end": True}
    regression(EMA(), device=saved_on, max_steps=2, **settings).train()
    resumed = regression(EMA(), device=device, max_steps=4, **settings)
    resumed.train()
    found = [(tensor.device.type, tensor.tolist()) for tensor in resumed.kept.values()]
    assert found == [(device, [4, 4]), ("cpu", [4, 4])]


@pytest.mark.parametrize("make", [torch.optim.Adagrad, torch.optim.Adam])
def test_an_optimizer_with_state_follows_its_model(device, make):
    def trained(device):
        model = net()
        optimizer = make(model.parameters())
        model(torch.ones(4)).backward()
        optimizer.step()
        optimizer.zero_grad()
        Regression(config(device=device), model=model, train_data=points(), optimizer=optimizer)()
        return weights(model).cpu()

    torch.testing.assert_close(trained(device), trained("cpu"), atol=1e-5, rtol=0)


def one_target_for_all(samples):
    inputs, targets = default_collate(samples)
    return inputs, targets[:1].expand(len(inputs), 1)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("pin", [False, True])
def test_a_loader_decides_on_pinning_and_may_send_expanded_tensors(device, workers, pin):
    data = DataLoader(
        points(4), 2, collate_fn=one_target_for_all, num_workers=workers, pin_memory=pin
    )
    pinned, pin_memory = [], Tensor.pin_memory
    with mock.patch.object(Tensor, "pin_memory", lambda t: pinned.append(t) or pin_memory(t)):
        assert regression(data=data, device=device).train().global_step == 2
    assert bool(pinned) == (pin and device == "cuda")


class Plain:
    def __init__(self, samples):
        self.x, self.y = default_collate(samples)

    def __iter__(self):
        return iter((self.x, self.y))


class MovingInPlace(Plain):
    def to(self, device):
        self.x, self.y = self.x.to(device), self.y.to(device)


@pytest.mark.parametrize("kind", [Plain, MovingInPlace])
def test_a_batch_may_be_of_any_class(device, kind):
    trainers = [
        regression(data=DataLoader(points(), 8, collate_fn=collate), device=device)
        for collate in (kind, default_collate)
    ]
    assert [trainer.train().samples_seen for trainer in trainers] == [20, 20]
    assert torch.equal(*map(weights, trainers))


def test_throughput_includes_the_time_that_the_device_takes(device):
    def keep_busy(trainer):
        if device == "cuda":
            torch.cuda._sleep(200_000_000)  # at least 0.05 s, and returns at once
        else:
            time.sleep(0.05)

    trainer = regression(("post-backward", keep_busy), device=device, batch_size=2, max_steps=2)
    assert trainer.train().log_history[-1]["samples_per_second"] < 2 / 0.05


def test_a_transformers_callback_leaves_the_chosen_gpu_current(device):
    class Look(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            seen.extend([args.device, args.train_batch_size])

    seen, last = [], torch.cuda.device_count() - 1
    trainer = regression(Look(), max_steps=1, device=f"cuda:{last}" if device == "cuda" else "cpu")
    trainer.train()
    assert seen == [trainer.device, 8]
    assert device == "cpu" or torch.cuda.current_device() == last


@pytest.mark.parametrize("failure", [None, OSError("offline")])
def test_hub_kernels_are_chosen_once_after_the_model_is_placed(device, tiny, failure, capfd):
    chosen = []

    def choose(model, **options):
        chosen.append((model.device.type, model.kernels_mode.name))
        model._use_kernels = True
        if failure and len(chosen) == 1:
            raise failure

    model = transformers.AutoModelForCausalLM.from_pretrained(tiny)
    if not model.use_kernels:
        pytest.skip("needs the package kernels")
    with mock.patch("transformers.modeling_utils.kernelize", choose):
        data = [{"input_ids": torch.arange(4), "labels": torch.arange(4)}] * 2
        Trainer(config(device=device, epochs=2), model=model, train_data=data, eval_data=data)()
    assert chosen[0] == (device, "TRAINING") and len(chosen) == 1 + bool(failure)  # and a reset
    assert ("Hub kernels cannot be loaded" in "".join(capfd.readouterr())) == bool(failure)
