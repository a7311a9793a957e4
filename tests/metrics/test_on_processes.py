"""The logging tools on two processes."""

import pytest
from devices import launch
from support import TESTS


@pytest.mark.slow
def test_on_two_processes(tmp_path):
    launch(2, "cpu", TESTS / "metrics/on_processes.py", tmp_path)
    assert len(list(tmp_path.glob("done-*"))) == 2
