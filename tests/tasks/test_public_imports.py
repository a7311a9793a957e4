"""The check that built-in tasks and callbacks import only what users can."""

import runpy
from pathlib import Path

import pytest
from support import ROOT

checks = runpy.run_path(str(ROOT / "docs/reference/check_imports.py"))
faults = checks["faults"]


@pytest.mark.parametrize("folder", ["tasks", "callbacks"])
@pytest.mark.parametrize(
    ("line", "refused"),
    [
        ("from callback_trainer import Trainer", None),
        ("from ..lm import LMTrainer", None),
        ("from .helpers import anything", None),
        ("from torch.nn import Linear", None),
        ("from callback_trainer import Trainer, tensors", "tensors"),
        ("from ..training.trainer import Trainer", "training.trainer.Trainer"),
        ("from callback_trainer.lm import probes", "lm.probes"),
        ("import callback_trainer.lm.probes as probes", "lm.probes"),
        ("def late(): from ..errors import Oops", "errors.Oops"),
        ("importlib.import_module('callback_trainer.errors')", "errors"),
    ],
)
def test_only_public_names_pass(folder, line, refused):
    files = {"__init__.py": "__all__ = ['Trainer']", "lm/__init__.py": "__all__ = ['LMTrainer']"}
    for name, text in (files | {f"{folder}/mine.py": line}).items():
        Path("callback_trainer", name).parent.mkdir(parents=True, exist_ok=True)
        Path("callback_trainer", name).write_text(text)
    fault = f"callback_trainer/{folder}/mine.py:1: callback_trainer.{refused} is not a public name."
    assert list(faults(Path())) == ([fault] if refused else [])


def test_only_training_reaches_for_the_parts():
    for folder in ("training/loop", "hf"):
        Path("callback_trainer", folder).mkdir(parents=True)
        Path("callback_trainer", folder, "mine.py").write_text("\ntrainer._loop_parts.ranks")
    assert list(checks["uses_of_parts"](Path())) == [
        "callback_trainer/hf/mine.py:2: _loop_parts is for training/ alone."
    ]
