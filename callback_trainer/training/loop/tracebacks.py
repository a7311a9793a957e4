"""Keeping the user's line in sight when an exception comes out of `train()`."""

import contextlib
from pathlib import Path
from types import TracebackType

from ...core import dispatch
from ...core.codegen import GENERATED_FILE

_HERE = Path(__file__).parent
_PLUMBING = (
    GENERATED_FILE,
    contextlib.__file__,
    dispatch.__file__,
    *(str(_HERE / f"{name}.py") for name in ("guards", "epoch", "dispatcher", "step", "update")),
)


def hide_plumbing(error: BaseException) -> None:
    """Leave out the frames that only pass a call on. The stages stay, and train.log has all."""
    entries = []
    entry = error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    kept: TracebackType | None = None
    for entry in reversed(entries):
        if kept is None or not entry.tb_frame.f_code.co_filename.startswith(_PLUMBING):
            kept = TracebackType(kept, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    error.__traceback__ = kept
