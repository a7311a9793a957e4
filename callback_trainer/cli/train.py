"""The commands that build a trainer: `demo`, `train` and `callbacks`."""

import argparse
import os
import sys
from typing import Any

from ..config.devices import parse_device
from ..config.errors import ConfigError
from ..config.recipes import Recipe, Source, build_trainer, config_class_of
from ..config.registry import find_callback
from ..diagnostics.trace import trace_callbacks
from ..run.signals import unclaimed_signals


def demo(arguments: argparse.Namespace) -> int:
    return _run({"trainer": "demo"}, arguments)


def train(arguments: argparse.Namespace) -> int:
    return _run(arguments.recipe, arguments)


def show_callbacks(arguments: argparse.Namespace) -> None:
    print(build_trainer(arguments.recipe, arguments.overrides).describe_callbacks())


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
        return _launch(processes, config.device, arguments.argv)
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


def _launch(processes: int, device: str, argv: list[str]) -> int:
    """Hand over to torchrun, and end as its first failed process did."""
    import logging

    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    from ..distributed.launch import choose_device

    choose_device(device, processes)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, (cores or 1) // processes)))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    options = [f"--nproc-per-node={processes}", "--local-addr=127.0.0.1", "--rdzv-backend=c10d"]
    passed_on = ["SIGTERM", "SIGINT", "SIGQUIT", *(each.name for each in unclaimed_signals())]
    options.append(f"--signals-to-handle={','.join(passed_on)}")
    launch: Any = run.parse_args(
        [*options, "--rdzv-endpoint=127.0.0.1:0", "-m", "callback_trainer", *argv]
    )
    try:
        run.run(launch)
    except SignalException as stop:
        return 128 + int(stop.sigval)
    except ChildFailedError as error:
        code = int(error.get_first_failure()[1].exitcode)
        return code if code > 0 else 128 - code
    return 0
