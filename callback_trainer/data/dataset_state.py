"""The `state_dict` of a map-style dataset, kept in step with the run's place in the data."""

import copy
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from .combinations import combination_of, datasets_in


class DatasetState:
    """The states of a dataset and of those that it wraps, as of the latest complete update."""

    def __init__(self, dataset: Any) -> None:
        self.holders = _holders(dataset)
        self._at_place: list[Any] | None = None
        """Set while the datasets may have moved on from the place."""

    def hold(self) -> None:
        """Call before anything that may have to be undone, such as reading a batch."""
        if self.holders and self._at_place is None:
            self._at_place = self.state_dict()

    def release(self) -> None:
        """What the datasets have become stands."""
        self._at_place = None

    def restore(self) -> None:
        """Undo whatever has changed them since `hold` or `load_state_dict`."""
        states, self._at_place = self._at_place, None
        for holder, state in zip(self.holders, states or [], strict=False):
            holder.load_state_dict(copy.deepcopy(state))

    def state_dict(self) -> list[Any]:
        return self._at_place or [copy.deepcopy(holder.state_dict()) for holder in self.holders]

    def load_state_dict(self, states: list[Any]) -> None:
        self._at_place = states
        self.restore()
        self._at_place = states or None


def _holders(dataset: Any) -> list[Any]:
    if all(hasattr(type(dataset), name) for name in ("state_dict", "load_state_dict")):
        return [dataset]
    if combination_of(dataset) is not None:
        return [holder for part in datasets_in(dataset) for holder in _holders(part)]
    if isinstance(dataset, ConcatDataset):
        return [holder for part in dataset.datasets for holder in _holders(part)]
    return _holders(dataset.dataset) if isinstance(dataset, Subset) else []
