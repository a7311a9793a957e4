"""Batch weights, 16-bit weights and the optimizer's settings, under ddp and fsdp."""

import pytest
from devices import launch
from support import DEVICE, TESTS


@pytest.mark.slow
def test_two_processes(tmp_path):
    assert "all agree" in launch(2, DEVICE, TESTS / "optimization/on_processes.py", tmp_path)
