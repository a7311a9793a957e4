"""Whose copy a store holds. A run writes there only while the store bears its id."""

import contextlib
import json
import secrets
from collections.abc import Callable
from pathlib import Path

from ...checkpoint.errors import CheckpointError, writing
from ...checkpoint.format import SHARED
from ...config.run_files import MIRROR_ID, replace_text
from .saves import in_resume_order, local_folders, manifests_of, step_in
from .store import Inventory, RemoteRun

OTHER_RUN_REMEDY = (
    "To copy this run, give it a URL of its own. To go on with that one, start its program or "
    "recipe with an empty output_dir and `resume: auto`."
)


class AnotherRun(CheckpointError):
    """The store holds the saves of a run that is not this one."""


class Claim:
    """The id that ties one run folder to one store, in a file in each.

    The `run_id` of checkpoints cannot do that alone: two runs that start from one checkpoint share
    it, and older checkpoints have none.
    """

    def __init__(self, run: Path, remote: RemoteRun) -> None:
        self._run, self._remote = run, remote
        self._id: bytes | None = None  # also in memory, in case the run folder is removed

    def check(self, stored: Inventory) -> None:
        """Refuse a store whose saves are not those of the run folder."""
        saves = [*stored.whole, *stored.damaged]
        if saves and not self._has_same_history(stored):
            raise self.refusal(stored)

    def refusal(self, stored: Inventory) -> AnotherRun:
        step = max(map(step_in, [*stored.whole, *stored.damaged]))
        return AnotherRun(
            f"It holds another run than {self._run}, with saves up to step {step}. "
            + OTHER_RUN_REMEDY
        )

    def ids_match(self) -> bool:
        ours = self._id or self._id_in_folder()
        return ours is not None and ours == self._remote.read(MIRROR_ID)

    def _has_same_history(self, stored: Inventory) -> bool:
        local = manifests_of(local_folders(self._run))
        ours, theirs = in_resume_order(local), in_resume_order(stored.whole)
        if ours and theirs:
            here = _run_id((self._run / ours[0] / SHARED).read_bytes)
            there = _run_id(lambda: self._remote.read(f"{theirs[0]}/{SHARED}"))
            if here and there and here != there:
                return False
        # Equal exports show nothing, since two runs can end with the same weights.
        return self.ids_match() or any(local[name] == stored.whole.get(name) for name in ours)

    def take(self, *, joins: bool) -> None:
        """With `joins`, the run folder takes on the store's id, as it goes on with that run."""
        theirs = self._remote.read(MIRROR_ID)
        chosen = (theirs if joins else self._id_in_folder()) or secrets.token_hex(8).encode()
        if chosen != theirs:
            self._remote.write(MIRROR_ID, chosen)
        self._id = chosen
        self._write_to_folder()

    def renew(self, stored: Inventory) -> None:
        """Before each round of copying, since another run may have come to the store meanwhile."""
        if self._id is None:
            self.check(stored)
            self.take(joins=bool(stored.whole or stored.damaged))
        elif (theirs := self._remote.read(MIRROR_ID)) is None:
            self._remote.write(MIRROR_ID, self._id)
        elif theirs != self._id:
            raise AnotherRun("Another run has begun to use it. Each run needs a URL of its own.")
        self._write_to_folder()

    def _id_in_folder(self) -> bytes | None:
        file = self._run / MIRROR_ID
        return file.read_bytes() if file.exists() else None

    def _write_to_folder(self) -> None:
        if self._id and self._run.is_dir() and self._id != self._id_in_folder():
            with writing(self._run / MIRROR_ID):
                replace_text(self._run / MIRROR_ID, self._id.decode(errors="replace"))


def _run_id(read_state: Callable[[], bytes | None]) -> object:
    with contextlib.suppress(FileNotFoundError, ValueError, AttributeError):  # damaged
        return json.loads(read_state() or b"").get("run_id")
    return None
