"""The place in the training data, which fits only the data that it was reached in."""

from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from ...checkpoint.errors import CheckpointError
from ...checkpoint.format import Checkpoint
from ...config.schema import TrainerConfig
from ...data.fingerprint import Fingerprint, difference
from ...data.own_generators import generators_for_batches, set_states, states_of
from ...data.splits import Splits
from ...distributed.comm import Ranks
from .entries import Captured, Entry


class SavedPlace(NamedTuple):
    """A source's state, with the data and the seed that it belongs to."""

    state: dict[str, Any]
    fingerprint: Fingerprint | None
    seed: int


class DataPlace(Entry):
    """Saves the place, and keeps a loaded one waiting until its data has been assigned again."""

    def __init__(
        self, config: TrainerConfig, data: Splits, ranks: Ranks, device: torch.device
    ) -> None:
        self._config, self._data, self._ranks, self._device = config, data, ranks, device
        self._waiting: SavedPlace | None = None

    def current(self) -> SavedPlace | None:
        source = self._data.train
        if self._waiting is not None or source is None:
            return self._waiting
        return SavedPlace(source.state_dict(), source.fingerprint(), source.seed)

    def capture(self, is_best: bool) -> Captured:
        state, fingerprint, seed = self.current() or (None, None, self._data.seed)
        return Captured({"train_data": fingerprint, "seed": seed}, {"data": state})

    def restore(self, checkpoint: Checkpoint) -> None:
        shared, self._waiting = checkpoint.shared, None
        if self._config.seed is None:
            self._data.reseed(shared["seed"])
        if checkpoint.own["data"] is None:
            return
        state, then = checkpoint.load([checkpoint.own["data"], shared["train_data"]], self._device)
        self._waiting = SavedPlace(state, then, shared["seed"])
        # Format 2 has no fingerprint, and records only that the data had been replaced.
        if shared.get("data_replaced_at") is None:
            self._take_if_it_fits()

    def assign(self, loader: DataLoader[Any] | None, is_running: bool) -> None:
        self._data.set_train(loader)
        if is_running:  # the program chooses its data as it goes
            self._waiting = None
        else:
            self._take_if_it_fits()

    def _take_if_it_fits(self) -> None:
        if self._waiting and self._data.train and not self._difference(self._waiting):
            self.carry_over(self._waiting)

    def _difference(self, place: SavedPlace) -> str | None:
        assert self._data.train is not None
        then, now = place.fingerprint, self._data.train.fingerprint()
        return self._ranks.on_main("the data", lambda: then and difference(then, now)) or None

    def carry_over(self, place: SavedPlace) -> None:
        """Go on from `place` in the data that the trainer has now."""
        source = self._data.train
        assert source is not None
        source.load_state_dict(place.state)
        if source.samples_done:  # another seed would reorder the rest of this epoch
            source.reseed(place.seed)
        self._waiting = None

    def settle(self, is_at_end: bool) -> None:
        """Before an epoch is read, once pre-epoch has had its chance to assign the data."""
        place, source = self._waiting, self._data.train
        if place is None or source is None:
            return
        if "train_data" not in self._config.allow_changes:
            raise CheckpointError(
                "train_data was replaced during this run, and a checkpoint does not hold data, so "
                "this epoch would read other data than it should. Assign it in every pre-epoch, "
                "by trainer.state.epoch, or set `allow_changes: [train_data]`."
            )
        if not is_at_end:
            generators = generators_for_batches(source.loader.dataset, source.loader.collate_fn)
            as_given = states_of(generators)
            source.load_state_dict(place.state)
            if not source.samples_done:  # other data begins with the seeds that it was given
                set_states(generators, as_given)
            if place.fingerprint is not None:
                source.continue_after_change(place.fingerprint)
        self._waiting = None

    def end_epoch(self) -> None:
        assert self._data.train is not None
        self._data.train.end_epoch()
        self._data.train.reseed(self._data.seed)
