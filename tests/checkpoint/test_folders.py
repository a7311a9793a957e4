"""Manifests and retention, without a trainer where none is needed."""

import json
import math
from pathlib import Path

import pytest
import torch
from support import regression, steps_in

from callback_trainer.checkpoint.folders import retain, usual_folder
from callback_trainer.checkpoint.format import holds_nan
from callback_trainer.checkpoint.manifest import Manifest, verify

VERSION_1 = Path(__file__).parents[1] / "fixtures/run-format-1/checkpoints/step-3"


def empty_checkpoint(step, finite):
    folder = usual_folder(Path("run"), "checkpoint", step)
    folder.mkdir(parents=True)
    Manifest("checkpoint", step, {}, {}, finite).write(folder)
    return folder


def test_a_manifest_says_whether_the_state_is_finite_from_version_2_on():
    folder = empty_checkpoint(1, finite=False)
    assert json.loads((folder / "manifest.json").read_text())["format_version"] == 3
    assert verify(folder).finite is False
    assert verify(VERSION_1).finite is None


@pytest.mark.parametrize(
    ("finite", "keep", "kept"),
    [
        ([True, True, False, False], 1, [2, 4]),
        ([True, None, False, False], 2, [2, 3, 4]),
        ([True, False, False, True], 1, [4]),
        ([False, False, False, False], 1, [4]),
    ],
)
def test_retention_spares_the_newest_finite_folder(finite, keep, kept):
    for step, is_finite in enumerate(finite, 1):
        empty_checkpoint(step, is_finite)
    retain(Path("run"), "checkpoint", 4, keep, None, pytest.fail)
    assert steps_in("run/checkpoints") == kept


def test_nan_is_found_in_weights_and_optimizer_state_but_a_mask_is_none():
    trainer = regression()
    trainer.model.register_buffer("mask", torch.tensor([0.0, -math.inf]))
    trainer.train()
    assert not holds_nan(trainer.save("healthy")) and not holds_nan(VERSION_1)
    weight = next(trainer.model.parameters())
    for tensor in (weight.data, trainer.optimizer.state[weight]["exp_avg"]):
        before = tensor.clone()
        tensor[0, 0] = math.nan
        assert holds_nan(trainer.save("poisoned"))
        tensor.copy_(before)
