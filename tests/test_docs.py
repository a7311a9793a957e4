"""The code in the README and the docs runs, and prints what they say."""

import re
import shlex
import sys
import types
from pathlib import Path

import pytest
from support import ROOT, regression
from tiny_lm import PAIRS, write_rows

import callback_trainer
from callback_trainer import TrainerConfig, build_trainer
from callback_trainer.cli.main import main

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, kind):
    return re.findall(
        rf"^```{kind}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE
    )


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_python_blocks(page, capsys, monkeypatch):
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)
    for block in blocks(page, "python"):
        exec(compile(block, str(page), "exec"), vars(module))
    assert capsys.readouterr().out == "".join(blocks(page, "output"))


def test_recipe_blocks(tiny):
    Path("digits.py").symlink_to(ROOT / "examples/digits.py")
    write_rows(PAIRS, "examples.jsonl")
    for page, overrides in [("docs/config.md", []), ("docs/language-models.md", [f"model={tiny}"])]:
        (recipe,) = blocks(page, "yaml")
        Path("recipe.yaml").write_text(recipe)
        assert build_trainer("recipe.yaml", [*overrides, "max_steps=2"]).train().global_step == 2


def test_the_divergence_walk_through(capsys):
    Path("examples").symlink_to(ROOT / "examples")
    assignment, *commands = blocks("docs/debugging.md", "bash")[0].splitlines()
    options = shlex.split(assignment)[0].removeprefix("check=")
    codes = [main(shlex.split(command.replace("$check", options))[1:]) for command in commands]
    printed, shown = capsys.readouterr().out, blocks("docs/debugging.md", "text")[0]
    assert codes == [0, 0, 1]
    by_hardware = re.compile(r"error [\d.]+|\d+ differ")  # bf16 kernels round in their own ways
    assert by_hardware.sub("", printed) == by_hardware.sub("", shown)


def test_every_event_and_key_is_documented_and_every_public_name_exists():
    loop, config = blocks("docs/loop.md", "text")[0], (ROOT / "docs/config.md").read_text()
    for stage in regression()._callback_plan.stages:
        assert f"{stage.method}({', '.join(stage.arguments)})" in loop
    assert [key for key in TrainerConfig.model_fields if f"`{key}`" not in config] == []
    assert all(hasattr(callback_trainer, name) for name in callback_trainer.__all__)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
