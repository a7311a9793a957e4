"""The example of an asyncio service."""

import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples/async_service.py"


@pytest.mark.slow
def test_the_service_limits_caches_and_cancels_without_torch():
    program = (
        "import runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__'); "
        "print('torch' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", program, EXAMPLE], capture_output=True, text=True)
    assert done.stderr == ""
    assert done.stdout.splitlines() == [
        "[0.1, 0.2, 0.3, 0.4] with 2 at once",
        "the stream opens",
        "0.1",
        "0.3",
        "the stream closes",
        "1 came from the cache",
        "timed out, with 0 still running",
        "False",
    ]
