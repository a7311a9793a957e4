"""Editing a module under IPython's `%autoreload`."""

import json
import os
import subprocess
import sys

import pytest

MODULE = """
import functools, math
from callback_trainer import CallbackMixin, callback_wrapper

def passing_on(function):
    @functools.wraps(function)
    def decorated(*args, **kwargs):
        return function(*args, **kwargs)
    return decorated

class Count:
    calls = 0
    def post_step_callback(self, owner):
        self.calls += 1

class Base(CallbackMixin):
    @callback_wrapper
    def step(self, x, y=7):
        return x + 1

class Child(Base):
    callbacks = [Count, ("post-step", lambda self, result: result + 1000)]
    def step(self, x, y=7):
        return super().step(x) * math.floor(2.5)
    def pre_step_callback(self, x):
        return x + 10
    # more

class Decorated(Base):
    @passing_on
    def step(self, x, y=7):
        return super().step(x) - 100
"""
# Each edit adds to those before it. `Child().step(1)` starts as (1 + 10 + 1) * 2 + 1000.
EDITS = [
    ("floor(2.5)", "floor(3.5)", 1036, -98),
    ("return x + 1\n", "return x + math.floor(2.5)\n", 1039, -97),
    ("return x + 10", "return x + 20", 1069, -97),
    ("(self, x):\n        return x + 20", "(self, y, x):\n        return y, x + y", 1030, -97),
    ("# more", "def post_step_callback(self, result): return -result", -1030, -97),
    ("- 100", "- 200", -1030, -197),
    ("+ 1000", "+ 2000", -2030, -197),
    ("floor(3.5)", "floor(4.5)", -2040, -197),
    ("def step(self, x, y=7):\n        return super().step(x) * math.floor(4.5)", "", -2010, -197),
]
SESSION = """
import json, os, pathlib, sys, time
from IPython.core.interactiveshell import InteractiveShell

module, edits = json.loads(sys.argv[1])
shell, report = InteractiveShell.instance(), {}
run = lambda cell: shell.run_cell(cell).raise_error()
for number, mode in enumerate(["2", "3", "2 --full"]):
    file, text = pathlib.Path(f"edited{number}.py"), module
    file.write_text(text)
    run(f"import importlib; importlib.invalidate_caches(); from {file.stem} import *")
    run("old, seen = Child(), []; count = old.get_callback(Count)")
    run("handle = old.add_callback('post-step', lambda self, result: [result])")
    run("%load_ext autoreload" if number == 0 else "pass")
    run(f"%autoreload {mode}")
    for age, (before, after) in enumerate(edits, 1):
        text = text.replace(before, after)
        file.write_text(text)
        os.utime(file, (time.time() + 5 * age,) * 2)
        run("seen.append([old.step(1), Child().step(1), Decorated().step(1)])")
        run(f"from {file.stem} import *")  # IPython leaves older versions of a class behind
    run("seen.append(count.calls)")
    report[mode] = shell.user_ns["seen"]
print(json.dumps(report))
"""


@pytest.mark.slow
def test_old_and_new_instances_follow_edits_of_stages_and_callbacks(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", SESSION, json.dumps([MODULE, [edit[:2] for edit in EDITS]])],
        cwd=tmp_path,
        env=os.environ | {"IPYTHONDIR": str(tmp_path / "ipython")},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    (report,) = done.stdout.splitlines()
    expected = [[[child], child, decorated] for *_, child, decorated in EDITS]
    for mode, seen in json.loads(report).items():
        assert seen == [*expected, len(EDITS)], mode
