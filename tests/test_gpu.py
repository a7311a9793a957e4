"""`make test-gpu`. Each test also runs on the CPU, so that its own code is known to work."""

import contextlib

import pytest
import torch
from support import ask, at_step, hard_job, outcome, regression
from tiny_lm import PAIRS, causal_lm

from callback_trainer import build_trainer
from callback_trainer.tasks.demo import bigram_loss

cuda = pytest.param("cuda", marks=pytest.mark.gpu)
pytestmark = pytest.mark.parametrize("device", ["cpu", cuda])


@pytest.mark.parametrize("precision", ["no", "bf16", "fp16"])
def test_the_demo_learns(device, precision):
    small = (
        {"max_steps": 12, "warmup_steps": 0, "width": 16, "context": 8, "batch_size": 4}
        if device == "cpu"
        else {}
    )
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


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("precision", ["no", "bf16"])
@pytest.mark.parametrize("task", ["regression", "causal-lm"])
def test_nothing_synchronises_between_logs(device, precision, task, tiny):
    set_mode = torch.cuda.set_sync_debug_mode if device == "cuda" else lambda mode: None
    settings = {
        "device": device,
        "mixed_precision": precision,
        "max_grad_norm": 1.0,
        "log_every": 5,
    }
    settings |= {"batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 5}
    callbacks = [
        at_step(1, lambda trainer: set_mode("error")),
        ("post-loss", lambda trainer, loss: trainer.record("copy", loss)),
        at_step(5, lambda trainer: set_mode("default")),
    ]
    trainer = (
        regression(*callbacks, **settings)
        if task == "regression"
        else causal_lm(tiny, PAIRS, *callbacks, **settings)
    )
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(set_mode, "default")
        (record,) = trainer.train().log_history
    assert record["copy"] == pytest.approx(record["loss"])
