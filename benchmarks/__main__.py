"""`python -m benchmarks [NAME ...] [--device cuda] [--rounds N]`"""

import argparse
import importlib
import os
import platform
import tempfile

NAMES = [
    "dispatch",
    "step",
    "defaults",
    "language",
    "tuning",
    "grpo",
    "bert",
    "chat_templates",
    "chats",
    "imports",
    "long_run",
    "checkpoint",
    "ddp",
    "fsdp",
    "shards",
    "scale",
    "data",
]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of: {', '.join(NAMES)}")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    if unknown := set(options.names) - set(NAMES):
        parser.error(f"no benchmark named {', '.join(unknown)}")
    print(f"Python {platform.python_version()}, {os.cpu_count()} cores, device {options.device}")
    print("Each figure is the median ratio of the rounds, with the lowest and highest.")
    for name in options.names or NAMES:
        # On the working directory's disk: the temporary folder may be memory.
        with tempfile.TemporaryDirectory(prefix=".bench-", dir=".") as folder:
            options.folder = os.path.abspath(folder)
            try:
                importlib.import_module(f"benchmarks.{name}").run(options)
            except ModuleNotFoundError as error:
                print(f"\n{name} is skipped, as it needs {error.name}.")
