"""`check RECIPE`: a short rehearsal, compared with a resumed one and with its own export."""

import argparse
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from ..config.credentials import redact
from ..config.recipes import Recipe, config_class_of
from .rehearsal import SAMPLE, Rehearsal, rehearse, scratch_trainer
from .round_trip import export_problem


def check(arguments: argparse.Namespace) -> int:
    recipe = Recipe.read(arguments.recipe, arguments.overrides)
    recipe.config(config_class_of(recipe.trainer_class()))
    with tempfile.TemporaryDirectory(prefix="callback-trainer-check-") as scratch:
        parts = []
        for folder, pause in (("whole", False), ("resumed", True), ("resumed", False)):
            parts.append(_in_new_process(recipe, Path(scratch, folder), pause))
            if parts[-1].crash:
                print(redact(parts[-1].crash))
                print(f"FAILED: the {'resume' if parts[2:] else 'run'} crashed.")
                return 1
            if len(parts) == 1:
                print("ok:", ", ".join(f"{n} x {stage}" for stage, n in parts[0].stages.items()))
        resumes = _report(_problems(*parts), "a resume gives the same weights and state")
        exports = _check_export(recipe, Path(scratch))
    return int(not (resumes and exports))


def _report(problems: list[str], success: str) -> bool:
    print("\n".join(redact(f"FAILED: {problem}") for problem in problems) or f"ok: {success}")
    return not problems


def _check_export(recipe: Recipe, scratch: Path) -> bool:
    """In this process, which has trained nothing."""
    sample = scratch / "whole" / SAMPLE
    if not sample.exists():
        print("not compared: the export, which needs a model called as a whole, in safetensors")
        return True
    problem = export_problem(
        sample, lambda: scratch_trainer(recipe, scratch / "fresh").unwrapped_model
    )
    success = "the export, loaded afresh, gives the trainer's outputs"
    return _report([problem] if problem else [], success)


def _in_new_process(recipe: Recipe, folder: Path, pause: bool) -> Rehearsal:
    # As after a real interruption, nothing may live on in a class or a module.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(rehearse, recipe, folder, pause).result()


def _problems(whole: Rehearsal, paused: Rehearsal, resumed: Rehearsal) -> list[str]:
    if whole.middle["weights"] != paused.middle["weights"]:
        return [
            "two fresh runs give different weights, so a resume cannot be checked. Look for a "
            "generator that is not seeded, or a kernel that is not deterministic."
        ]
    if not resumed.end:  # it ended by its own choice before there was anything to resume
        return []
    # What differs even between two fresh runs, such as a clock, is not state to be saved.
    lost = [
        name
        for name, value in whole.middle.items()
        if name != "weights"
        and whole.start.get(name) != value == paused.middle.get(name)
        and whole.end.get(name) != resumed.end.get(name)
    ]
    remedy = "Return it from state_dict() and restore it in load_state_dict()."
    problems = [f"{name} changes during training, and a resume loses it. {remedy}" for name in lost]
    if whole.end["weights"] != resumed.end["weights"]:
        hint = "" if lost else " Look for state in a global, a closure or the dataset."
        problems.append(f"the resumed run ends with other weights.{hint}")
    return problems
