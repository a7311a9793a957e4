"""What `Rollback` remembers: where it can go back to, and where it has gone back."""

import contextlib
import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from callback_trainer import replace_text, writing

from .spikes import LossLevel

ROLLBACKS = "rollbacks.jsonl"  # config/run_files.py lists it among what `Mirror` copies

Position = tuple[int, int]
"""An epoch, and a count of examples in that epoch's order."""


@dataclasses.dataclass(frozen=True)
class Anchor:
    """A saved state to go back to."""

    step: int
    folder: str
    position: Position


@dataclasses.dataclass(frozen=True)
class Retreat:
    """One rollback."""

    spike_step: int
    loss: float
    back_to: int
    omitted_from: Position
    omitted_until: Position


@dataclasses.dataclass
class RollbackState:
    """What `Rollback` knows of one run: its losses, its saved states and its rollbacks."""

    losses: LossLevel = dataclasses.field(default_factory=LossLevel)
    calm_step: int = 0
    """The latest step whose logged loss showed no sign of a spike."""
    anchors: list[Anchor] = dataclasses.field(default_factory=list)
    retreats: list[Retreat] = dataclasses.field(default_factory=list)
    snapshot_step: int | None = None
    """The step for which this process has asked for a snapshot."""
    has_begun: bool = False
    """Whether the run has saved or loaded a state, so that rollbacks.jsonl is its own."""

    def anchors_before_trouble(self, step: int) -> list[Anchor]:
        """Those from before the loss began to rise, oldest first. Failing any, the oldest."""
        gone_back_to = [retreat.back_to for retreat in self.retreats if retreat.back_to <= step]
        bound = max([self.calm_step, *gone_back_to])
        return [anchor for anchor in self.anchors if anchor.step <= bound] or self.anchors[:1]

    def add_anchor(self, anchor: Anchor) -> None:
        """Of the anchors from before any rise, two are kept: one to go back to, and a reserve."""
        self.anchors = [*(a for a in self.anchors if a.step < anchor.step), anchor]
        outdated = self.anchors_before_trouble(anchor.step)[:-2]
        self.anchors = self.anchors[len(outdated) :]

    def omits(self, step: int, position: Position) -> bool:
        return any(r.back_to == step and position < r.omitted_until for r in self.retreats)

    def state_dict(self) -> dict[str, Any]:
        saved = dataclasses.asdict(self)
        return {key: saved[key] for key in ("losses", "calm_step", "anchors", "retreats")}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.losses, self.calm_step = LossLevel(**state["losses"]), state["calm_step"]
        self.anchors = [Anchor(**anchor) for anchor in state["anchors"]]
        self.retreats = [Retreat(**retreat) for retreat in state["retreats"]]


def read_retreats(run: Path) -> dict[int, Retreat]:
    """By number. Without a line that is damaged, the run meets its spike again."""
    retreats = {}
    for line in _lines(run):
        with contextlib.suppress(ValueError, KeyError, TypeError, OverflowError, RecursionError):
            entry = json.loads(line)
            start, end = (
                (int(entry[key]["epoch"]), int(entry[key]["example"]))
                for key in ("omitted_from", "omitted_until")
            )
            retreats[int(entry["number"])] = Retreat(
                int(entry["spike_step"]), float(entry["loss"]), int(entry["back_to"]), start, end
            )
    return retreats


def write_retreat(run: Path, number: int, retreat: Retreat, abandoned: list[Any]) -> None:
    entry = {"number": number, **dataclasses.asdict(retreat), "abandoned_records": abandoned}
    for key in ("omitted_from", "omitted_until"):
        entry[key] = dict(zip(("epoch", "example"), getattr(retreat, key), strict=True))
    with writing(run / ROLLBACKS):
        replace_text(run / ROLLBACKS, "\n".join([*_lines(run), json.dumps(entry), ""]))


def _lines(run: Path) -> list[str]:
    file = run / ROLLBACKS
    return file.read_text("utf-8-sig", errors="replace").splitlines() if file.exists() else []
