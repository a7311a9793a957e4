"""The state of a map-style dataset, kept in step with the run's place in the data."""

import copy
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from .combinations import combination_of, datasets_in
from .own_generators import Generators, generators_for_batches, set_states, states_of


class DatasetState:
    """The `state_dict`s and the generators of a dataset and of those that it wraps, as of the
    latest complete update."""

    def __init__(self, dataset: Any, collate_fn: Any) -> None:
        self._dataset, self._collate_fn = dataset, collate_fn
        self.holders = _holders(dataset)
        self._generators = generators_for_batches(dataset, collate_fn)
        self._at_place: dict[str, Any] | None = None
        """Set while the datasets may have moved on from the place."""

    def find_generators(self) -> Generators:
        """Call whenever the dataset may have replaced one, as `set_epoch` often does."""
        self._generators = generators_for_batches(self._dataset, self._collate_fn)
        return self._generators

    def hold(self) -> None:
        """Call before anything that may have to be undone, such as reading a batch."""
        if self._at_place is None and (self.holders or self._generators):
            self._at_place = self._present_state()

    def release(self) -> None:
        """What the datasets have become stands."""
        self._at_place = None

    def restore(self) -> None:
        """Undo whatever has changed them since `hold` or `load_state_dict`."""
        state, self._at_place = self._at_place, None
        if state is not None:
            self._load_holders(state)
            set_states(self.find_generators(), state["dataset_generators"])

    def state_dict(self) -> dict[str, Any]:
        self.find_generators()
        return self._at_place or self._present_state()

    def load_state_dict(self, states: list[Any], generators: dict[str, Any]) -> None:
        """The generators wait for `restore`, since the epoch's order may be drawn from one."""
        self._at_place = {"datasets": states, "dataset_generators": generators}
        self._load_holders(self._at_place)

    def _present_state(self) -> dict[str, Any]:
        return {
            "datasets": [copy.deepcopy(holder.state_dict()) for holder in self.holders],
            "dataset_generators": states_of(self._generators),
        }

    def _load_holders(self, state: dict[str, Any]) -> None:
        for holder, saved in zip(self.holders, state["datasets"], strict=False):
            holder.load_state_dict(copy.deepcopy(saved))


def _holders(dataset: Any) -> list[Any]:
    if all(hasattr(type(dataset), name) for name in ("state_dict", "load_state_dict")):
        return [dataset]
    if combination_of(dataset) is not None:
        return [holder for part in datasets_in(dataset) for holder in _holders(part)]
    if isinstance(dataset, ConcatDataset):
        return [holder for part in dataset.datasets for holder in _holders(part)]
    return _holders(dataset.dataset) if isinstance(dataset, Subset) else []
