"""The start of a mirrored run: finding out what the store holds, and fetching what is newer."""

import os
import zlib
from collections.abc import Callable
from pathlib import Path

from ...checkpoint.errors import CheckpointError, DamagedCheckpoint, writing
from ...checkpoint.folders import (
    begin_folder,
    discarded_on_error,
    publish_folder,
    set_aside_if_foreign,
)
from ...checkpoint.format import SHARED
from ...checkpoint.manifest import MANIFEST, sync, verify
from ...config.run_files import LOG, RECORDS
from .claim import Claim
from .saves import in_resume_order, local_folders, manifests_of, step_in, verifies, without_exports
from .store import RemoteRun


class Downloader:
    """What a store held when `train()` began, and the steps from there to a run folder to go on in.

    Each step can be repeated after an error of the store.
    """

    def __init__(
        self, run: Path, remote: RemoteRun, claim: Claim, report: Callable[[str, str], None]
    ) -> None:
        self._run, self._remote, self._claim, self._report = run, remote, claim, report
        self._stored = remote.inventory()
        self._local = manifests_of(local_folders(run))
        self._states = without_exports([*self._stored.whole, *self._stored.damaged])
        self._unusable = dict.fromkeys(
            without_exports(self._stored.damaged), "Its manifest or a file is missing or cut short."
        )
        self._has_fetched = False

    def check_owner(self, may_resume: bool, is_at_start: bool) -> None:
        """Only a run that may resume and has no state of its own can join the store's run."""
        if without_exports(self._local) or not is_at_start:
            self._claim.check(self._stored)
        elif not may_resume and (self._stored.whole or self._stored.damaged):
            raise self._claim.refusal(self._stored)

    def next_to_fetch(self, preview: Path) -> str | None:
        """The copy to go on from, if no local one is as good. `preview` gets its state.json."""
        copies = {n: m for n, m in self._stored.whole.items() if n not in self._unusable}
        for name in in_resume_order(self._local | copies):
            if name in self._local and verifies(self._run / name):
                break
            if name in copies:
                state = self._remote.read(f"{name}/{SHARED}") or b""
                if zlib.crc32(state) == copies[name].files.get(SHARED, {}).get("crc32"):
                    (preview / SHARED).write_bytes(state)
                    return name
                self._unusable[name] = f"{SHARED} is damaged."
        return None

    def fetch(self, name: str) -> bool:
        """Get a copy, with the records and the earlier folders that it needs. False if damaged."""
        companions = [
            other
            for other in self._remote.companions(name)
            if other in self._stored.whole and other not in self._local
            if step_in(other) < step_in(name)
        ]
        partial = self._download(name)
        if partial is None:
            return False
        # It is published last, so that an outage leaves no checkpoint without what belongs to it.
        with discarded_on_error(partial):
            self._claim.take(joins=True)
            self._fetch_records()
            for other in companions:
                if other_partial := self._download(other):
                    self._publish(other_partial, other)
            self._publish(partial, name)
        self._has_fetched = True
        return True

    def _download(self, name: str) -> Path | None:
        set_aside_if_foreign(self._run, self._run / name)
        partial = begin_folder(self._run / name)
        try:
            with discarded_on_error(partial):
                self._remote.download(name, [*self._stored.whole[name].files, MANIFEST], partial)
                verify(partial)
                for file in partial.rglob("*"):
                    sync(file)
        except DamagedCheckpoint as error:
            self._unusable[name] = str(error).replace(f"{partial}{os.sep}", "")
            return None
        return partial

    def _publish(self, partial: Path, name: str) -> None:
        publish_folder(partial, self._run / name)
        self._report(f"Fetched {name}.", "INFO")

    def _fetch_records(self) -> None:
        for name in RECORDS:
            if (content := self._remote.read(name)) is None:
                continue
            file = self._run / name
            with writing(file):
                if name == LOG and file.exists():  # this process has begun to write to it
                    content = _joined(content, file.read_bytes())
                file.write_bytes(content)

    def finish(self, is_at_start: bool) -> None:
        """Claim the store, unless the run would start afresh beside copies that it cannot use."""
        starts_afresh = is_at_start and not (self._has_fetched or without_exports(self._local))
        if starts_afresh and self._states:
            causes = " ".join(f"{name}: {cause}" for name, cause in self._unusable.items())
            raise CheckpointError(
                f"None of its copies can be used. {causes} Restore one, or choose another URL to "
                "start afresh. Nothing there was changed."
            )
        has_saves = bool(self._stored.whole or self._stored.damaged)
        is_joining = bool(self._states) or (has_saves and not starts_afresh)
        # A run that saved no state cannot be told from this one, so what it left is kept.
        makes_way = not is_joining and not self._claim.ids_match()
        records = [name for name in self._remote.entries() if name in RECORDS]
        for name in [*self._stored.whole, *self._stored.damaged, *records] if makes_way else ():
            self._report(f"An earlier {name} is now {self._remote.set_aside(name)}.", "INFO")
        self._claim.take(joins=is_joining)
        for name, cause in self._unusable.items():
            target = self._remote.set_aside(name)
            self._report(
                f"Cannot use the copy of {name}, which is now {target}: {cause}", "WARNING"
            )


def _joined(copied: bytes, own: bytes) -> bytes:
    """Two logs that may have begun as one."""
    known = set(copied.splitlines())
    return copied + b"".join(line + b"\n" for line in own.splitlines() if line not in known)
