"""The command line and the examples, as a user runs them."""

import fcntl
import os
import pty
import re
import struct
import subprocess
import sys
import termios
from pathlib import Path

import pytest
from support import ROOT, TESTS, python, records, result

from callback_trainer.cli.main import main

EXAMPLES = ROOT / "examples"


@pytest.mark.slow
def test_the_demo_beats_the_bigram_model_with_its_callbacks_at_work(capsys):
    assert (
        main(
            [
                "demo",
                "max_steps=400",
                "width=48",
                "context=32",
                "learning_rate=0.01",
                "output_dir=run",
            ]
        )
        == 0
    )
    printed = capsys.readouterr()
    ours, bigram = (
        float(re.search(rf"{name} +(\S+)", printed.out)[1]) for name in ("transformer", "bigram")
    )
    assert ours == pytest.approx(records("run")[-1]["eval_loss"], abs=1e-3)
    assert ours < bigram < 3
    assert "sample: 'The statement " in printed.err
    assert records("run")[0]["typos"] > 0 < records("run")[0]["z_loss"]
    assert re.search(r"step 50/400 \| loss \S+ .* samples/s \| \d\d:\d\d left\n", printed.err)
    assert "\r" not in printed.err and "\x1b" not in printed.err
    assert "step 50/400" in Path("run/train.log").read_text()


def test_the_mixin_example():
    output = python(EXAMPLES / "mixin_without_torch.py")
    assert output.startswith(
        "to sales@example.com: The parts have arrived. Kind regards.\nsent\nheld back\n"
    )


@pytest.mark.slow
def test_the_digits_example():
    assert float(re.search(r"held-out accuracy: (\S+)%", python(EXAMPLES / "digits.py"))[1]) >= 96


def test_the_digits_recipe(capsys):
    assert main(["train", str(EXAMPLES / "digits.yaml"), "output_dir=run"]) == 0
    assert result("run")["metrics"]["eval_accuracy"] >= 0.96
    capsys.readouterr()
    assert main(["status", "run"]) == main(["callbacks", "run/config.yaml"]) == 0
    printed = capsys.readouterr().out
    assert re.search(r"status +finished\nstep +1290 of 1290\n", printed)
    assert re.search(
        r"pre-step +Digits.pre_step_callback.*\npost-loss +penalise_large_weights", printed
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["trian"], "Did you mean 'train'"),
        (["train", "missing.yaml"], "Cannot read the recipe"),
        (["demo", "max_step=3"], "Did you mean 'max_steps'"),
        (["demo", "max_steps"], "key=value"),
        (["demo", "--max_steps", "3"], "key=value"),
        (["demo", "--processes", "0"], "positive count"),
        (["demo", "--processes", "3", "device=gpu:0,1"], "device lists 2"),
        (["demo", "resume=nowhere"], "no checkpoint"),
        (["status", "."], "no run folder"),
    ],
)
def test_a_mistake_gets_a_short_message_and_code_2(arguments, message, capsys):
    assert main(arguments) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_help_imports_no_torch():
    output = python("-X", "importtime", "-m", "callback_trainer", "--help")
    assert "demo" in output
    assert not re.search(r"\| +(torch|pydantic)\n", output)


def screen_of(raw):
    """What a terminal shows after these bytes."""
    lines, column = [""], 0
    for token in re.findall(r"\x1b\[K|.", raw, re.DOTALL):
        if token == "\n":
            lines.append("")
        if token in "\r\n":
            column = 0
        elif token == "\x1b[K":
            lines[-1] = lines[-1][:column]
        else:
            lines[-1] = lines[-1][:column] + token + lines[-1][column + 1 :]
            column += 1
    return [line.strip() for line in lines if line.strip()]


@pytest.mark.slow
def test_on_a_terminal_the_bar_shares_the_screen_with_anyones_lines():
    program = """
import time
from loguru import logger
from support import linear
def chatter(trainer):
    time.sleep(0.15)
    print("printed") if trainer.global_step % 2 else logger.info("logged")
linear(range(6), ("pre-step", chatter), progress=True, log_every=3, output_dir="run").train()
"""
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("HHHH", 24, 120, 0, 0))
    environment = os.environ | {
        "PYTHONPATH": str(TESTS),
        "PYTHONUNBUFFERED": "",
        "LOGURU_FORMAT": "{message}",
    }
    raw = b""
    with subprocess.Popen(
        [sys.executable, "-c", program], stdout=theirs, stderr=theirs, env=environment
    ):
        os.close(theirs)
        with pytest.raises(OSError):  # how a terminal ends
            while True:
                raw += os.read(ours, 4096)
    os.close(ours)
    assert re.search(r"5/6 \[00:0\d<00:0\d, +\S+step/s, loss ", raw.decode())
    shown = [line.partition(" |")[0] for line in screen_of(raw.decode())[1:]]
    assert shown == [
        "logged",
        "printed",
        "logged",
        "step 3/6",
        "printed",
        "logged",
        "printed",
        "step 6/6",
        "Finished at step 6.",
    ]
    assert "INFO    logged" in Path("run/train.log").read_text()
