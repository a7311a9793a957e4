"""One part of `check`: a few updates of a recipe, with notes on all state that can be seen."""

import collections
import contextlib
import hashlib
import inspect
import math
import pickle
import random
import traceback
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..config.devices import DeviceChoice, parse_device
from ..config.recipes import Recipe, config_class_of
from ..config.registry import find_callback
from ..core.markers import Skip, priority
from .round_trip import SampleRecorder

SAMPLE = "sample.pickle"
_MIDDLE, _END, _EVAL_BATCHES = 2, 4, 4
_OWN = {
    "config",
    "model",
    "optimizer",
    "scheduler",
    "accelerator",
    "state",
    "control",
    "train_dataloader",
    "eval_dataloader",
    "_loop_parts",
    "_loop_session",
    "_callback_plan",
}


@dataclass
class Rehearsal:
    """A callback that keeps a run short, and takes digests of its state at three points."""

    pause: bool
    crash: str = ""
    stages: collections.Counter[str] = field(default_factory=collections.Counter)
    start: dict[str, str] = field(default_factory=dict)
    middle: dict[str, str] = field(default_factory=dict)
    end: dict[str, str] = field(default_factory=dict)
    eval_batches: int = 0

    @priority(math.inf)
    def pre_train_callback(self, trainer: Any) -> None:
        self.start = _digests(trainer)

    def post_optimizer_step_callback(self, trainer: Any) -> None:
        self.stages["update"] += 1
        trainer.control.should_pause |= self.pause and trainer.global_step == _MIDDLE
        trainer.control.should_stop |= trainer.global_step == _END

    def pre_eval_step_callback(self, trainer: Any) -> None:
        self.eval_batches += 1
        if self.eval_batches > _EVAL_BATCHES:
            raise Skip

    def post_evaluate_callback(self, trainer: Any) -> None:
        self.stages["evaluate"] += 1
        self.eval_batches = 0

    @priority(-math.inf)
    def pre_save_callback(self, trainer: Any) -> None:
        if trainer.global_step <= _MIDDLE:
            self.middle = _digests(trainer)
        else:
            self.end = _digests(trainer)

    def post_commit_callback(self, trainer: Any, path: Path, kind: str) -> None:
        self.stages[kind] += 1


def scratch_trainer(recipe: Recipe, folder: Path) -> Any:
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


def rehearse(recipe: Recipe, folder: Path, pause: bool) -> Rehearsal:
    """Train to the end, or with `pause` to the middle. In a used folder, this resumes."""
    trainer = scratch_trainer(recipe, folder)
    config = trainer.config
    if (trainer.total_steps or 0) < _END:
        config.epochs, config.max_steps = None, _END
    config.log_every, config.save_every, config.export_every, config.snapshot_every = (
        1,
        _MIDDLE,
        _END,
        None,
    )
    config.eval_every, config.eval_delay = _MIDDLE if trainer.control.can_evaluate else None, 0
    config.save_at_end = True
    rehearsal = Rehearsal(pause)
    trainer.add_callback(rehearsal)
    trainer.add_callback(SampleRecorder(folder / SAMPLE))
    # Whatever the run asks for, nothing is saved outside the scratch folder.
    for stage in ("save", "snapshot", "export"):
        trainer.add_callback(f"pre-{stage}", _confined(folder, stage), priority=math.inf)
    for registration in trainer._callback_plan.registrations:
        if isinstance(registration.given, find_callback("Mirror")):
            registration.given.turn_off(trainer)
    trainer.report = lambda message, level="INFO", **_: (
        level == "INFO" or print(f"Warning: {message}")
    )
    try:
        trainer.train()
    except Exception as error:
        ours = str(Path(__file__).parents[1])
        frames = [
            f
            for f in traceback.extract_tb(error.__traceback__)
            if not f.filename.startswith((ours, "<"))
        ]
        rehearsal.crash = "".join(
            [*traceback.format_list(frames), f"{type(error).__name__}: {error}"]
        )
        rehearsal.crash += "".join(f"\n  {note}" for note in getattr(error, "__notes__", ()))
    return rehearsal


def _confined(folder: Path, stage: str) -> Any:
    def confine(trainer: Any, destination: Any) -> Path | None:
        inside = Path(destination).absolute().is_relative_to(folder)
        return None if inside else folder / f"redirected-{stage}-{trainer.global_step}"

    return confine


def _digests(trainer: Any) -> dict[str, str]:
    found = {"weights": _digest(trainer.unwrapped_model.state_dict())}
    for label, attributes in _holders(trainer):
        if any(name.startswith(f"{label}.") for name in found):
            label += "'"
        found |= {f"{label}.{name}": _digest(value) for name, value in attributes.items()}
    return found


def _holders(trainer: Any) -> Iterator[tuple[str, Mapping[str, Any]]]:
    yield type(trainer).__name__, {k: v for k, v in vars(trainer).items() if k not in _OWN}
    for registration in trainer._callback_plan.registrations:
        holder = registration.given
        if holder is None:
            holder = getattr(registration.entry[1], "__self__", registration.entry[1])
        if inspect.isfunction(holder):
            reachable = inspect.getclosurevars(holder)
            yield holder.__name__, {**reachable.globals, **reachable.nonlocals}
        elif holder is not trainer and not isinstance(holder, Rehearsal | SampleRecorder):
            yield type(holder).__name__, getattr(holder, "__dict__", {})


def _digest(value: Any) -> str:
    return hashlib.sha256(repr(_plain(value, depth=5)).encode(errors="replace")).hexdigest()


def _plain(value: Any, depth: int) -> Any:
    """The value's contents, with nothing that differs between processes by nature."""
    import torch

    if isinstance(value, torch.Generator):
        value = value.get_state()
    if isinstance(value, torch.Tensor):
        flat = value.detach().to_dense().cpu().contiguous().reshape(-1)
        return hashlib.sha256(flat.view(torch.uint8).numpy().data).hexdigest()
    if isinstance(value, bool | int | float | str | bytes | None):
        return value
    if isinstance(value, random.Random) or type(value).__module__.startswith("numpy"):
        with contextlib.suppress(Exception):
            return hashlib.sha256(pickle.dumps(value)).hexdigest()
    if (
        not depth
        or inspect.ismodule(value)
        or inspect.isclass(value)
        or hasattr(value, "_loop_parts")
    ):
        return None
    if isinstance(value, Mapping):
        return [(str(key), _plain(item, depth - 1)) for key, item in value.items()]
    if isinstance(value, list | tuple | collections.deque | set):
        items = [repr(_plain(item, depth - 1)) for item in value]
        return sorted(items) if isinstance(value, set) else items
    return _plain(getattr(value, "__dict__", None), depth - 1)
