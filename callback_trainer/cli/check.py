"""`check RECIPE`: the check of a recipe's trainer, with each rehearsal in a new process."""

import argparse
import functools
import multiprocessing
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from ..config.credentials import redact
from ..config.devices import DeviceChoice, parse_device
from ..config.recipes import Recipe, config_class_of
from ..training.tools.check import findings
from ..training.tools.rehearsal import Rehearsal, rehearse
from ..training.tools.trial import scratch_folder


class Crash(Exception):
    """A rehearsal has failed. It is text, since the error itself may not cross processes."""


def check(arguments: argparse.Namespace) -> int:
    recipe = Recipe.read(arguments.recipe, arguments.overrides)
    recipe.config(config_class_of(recipe.trainer_class()))
    has_failed = False
    with scratch_folder() as scratch:

        def build() -> Any:
            return _scratch_trainer(recipe, Path(scratch, "fresh")).unwrapped_model

        try:
            for finding in findings(Path(scratch), functools.partial(_in_process, recipe), build):
                print(redact(str(finding)))
                has_failed |= finding.is_failure
        except Crash as crash:
            print(redact(str(crash)))
            return 1
    return int(has_failed)


def _in_process(recipe: Recipe, folder: Path, pause: bool) -> Rehearsal:
    # As after a real interruption, nothing may live on in a class or a module.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_rehearse_recipe, recipe, folder, pause).result()


def _rehearse_recipe(recipe: Recipe, folder: Path, pause: bool) -> Rehearsal:
    what = "resume" if folder.exists() else "run"
    trainer = _scratch_trainer(recipe, folder)
    try:
        return rehearse(trainer, folder, pause)
    except Exception as error:
        raise Crash(f"{_users_traceback(error)}\nFAILED: the {what} crashed.") from None


def _scratch_trainer(recipe: Recipe, folder: Path) -> Any:
    """The recipe's trainer, on one device and with `folder` as its run folder."""
    cls = recipe.trainer_class()
    config = recipe.config(config_class_of(cls))
    kind, indices = parse_device(config.device)
    scratch = {
        "output_dir": folder,
        "resume": "auto",
        "progress": False,
        "device": str(DeviceChoice(kind, indices[:1])),
    }
    return cls(config.model_copy(update=scratch))


def _users_traceback(error: Exception) -> str:
    ours = str(Path(__file__).parents[1])
    frames = traceback.extract_tb(error.__traceback__)
    lines = traceback.format_list([f for f in frames if not f.filename.startswith((ours, "<"))])
    notes = (f"\n  {note}" for note in getattr(error, "__notes__", ()))
    return "".join([*lines, f"{type(error).__name__}: {error}", *notes])
