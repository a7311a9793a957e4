"""A user's file under strict type checkers, with a printed stub for every event pasted in."""

import argparse
import json
import re
import runpy
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from callback_trainer import CallbackError, ConfigError
from callback_trainer.cli.callbacks import show_callbacks

ROOT = Path(__file__).parents[2]
LIBRARY = """
from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from callback_trainer import CallbackMixin, callback_wrapper

if TYPE_CHECKING:
    from decimal import Decimal

@dataclass
class Row:
    text: str

class Base(CallbackMixin):
    def __init__(self, size: int) -> None:
        self.size = size

    @callback_wrapper("step")
    def step(self, batch: int, *, mode: Literal["a", "b"] = "a") -> str:
        return mode * batch

    @callback_wrapper
    async def fetch(self, path: Path | None) -> list[Row]:
        return []

    @callback_wrapper
    def rows(self, keep: Callable[[Row], bool], price: Decimal) -> Iterator[Row]:
        yield Row("")

    @callback_wrapper
    async def stream(self) -> AsyncIterator[tuple[int, ...]]:
        yield ()

class Child(Base):
    def step(self, *args: Any, **kwargs: Any) -> str:
        return super().step(*args, **kwargs)
"""
USER = """
from collections.abc import Generator
from pathlib import Path

from library import Base, Row

from callback_trainer import SET_NONE, Handle, Skip, add_global_callback, priority

class Count:
    calls = 0

    def post_step_callback(self, owner: Base) -> None:
        self.calls += 1

def forget(owner: Base, path: Path | None) -> object:
    return SET_NONE

def forgive(owner: Base) -> Generator[None, str, None]:
    try:
        yield
    except TypeError:
        raise Skip("") from None

class Mine(Base):
    callbacks = [Count, ("pre-fetch", forget)]

    def step(self, batch: int, *, mode: str = "a") -> str:
        return super().step(batch)

    async def fetch(self, path: Path | None) -> list[Row]:
        return await super().fetch(path)

    @priority(-1)
    def pre_step_callback(self, batch: int) -> int:
        return batch

class Wrong(Base):
    def fetch(self, path: int) -> str:  # wrong
        return ""

async def main(base: Base) -> tuple[str, list[Row], int, Handle]:
    base.add_callback("post-step", lambda owner, result: None, priority=1).remove()
    base.add_callback("pre-step", lambda owner, batch, mode: (batch + 1, mode))
    base.callbacks.append(("pre-fetch", forget))
    add_global_callback("post-step", lambda owner: print(owner.size))
    base.step("one")  # wrong
    await base.fetch(3)  # wrong
    Mine("one")  # wrong
    Mine(1).pre_step_callback("one")  # wrong
    base.add_callback("pre-step", 3)  # wrong
    with base.add_callback("around-step", forgive), base.add_callback(Count()):
        handle = add_global_callback("pre-fetch", forget, on=Base)
        return base.step(1), await base.fetch(None), base.get_callback(Count).calls, handle
"""
STAGES = ("init", "step", "fetch", "rows", "stream")
EVENTS = [f"{kind}-{stage}" for stage in STAGES for kind in ("pre", "around", "post")]


@pytest.fixture
def printed(tmp_path, monkeypatch, capsys):
    """What the command prints, in a folder that holds `library.py`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("library.py").write_text(LIBRARY)

    def run(target, stub=None, overrides=()):
        show_callbacks(argparse.Namespace(recipe=target, stub=stub, overrides=list(overrides)))
        return capsys.readouterr().out

    yield run
    sys.modules.pop("library", None)


@pytest.fixture
def files(printed):
    Path("user.py").write_text(USER)
    for event in EVENTS:
        imports, _, method = printed("library.py:Child", event).rpartition("\n\n")
        pasted = f"class Pasted(Child):\n{textwrap.indent(method, '    ')}"
        Path(f"{event.replace('-', '_')}.py").write_text(
            f"from library import Child\n{imports}\n{pasted}"
        )
    return sorted(path.name for path in Path().glob("*.py"))


def wrong_lines():
    return {("user.py", n) for n, line in enumerate(USER.splitlines(), 1) if "# wrong" in line}


def test_a_stub_has_the_stages_types_and_their_imports(printed):
    assert printed("library.py:Child", "post_fetch_callback") == (
        "from library import Row\nfrom pathlib import Path\n\n"
        "async def post_fetch_callback(self, result: list[Row], path: Path | None)"
        " -> list[Row] | None:\n"
        '    """Return a new result, or None to keep it."""\n    return None\n'
    )
    assert "-> tuple[int | None, Literal['a', 'b'] | None] | None:" in printed(
        "library:Child", "pre_step"
    )


def test_every_stub_is_a_valid_callback(files):
    for event in EVENTS:
        thing = runpy.run_path(f"{event.replace('-', '_')}.py")["Pasted"](1)
        assert event in thing.describe_callbacks()
        assert thing.step(2) == "aa"


def test_the_manuals_stub_is_what_a_trainer_and_its_recipe_give(printed):
    page = (ROOT / "docs/callbacks.md").read_text()
    target, event, shown = re.search(r"callbacks (\S+) --stub (\S+)\n(.*?)```", page, re.S).groups()
    Path("recipe.yaml").write_text(f"trainer: {target}")
    assert printed(target, event) == printed("recipe.yaml", event) == shown


def test_the_command_lists_a_classs_stages_and_names_mistakes(printed):
    assert "step    step(batch, mode)" in printed("library.py:Child")
    with pytest.raises(CallbackError, match="Did you mean 'pre-fetch'"):
        printed("library.py:Child", "pre-fecth")
    with pytest.raises(ConfigError, match="no subclass of CallbackMixin"):
        printed("library.py:Row")
    with pytest.raises(ConfigError, match="--stub EVENT"):
        printed("library.py:Child", overrides=["pre-step"])


@pytest.mark.slow
def test_strict_mypy_finds_the_wrong_lines_and_no_others(files):
    # torch's types play no part here, and reading them takes a minute.
    Path("mypy.ini").write_text(
        f"[mypy]\nmypy_path={ROOT}\nstrict=True\nfollow_imports=skip\n"
        "[mypy-callback_trainer,callback_trainer.core.*]\nfollow_imports=silent\n"
    )
    done = subprocess.run([sys.executable, "-m", "mypy", *files], capture_output=True, text=True)
    found = re.findall(r"^(\S+):(\d+): error", done.stdout, re.M)
    assert {(file, int(line)) for file, line in found} == wrong_lines(), done.stdout + done.stderr


@pytest.mark.slow
def test_strict_pyright_finds_the_wrong_lines_and_no_others(files):
    settings = {"typeCheckingMode": "strict", "extraPaths": [str(ROOT)]}
    Path("pyrightconfig.json").write_text(json.dumps(settings))
    # The wheel holds pyright itself, and with --outputjson it does not ask for a newer version.
    command = [sys.executable, "-m", "pyright", "--outputjson", "--pythonpath", sys.executable]
    done = subprocess.run(command, capture_output=True, text=True)
    found = json.loads(done.stdout)["generalDiagnostics"]
    places = {(Path(each["file"]).name, each["range"]["start"]["line"] + 1) for each in found}
    assert places == wrong_lines(), done.stdout
