"""What the loop needs from any kind of data."""

from abc import ABC, abstractmethod
from typing import Any, Final

from torch.utils.data import DataLoader

from ..config.schema import TrainerConfig
from ..distributed.ranks import Ranks

END: Final = object()


class Feed(ABC):
    """Hands this process its batches of one epoch. Batch `i` goes to rank `i % size`.

    The loader serves as a description: iterating it would draw from the global generator,
    read ahead, and start over on resume.
    """

    def __init__(self, loader: DataLoader[Any], split: str, config: TrainerConfig, ranks: Ranks):
        self.loader, self.split, self.seed, self.ranks = loader, split, config.seed, ranks
        self.epoch = 0
        self.samples_done = 0
        """Of this epoch, over all ranks, in windows that have closed."""
        self.batch_samples: int | None = None
        """How many examples went into the latest batch, if that is known."""
        self.known_empty = False
        """This rank has had its last batch."""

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
        """A window has closed, in which all ranks together took this many batches."""

    @abstractmethod
    def at_end(self, look_ahead: bool) -> bool:
        """Whether no rank has a batch left. Some data can only tell by looking ahead."""

    def end_epoch(self) -> None:
        self.rewind()

    def rewind(self) -> None:
        self.samples_done = 0

    @abstractmethod
    def close(self) -> None:
        """Let go of workers and open files."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None: ...
