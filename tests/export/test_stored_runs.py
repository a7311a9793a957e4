"""Runs with LoRA and with DPO that are stored in format 2 go on as if they had never stopped."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from support import TESTS

from callback_trainer import build_trainer


@pytest.mark.parametrize("name", ["lora", "dpo"])
def test_a_stored_run_resumes(name):
    """The base has experts, on which this LoRA run has no adapters and a new run would."""
    shutil.copytree(TESTS / "fixtures/language-runs-format-2", ".", dirs_exist_ok=True)
    steps = []
    trainer = build_trainer(
        yaml.safe_load(Path(f"{name}.yaml").read_text()),
        callbacks=[("post-optimizer-step", lambda trainer: steps.append(trainer.global_step))],
    )
    losses = [record["loss"] for record in trainer.train().log_history if "loss" in record]
    assert steps == [3, 4]
    assert losses == pytest.approx(json.loads(Path("losses.json").read_text())[name], rel=1e-4)
