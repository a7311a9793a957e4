"""What the loop needs from any kind of data."""

import zlib
from abc import ABC, abstractmethod
from typing import Any, Final

from torch.utils.data import DataLoader

from ..checkpoint.errors import CheckpointError
from ..distributed.comm import Ranks
from .fingerprint import Fingerprint, take_fingerprint

END: Final = object()


class DataSource(ABC):
    """Data as the loop reads it, an epoch at a time. Batch `i` goes to data rank `i % data_size`.

    The loader serves as a description: iterating it would draw from the global generator,
    read ahead, and start over on resume. The source's place moves only with `commit`, so
    whatever was read after that is read again once the source has been closed.
    """

    def __init__(self, loader: DataLoader[Any], split: str, seed: int, ranks: Ranks) -> None:
        self.loader, self.split, self.seed, self.ranks = loader, split, seed, ranks
        self.epoch = 0
        self.samples_done = 0
        """The place: examples of this epoch, over all ranks, that have been committed."""
        self.batch_samples: int | None = None
        """How many examples went into the latest batch, if that is known."""
        self.known_empty = False
        """This rank has had its last batch."""
        # Taken now, since reading, callbacks and a loaded state may all change the dataset.
        self._fingerprint = take_fingerprint(loader)

    def fingerprint(self) -> Fingerprint:
        """The identity of the data as it was handed over. The first call is a collective."""
        if "sharded" not in self._fingerprint:
            mine = self._fingerprint
            (checksums,) = self.ranks.tally("data", zlib.crc32(repr(mine).encode()))
            layout = {"processes": self.ranks.data_size, "sharded": not checksums.is_unanimous}
            self._fingerprint = mine | layout
        return self._fingerprint

    def continue_after_change(self, then: Fingerprint) -> None:
        """Carry a loaded place over from the data that had the fingerprint `then`, or refuse."""
        if self.samples_done:
            raise CheckpointError(
                "The training data has changed, and the checkpoint is from within an epoch, so "
                "it is not known which examples are still to come. That is known only for rows "
                "added to the end of a map-style dataset without a sampler of its own. Finish the "
                "epoch with the earlier data, resume from a checkpoint at the end of an epoch, or "
                "start a run in another output_dir and call load_weights()."
            )

    @abstractmethod
    def batches_per_epoch(self) -> int | None:
        """Over all ranks."""

    @abstractmethod
    def open(self, epoch: int) -> None:
        """Get ready to go on with `epoch` from `samples_done`."""

    @abstractmethod
    def next(self) -> Any:
        """This rank's next batch, or `END`."""

    @abstractmethod
    def commit(self, batches: int) -> None:
        """All ranks together are done with this many more batches."""

    @abstractmethod
    def at_end(self, look_ahead: bool) -> bool:
        """Whether no rank has a batch left. Some data can only tell by looking ahead."""

    @abstractmethod
    def rewind(self) -> None:
        """Leave this epoch, so that `open` starts one from its beginning."""

    def batches_ahead(self) -> int:
        """How many more batches this rank is sure to get in this epoch."""
        return 0

    def end_epoch(self) -> None:
        self.rewind()

    def reseed(self, seed: int) -> None:
        self.seed = seed

    @abstractmethod
    def close(self) -> None:
        """Let go of workers and open files."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    def _whole_rounds(self, batches: int) -> int:
        """With `drop_last`, batches that only some ranks would get are dropped too."""
        drops = self.loader.drop_last or getattr(self.loader.batch_sampler, "drop_last", False)
        return batches - batches % self.ranks.data_size if drops else batches
