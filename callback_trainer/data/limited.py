"""`limit_train_batches` and `limit_eval_batches`: epochs that end early."""

from typing import Any

from .fingerprint import Fingerprint
from .source import END, DataSource


class LimitedSource(DataSource):
    """Another source, of which each rank gets at most `limit` batches an epoch."""

    def __init__(self, whole: DataSource, limit: int) -> None:
        self._whole, self._limit = whole, limit
        self.loader, self.split, self.ranks = whole.loader, whole.split, whole.ranks
        self._total = limit * self.ranks.data_size
        self._done = self._next = 0  # in batches of all ranks
        self._follow()

    def _follow(self) -> None:
        whole = self._whole
        self.seed, self.epoch, self.samples_done = whole.seed, whole.epoch, whole.samples_done
        self.batch_samples = whole.batch_samples
        self.known_empty = whole.known_empty or self._next >= self._total

    def fingerprint(self) -> Fingerprint:
        """Scores on other batches do not compare, but a training epoch may be made longer."""
        found = self._whole.fingerprint()
        return (
            found if self.split == "train" else found | {"limit": f"cut to {self._limit} batches"}
        )

    def continue_after_change(self, then: Fingerprint) -> None:
        self._whole.continue_after_change(then)

    def batches_per_epoch(self) -> int:
        """A stream of unknown length is taken to reach the limit."""
        return min(self._whole.batches_per_epoch() or self._total, self._total)

    def open(self, epoch: int) -> None:
        self._whole.open(epoch)
        self._next = self._done + self.ranks.data_rank
        self._follow()

    def next(self) -> Any:
        if self._next >= self._total:
            return END
        batch = self._whole.next()
        self._next += self.ranks.data_size
        self._follow()
        return batch

    def batches_ahead(self) -> int:
        allowed = range(self._next, self._total, self.ranks.data_size)
        return min(self._whole.batches_ahead(), len(allowed))

    def commit(self, batches: int) -> None:
        self._whole.commit(batches)
        self._done += batches
        self._follow()

    def at_end(self, look_ahead: bool) -> bool:
        return self._done >= self._total or self._whole.at_end(look_ahead)

    def rewind(self) -> None:
        self._whole.rewind()
        self._done = 0
        self._follow()

    def end_epoch(self) -> None:
        self._whole.end_epoch()
        self._done = 0
        self._follow()

    def reseed(self, seed: int) -> None:
        self._whole.reseed(seed)
        self._follow()

    def close(self) -> None:
        self._whole.close()

    def state_dict(self) -> dict[str, Any]:
        return self._whole.state_dict() | {"batches_done": self._done}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._whole.load_state_dict(state)
        without_limit = state["samples_done"] // (self.loader.batch_size or 1)
        self._done = state.get("batches_done", without_limit)
        self._follow()
