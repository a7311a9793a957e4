"""Writing one checkpoint at a time, now or in the background."""

import dataclasses
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from ...checkpoint.finite import not_finite
from ...checkpoint.format import Contents, Staging, write_checkpoint
from ...checkpoint.manifest import Manifest
from ...distributed.comm import Ranks

_MUST_BE_FINITE = ("model/", "optimizers/")


class SavedFolder(NamedTuple):
    """A checkpoint, a snapshot or an export, with what its manifest is to say."""

    path: Path
    label: Manifest
    is_best: bool = False


class CheckpointWriter:
    """Writes captured state, and knows which step is safely on disk."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._staging = Staging()
        self._future: Future[SavedFolder] | None = None
        self.pending: SavedFolder | None = None
        """What is being written in the background, or has been and is not yet committed."""
        self.has_failed = False
        """The latest save in the background was lost, and this run has made none since."""
        self.durable_step = 0
        """The step of the state on disk from which this run could go on."""

    def write(self, folder: SavedFolder, contents: Contents, exempt: frozenset[str]) -> SavedFolder:
        written = _judge_and_write(folder, contents, exempt, self._ranks)
        self.durable_step, self.has_failed = written.label.step, False
        return written

    def start_writing(
        self, folder: SavedFolder, contents: Contents, exempt: frozenset[str]
    ) -> None:
        # A group of its own: collectives of two threads on one group would cross.
        job = folder, self._staging.copy(contents), exempt, Ranks("background save")
        pool = ThreadPoolExecutor(1, "callback-trainer-save")
        self._future, self.pending = pool.submit(_judge_and_write, *job), folder
        pool.shutdown(wait=False)

    def is_writing(self) -> bool:
        return self._future is not None and not self._future.done()

    def wait(self) -> SavedFolder:
        """The pending folder once it is durable, or the error that prevented that."""
        future, self._future, self.pending = self._future, None, None
        assert future is not None
        self.has_failed = True
        written = future.result()
        self.durable_step, self.has_failed = written.label.step, False
        return written

    def free_memory(self) -> None:
        self._staging = Staging()


def _judge_and_write(
    folder: SavedFolder, contents: Contents, exempt: frozenset[str], ranks: Ranks
) -> SavedFolder:
    judged = {
        key: tensor
        for key, tensor in contents.tensors.items()
        if key.startswith(_MUST_BE_FINITE) and key.removeprefix("model/") not in exempt
    }
    finite = not ranks.any("finite values", bool(not_finite(judged)))
    label = dataclasses.replace(folder.label, finite=finite)
    write_checkpoint(folder.path, label, contents, ranks)
    return folder._replace(label=label)
