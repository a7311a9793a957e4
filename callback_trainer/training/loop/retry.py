"""`micro_batch_size: auto` in training: a window that runs out of memory starts again."""

from collections.abc import Callable
from typing import Any

from ...metrics.scores import Scores
from ..parts import Parts
from ..splitting import free_memory
from .recompute import run_again


def surviving_out_of_memory(parts: Parts, attempt: Callable[[], Any], examples: int) -> Any:
    """`attempt` is the body of `step`, and the last of the window's kept passes.

    A backward pass that fails has added part of its gradients to those of the earlier
    micro-batches, so those run again too.
    """
    accumulator, recorded = parts.accumulator, parts.recorder.mark()
    must_restart = False
    while True:
        try:
            if must_restart:
                _restart_window(parts)
                parts.recorder.go_back_to(recorded)
            return attempt()
        except RuntimeError as error:
            # Once the window has closed, smaller parts would not help.
            if accumulator.phase != "collecting":
                raise
            if not parts.training_size.shrink(error, examples):
                raise
        must_restart = True


def _restart_window(parts: Parts) -> None:
    accumulator = parts.accumulator
    parts.nonfinite.undo_window()
    parts.nonfinite.open_window()
    with accumulator.starting_again() as earlier, parts.recorder.diverted_to(Scores()):
        free_memory()
        run_again(earlier, parts)
