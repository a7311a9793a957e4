"""The loop's view of the data: batches of answers, which are sampled an update at a time."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from ...checkpoint.errors import CheckpointError
from ...data.fingerprint import Fingerprint
from ...data.source import END, DataSource
from ...randomness import derive_seed
from .prompts import Prompt


class Sampled(NamedTuple):
    """This process's batches for one update, and the log's entries for those of all processes."""

    batches: list[dict[str, Tensor]]
    metrics: dict[str, float]


class RolloutSource(DataSource):
    """Reads the prompts of a whole update, has them answered, and gives the result several times.

    All processes call `sample` together, also those that have no prompts left, so it may hold
    collectives. The place in `prompts` moves on only after the last of the `iterations`, and until
    then checkpoints hold the answers. `record` gets the log's entries with each update.
    """

    def __init__(
        self,
        prompts: DataSource,
        batches_per_update: int,
        iterations: int,
        sample: Callable[[list[list[Prompt]]], Sampled],
        record: Callable[[str, float], None],
    ) -> None:
        self._prompts, self._size, self._iterations = prompts, batches_per_update, iterations
        self._sample, self._record = sample, record
        self._sampled: Sampled | None = None
        self._iteration = 0
        self._in_all: int | None = None
        """The update's batches on all processes. `None` until its prompts have been read."""
        self._given = self._committed = 0
        self._saved_layout: list[int | None] | None = None

    def __getattr__(self, name: str) -> Any:
        """The loader, the seed and the place are those of the prompts."""
        return getattr(self._prompts, name)

    def next(self) -> Any:
        if self._in_all is None:
            self._read_update()
        batches = self._sampled.batches if self._sampled else []
        if self._given == len(batches):
            return END
        batch, self._given = batches[self._given], self._given + 1
        self.batch_samples, self.known_empty = len(batch["labels"]), self._given == len(batches)
        return {key: tensor.clone() for key, tensor in batch.items()}  # a callback may change it

    def _read_update(self) -> None:
        self._refuse_another_layout()
        own: list[list[Prompt]] = []
        while len(own) < self._size and (batch := self._prompts.next()) is not END:
            own.append(batch["prompts"])
        ranks, place = self.ranks, self.samples_done
        sizes = ranks.gather("an update's prompts", list(map(len, own)))[:: ranks.ranks_per_batch]
        # Batches are dealt out in turn, so this counts the prompts in the epoch's order.
        for number in range(self._size):
            for rank, theirs in enumerate(sizes):
                count = theirs[number] if number < len(theirs) else 0
                for offset in range(count if rank == ranks.data_rank else 0):
                    own[number][offset].seed = derive_seed(self.seed, self.epoch, place + offset)
                place += count
        if any(sizes) and self._sampled is None:
            self._sampled = self._sample(own)
        self._in_all = sum(map(len, sizes))

    def commit(self, batches: int) -> None:
        self._committed += batches
        if self._sampled is None or self._in_all is None or self._committed < self._in_all:
            return
        for name, value in self._sampled.metrics.items():
            self._record(name, value)
        self._iteration, self._given, self._committed = self._iteration + 1, 0, 0
        if self._iteration >= self._iterations:
            self._prompts.commit(self._in_all)
            self._forget_answers()

    def at_end(self, look_ahead: bool) -> bool:
        return self._sampled is None and self._prompts.at_end(look_ahead)

    def batches_per_epoch(self) -> int | None:
        batches = self._prompts.batches_per_epoch()
        return batches and self._repeated(batches, self._size * self.ranks.data_size)

    def batches_ahead(self) -> int:
        if self._sampled is not None and self._in_all is not None:
            return len(self._sampled.batches) - self._given
        batches = self._repeated(self._prompts.batches_ahead(), self._size)
        return max(0, batches - self._iteration * self._size)

    def _repeated(self, batches: int, per_update: int) -> int:
        """A short last update counts as a full one, except in its last iteration."""
        return math.ceil(batches / per_update) * per_update * (self._iterations - 1) + batches

    def open(self, epoch: int) -> None:
        self._prompts.open(epoch)
        self._read_again()

    def close(self) -> None:
        self._prompts.close()
        self._read_again()

    def rewind(self) -> None:
        self._prompts.rewind()
        self._forget_answers()

    def end_epoch(self) -> None:
        self._prompts.end_epoch()
        self._forget_answers()

    def _read_again(self) -> None:
        """Answers that no update has used yet will be sampled again, and come out the same."""
        self._in_all, self._given, self._committed = None, 0, 0
        if not self._iteration:
            self._sampled = None

    def _forget_answers(self) -> None:
        self._iteration, self._saved_layout = 0, None
        self._read_again()

    def fingerprint(self) -> Fingerprint:
        return self._prompts.fingerprint()

    def continue_after_change(self, then: Fingerprint) -> None:
        self._prompts.continue_after_change(then)
        self._forget_answers()  # they are to other prompts

    def reseed(self, seed: int) -> None:
        self._prompts.reseed(seed)

    # Checkpoints

    def state_dict(self) -> dict[str, Any]:
        state = {"prompts": self._prompts.state_dict(), "iteration": self._iteration}
        if not self._iteration or self._sampled is None:
            return state
        return state | {"layout": self._saved_layout or self._layout, **self._sampled._asdict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._prompts.load_state_dict(state["prompts"])
        self._forget_answers()
        if state["iteration"]:
            self._iteration, self._saved_layout = state["iteration"], state["layout"]
            self._sampled = Sampled(state["batches"], state["metrics"])

    @property
    def _layout(self) -> list[int | None]:
        return [self.loader.batch_size, self._size, self.ranks.size, self.ranks.ranks_per_batch]

    def _refuse_another_layout(self) -> None:
        if self._saved_layout is not None and self._saved_layout != self._layout:
            raise CheckpointError(
                "The checkpoint is between two of `num_iterations` updates, and holds their "
                "answers for batch_size {}, gradient_accumulation_steps {}, {} processes and "
                "tensor_parallel {}. Go on with those until its last iteration has been saved, or "
                "resume from such a checkpoint.".format(*self._saved_layout)
            )
