"""The commands that train: `demo` and `train`."""

import argparse
import os
from typing import Any

from ..config.devices import parse_device
from ..config.errors import ConfigError
from ..config.recipes import Recipe, Source, config_class_of
from ..config.registry import find_callback
from ..diagnostics.trace import trace_callbacks


def demo(arguments: argparse.Namespace) -> int:
    return _run({"trainer": "demo"}, arguments)


def train(arguments: argparse.Namespace) -> int:
    return _run(arguments.recipe, arguments)


def _run(source: Source, arguments: argparse.Namespace) -> int:
    # Read first, so that a mistake is reported once and not by every process.
    recipe = Recipe.read(source, arguments.overrides)
    cls = recipe.trainer_class()
    config = recipe.config(config_class_of(cls))
    processes = _process_count(arguments.processes, config.device)
    extras = []
    if arguments.precision_check is not None:
        extras.append(find_callback("PrecisionChecker")(arguments.precision_check))
    if processes > 1 and "LOCAL_RANK" not in os.environ:
        from .launcher import launch  # it imports torch

        return launch(processes, config.device, arguments.argv)
    trainer = cls(config)
    for callback in extras:
        trainer.add_callback(callback)
    endings: list[Any] = []
    trainer.control.call_at_end(endings.append)
    if arguments.trace:
        _train_traced(trainer)
    else:
        trainer.train()
    return int(any(ending.status == "diverged" for ending in endings))


def _train_traced(trainer: Any) -> None:
    with trace_callbacks(trainer) as trace:
        try:
            trainer.train()
        finally:  # a run that was interrupted for being slow has the most to show
            if trainer.global_step:
                timeline = trainer.run_folder / f"trace-rank-{trainer.rank}.json"
                trace.save(timeline)
                if trainer.rank == 0:
                    print(f"{trace.table()}\nOpen {timeline} in Perfetto for the timeline.")


def _process_count(asked: int | None, device: str) -> int:
    listed = len(parse_device(device).indices)
    started = int(os.environ.get("LOCAL_WORLD_SIZE", 0))
    if asked is not None and asked < 1:
        raise ConfigError(f"--processes takes a positive count, not {asked}.")
    if asked and listed and asked != listed:
        raise ConfigError(f"--processes is {asked}, but device lists {listed}. Leave out one.")
    if asked and started and asked != started:
        raise ConfigError(
            f"--processes is {asked}, but the launcher started {started}. Leave it out."
        )
    return asked or listed or 1
