"""The script for a GPU machine, on the simulated device and without the optional libraries."""

from pathlib import Path

import pytest
import torch
from support import TESTS, python

HIDDEN = [
    *("datasets", "trl", "ignite", "lightning", "hypothesis", "moto", "mlflow", "wandb"),
    *("tensorboard", "s3fs", "IPython", "torchmetrics", "matplotlib", "sklearn"),
]


@pytest.mark.slow
@pytest.mark.skipif(torch.version.cuda is not None, reason="the simulation needs a CPU build")
def test_the_report_has_every_part_that_can_run_and_names_the_others():
    Path("hiding").mkdir()
    hide = f"import sys\nsys.modules.update(dict.fromkeys({HIDDEN}))\n"
    Path("hiding/sitecustomize.py").write_text(hide)
    options = "--simulated", "--kit", "kit", "-k", "test_an_update_that_is_not_finite"
    hiding = str(Path("hiding").absolute())
    python(TESTS / "gpu_report.py", "tests", "tuning", *options, timeout=280, PYTHONPATH=hiding)
    report = Path("kit/report.md").read_text()
    assert "## tests: done" in report and " 2 passed" in report and "torch 2." in report
    assert "## tuning: done" in report and "tuning is skipped, as it needs datasets" in report

    python(TESTS / "gpu_report.py", "step", "--kit", "kit", "--minutes", 0, code=1)
    assert "## step: not run, for lack of time" in Path("kit/report.md").read_text()
