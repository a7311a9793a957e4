"""Arguments, and turning a user's mistake into a short message."""

import argparse
import importlib
import io
import sys
from collections.abc import Sequence

from .. import __version__
from ..core.errors import UserError, suggest
from ..errors import Diverged

_COMMANDS = {
    "demo": ("train:demo", "train a small language model in about a minute, with no download"),
    "train": ("train:train", "train from a recipe, or go on with its run"),
    "callbacks": ("callbacks:show_callbacks", "list callbacks or events, or print one to paste"),
    "preview": ("preview:preview", "show a language recipe's examples as the model sees them"),
    "status": ("status:show_status", "say how a run is doing, or compare several"),
    "plot": ("inspect_runs:plot", "draw the curves of one run or several"),
    "check": ("check:check", "rehearse a recipe, with a resume, in a scratch folder"),
    "merge": ("merge:merge", "write the plain model that an export of adapters stands for"),
    "compare": ("inspect_runs:compare", "find the first tensor that differs between two runs"),
}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="callback-trainer", description="Train PyTorch models, with callbacks on every stage."
    )
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    commands = {
        name: subparsers.add_parser(name, help=text, description=f"{text[0].upper()}{text[1:]}.")
        for name, (_, text) in _COMMANDS.items()
    }
    for name in ("train", "check", "preview"):
        commands[name].add_argument("recipe", metavar="RECIPE", help="a YAML or JSON file")
    commands["callbacks"].add_argument(
        "recipe", metavar="TARGET", help="a recipe, a trainer's name, or a class as file.py:Class"
    )
    commands["callbacks"].add_argument(
        "--stub", metavar="EVENT", help="print a typed callback method for this event"
    )
    for name in ("demo", "train", "callbacks", "check", "preview"):
        commands[name].add_argument(
            "overrides", nargs="*", default=[], metavar="key=value", help="settings to change"
        )
    for name in ("demo", "train"):
        commands[name].add_argument(
            "--processes", type=int, metavar="N", help="train on N processes of this machine"
        )
        commands[name].add_argument(
            "--precision-check", metavar="OPTIONS", help="record tensors, as in level=1,format=md5"
        )
        commands[name].add_argument(
            "--trace",
            action="store_true",
            help="time stages and callbacks, and see what they change",
        )
    commands["preview"].add_argument(
        "--examples", type=int, default=3, metavar="N", help="how many (default: %(default)s)"
    )
    commands["plot"].add_argument("runs", nargs="+", metavar="RUN", help="the folders of runs")
    commands["plot"].add_argument("-o", "--output", metavar="FILE", help="default: plot.png")
    compare = commands["compare"]
    for side in ("a", "b"):
        compare.add_argument(side, metavar=side.upper(), help="a run's or a checker's folder")
    compare.add_argument("--atol", type=float, default=1e-5, help="default: %(default)s")
    compare.add_argument("--rtol", type=float, default=1e-3, help="default: %(default)s")
    compare.add_argument("--verbose", action="store_true", help="list every difference")
    merge = commands["merge"]
    merge.add_argument("export", metavar="EXPORT", help="a folder of adapters")
    merge.add_argument("destination", metavar="DESTINATION", help="a new folder")
    merge.add_argument(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        help="default: float32, which keeps all of the tuning",
    )
    merge.add_argument(
        "--trust-remote-code", action="store_true", help="run code that comes with the base model"
    )
    commands["status"].add_argument("runs", nargs="+", metavar="RUN", help="the folders of runs")
    return parser


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = build_parser()
    if argv and not argv[0].startswith("-") and argv[0] not in _COMMANDS:
        raise UserError(f"There is no command {argv[0]!r}. {suggest(argv[0], _COMMANDS)}")
    # argparse stops collecting positional arguments at the first option.
    arguments, rest = parser.parse_known_args(argv)
    if rest and (not hasattr(arguments, "overrides") or any(a.startswith("-") for a in rest)):
        hint = " Settings are written key=value." if hasattr(arguments, "overrides") else ""
        raise UserError(f"{arguments.command} does not take {' '.join(rest)}.{hint}")
    arguments.overrides = [*getattr(arguments, "overrides", ()), *rest]
    arguments.argv = list(argv)
    return arguments


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name must not crash an ASCII terminal
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        arguments = parse(sys.argv[1:] if argv is None else argv)
        module, _, function = _COMMANDS[arguments.command][0].partition(":")
        command = getattr(importlib.import_module(f"{__package__}.{module}"), function)
        return int(command(arguments) or 0)
    except UserError as error:
        from ..config.credentials import redact  # it loads pydantic, which --help does without

        notes = "".join(f"\n  {note}" for note in getattr(error, "__notes__", ()))
        sys.stderr.write(redact(f"Error: {error}{notes}\n"))
        return 1 if isinstance(error, Diverged) else 2
    except KeyboardInterrupt:
        return 130
