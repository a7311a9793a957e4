"""torchmetrics' objects, which `eval_step` updates and returns: computed once, then reset."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from ..distributed.comm import Ranks
from ..errors import TrainingError


def is_metric_object(value: Any) -> bool:
    return all(hasattr(type(value), method) for method in ("update", "compute", "reset"))


class MetricObjects:
    """The metric objects of one pass over a set."""

    def __init__(self) -> None:
        self._objects: dict[str, Any] = {}
        self._in_use: set[int] = set()

    def note_those_in_use(self, holders: Iterable[Any]) -> None:
        """Before the first batch: metrics within these modules that have seen other data."""
        for holder in holders:
            for module in holder.modules() if isinstance(holder, nn.Module) else ():
                if is_metric_object(module) and getattr(module, "update_called", False):
                    self._in_use.add(id(module))

    def add(self, name: str, metric: Any) -> None:
        if not self._in_use.isdisjoint(map(id, _members_of(name, metric).values())):
            raise TrainingError(
                f"The metric {name!r} had been updated before this evaluation, so its value would "
                "include other data. Use one object for training and another in eval_step()."
            )
        if self._objects.setdefault(name, metric) is not metric:
            raise TrainingError(
                f"eval_step() returned a new metric object for {name!r}, which has seen one batch "
                "only. Make it once, in __init__, and update and return that one."
            )

    def compute(self, ranks: Ranks) -> dict[str, Any]:
        """Over all processes."""
        own = self._members()
        of_ranks = ranks.gather("metric objects", list(own) or None)
        values: dict[str, Any] = {}
        for name in dict.fromkeys(name for names in of_ranks for name in names or ()):
            everyone_has_it = all(name in (names or ()) for names in of_ranks)
            everyone_counts = everyone_has_it and ranks.ranks_per_batch == 1
            if ranks.size == 1:
                value = own[name].compute()
            elif everyone_counts and getattr(own[name], "sync_on_compute", False):
                value = own[name].compute()  # it joins the processes' states itself
            else:
                value = _merged(name, own.get(name), ranks).compute()
            if isinstance(value, Mapping):
                values |= {f"{name}_{key}": item for key, item in value.items()}
            else:
                values[name] = value
        return values

    def _members(self) -> dict[str, Any]:
        members: dict[str, Any] = {}
        for name, metric in self._objects.items():
            more = _members_of(name, metric)
            if twice := sorted(members.keys() & more.keys()):
                raise TrainingError(
                    f"eval_step() returned two metrics named {twice[0]!r}. Give each "
                    "MetricCollection a prefix of its own."
                )
            members |= more
        return members

    def reset(self) -> None:
        for metric in self._objects.values():
            metric.reset()


def _members_of(name: str, metric: Any) -> dict[str, Any]:
    """A `MetricCollection`'s members keep their own names."""
    return dict(metric.items()) if hasattr(metric, "items") else {name: metric}


def _merged(name: str, metric: Any, ranks: Ranks) -> Any:
    """One object with every process's state, where its own way to join them would hang."""
    copies = ranks.gather(
        "a metric object", copy.deepcopy(metric if ranks.speaks_for_data else None)
    )
    merged, *others = [each.cpu() for each in copies if each is not None]
    try:
        for parts in zip(merged.modules(), *(other.modules() for other in others), strict=True):
            if hasattr(parts[0], "merge_state"):
                parts[0].distributed_available_fn = lambda: False
                for other in parts[1:]:
                    parts[0].merge_state(other)
    except RuntimeError as error:
        raise TrainingError(
            f"The metric {name!r} cannot be joined over the processes, of which some had no batch. "
            "Lower eval_batch_size, or use self.collect() and compute_metrics()."
        ) from error
    return merged
