"""Start-up, in new processes."""

import functools
import subprocess
import sys

from .timing import alternate, report, seconds

COMMANDS = {
    "import torch": ["-c", "import torch"],
    "import CallbackMixin": ["-c", "from callback_trainer import CallbackMixin"],
    "callback-trainer --help": ["-m", "callback_trainer", "--help"],
    "import our Trainer": ["-c", "from callback_trainer import Trainer"],
    "import transformers' Trainer": ["-c", "from transformers import Trainer"],
}


def start(arguments):
    return seconds(
        lambda: subprocess.run([sys.executable, *arguments], capture_output=True, check=True)
    )


def run(options):
    sides = {name: functools.partial(start, arguments) for name, arguments in COMMANDS.items()}
    report(
        "Start-up",
        alternate(sides, min(3, options.rounds)),
        dict.fromkeys(list(COMMANDS)[1:3], 0.2),
    )
