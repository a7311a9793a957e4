"""The code in the README and the docs runs, and prints what they say."""

import re
import shlex
import sys
import types
from pathlib import Path

import pytest
from support import ROOT, python, regression, result, started, torchrun, wait_for
from tiny_lm import PAIRS, write_rows

import callback_trainer
from callback_trainer import TrainerConfig, build_trainer
from callback_trainer.cli.main import main

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def blocks(page, kind):
    return re.findall(
        rf"^```{kind}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE
    )


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=name_of)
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


def test_the_language_how_tos(tiny, capsys):
    page = "docs/how-to/language-models.md"
    files = {
        "json": ["chats.jsonl", "preferences.jsonl", "questions.jsonl"],
        "yaml": ["chat.yaml", "dpo.yaml", "grpo.yaml", "distill.yaml"],
        "python": ["rewards.py"],
    }
    for kind, names in files.items():
        for name, text in zip(names, blocks(page, kind), strict=True):
            Path(name).write_text(text.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(tiny)))
    commands = "".join(blocks(page, "bash")).splitlines()
    assert [main(shlex.split(line)[1:]) for line in commands] == [0] * 6
    assert "Aye, matey." in capsys.readouterr().out
    runs = ["chat", "dpo", "grpo", "student"]
    assert [result(f"runs/{run}")["status"] for run in runs] == ["finished"] * 4
    assert Path("runs/chat/exports/step-3/model.safetensors").exists()
    assert Path("tuned/model.safetensors").exists()


@pytest.mark.slow
def test_the_tutorials_program_survives_a_kill_and_runs_on_two_processes():
    Path("circle.py").write_text(blocks("docs/tutorial.md", "python")[-1].replace("12000", "3000"))
    whole = python("circle.py", "whole")
    with started("circle.py", "killed") as process:
        wait_for(Path("killed/snapshots/step-500").exists)
        process.kill()
    resumed = python("circle.py", "killed")
    assert "Resuming from" in resumed and resumed.splitlines()[-1] == whole.splitlines()[-1]
    assert python(*torchrun(2), "circle.py", "two").count("The weights add up to") == 1


@pytest.mark.slow
def test_the_rehearsal_for_a_cluster():
    Path("examples").symlink_to(ROOT / "examples")
    (command,) = blocks("docs/how-to/machines.md", "bash")
    python("-m", "callback_trainer", *shlex.split(command)[1:])
    assert result("runs/mine")["status"] == "finished"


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
    loop, config = (
        blocks("docs/loop.md", "text")[0],
        (ROOT / "docs/reference/config.md").read_text(),
    )
    for stage in regression()._callback_plan.stages:
        assert f"{stage.method}({', '.join(stage.arguments)})" in loop
    assert [key for key in TrainerConfig.model_fields if f"`{key}`" not in config] == []
    assert all(hasattr(callback_trainer, name) for name in callback_trainer.__all__)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
