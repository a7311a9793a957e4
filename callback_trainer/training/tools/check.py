"""A check: a short rehearsal, compared with a resumed one and with its own export."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import TrainingError
from .rehearsal import SAMPLE, Rehearsal, rehearse
from .round_trip import export_problem
from .trial import scratch_folder, undoing


class Finding(NamedTuple):
    """One line of a check's report."""

    verdict: str
    """`ok`, `FAILED` or `not compared`."""
    text: str

    def __str__(self) -> str:
        return f"{self.verdict}: {self.text}"

    @property
    def is_failure(self) -> bool:
        return self.verdict == "FAILED"


def check_trainer(trainer: Any) -> None:
    """In this process, where each rehearsal is undone before the next."""
    undone, failures = undoing(trainer, "check"), []

    def rehearse_afresh(folder: Path, pause: bool) -> Rehearsal:
        with undone():
            return rehearse(trainer, folder, pause)

    with scratch_folder() as scratch, undone():
        for finding in findings(Path(scratch), rehearse_afresh, lambda: trainer.unwrapped_model):
            if finding.is_failure:
                failures.append(finding.text)
            else:
                trainer.report(str(finding))
    if failures:
        raise TrainingError("\n  ".join(["The check has failed:", *failures]))


def findings(
    scratch: Path, rehearse_afresh: Callable[[Path, bool], Rehearsal], build: Callable[[], Any]
) -> Iterator[Finding]:
    """Each rehearsal must start from the same state. `build` gives the model in that state."""
    whole = rehearse_afresh(scratch / "whole", False)
    yield Finding("ok", ", ".join(f"{n} x {stage}" for stage, n in whole.stages.items()))
    paused, resumed = (rehearse_afresh(scratch / "resumed", pause) for pause in (True, False))
    problems = _resume_problems(whole, paused, resumed)
    yield from (Finding("FAILED", problem) for problem in problems)
    if not problems:
        yield Finding("ok", "a resume gives the same weights and state")
    yield _export_finding(scratch / "whole" / SAMPLE, build)


def _export_finding(sample: Path, build: Callable[[], Any]) -> Finding:
    if not sample.exists():
        needs = "a model called as a whole, in safetensors"
        return Finding("not compared", f"the export, which needs {needs}")
    if problem := export_problem(sample, build):
        return Finding("FAILED", problem)
    return Finding("ok", "the export, loaded afresh, gives the trainer's outputs")


def _resume_problems(whole: Rehearsal, paused: Rehearsal, resumed: Rehearsal) -> list[str]:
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
