"""What one process gathers in one pass over a set of evaluation data."""

from collections.abc import Mapping
from typing import Any

from ..distributed.comm import Ranks
from ..errors import TrainingError
from .meters import Meters, Value, as_value
from .metric_objects import MetricObjects, is_metric_object
from .outputs import Outputs


class Scores:
    """The means, metric objects and collected values of one pass."""

    def __init__(self) -> None:
        self.weight: float | None = None
        """Of the batch in hand, once its pre-callbacks have let it through."""
        self.objects = MetricObjects()
        self._meters = Meters()
        self._collected: dict[str, Outputs] = {}
        self._to_collect: list[tuple[str, Any]] = []
        self._batches = 0
        self._recorded: list[tuple[str, Value]] | None = None

    def next_batch(self) -> None:
        self._batches += 1

    def begin_step(self) -> None:
        """For a batch or a part of one. What an attempt that failed has left is dropped."""
        self.weight, self._recorded, self._to_collect = None, [], []

    def weigh(self, weight: float) -> None:
        self.weight = weight

    def record(self, name: str, value: Value) -> None:
        if self._recorded is None:
            self._meters.add_recorded(name, value, 0)
        else:
            self._recorded.append((name, value))

    @property
    def is_in_batch(self) -> bool:
        return self._recorded is not None

    def collect(self, name: str, values: Any) -> None:
        self._to_collect.append((name, self._outputs(name).on_host(values)))

    def _outputs(self, name: str) -> Outputs:
        return self._collected.setdefault(name, Outputs(f"collect({name}=...)"))

    def end_step(self, means: Any) -> None:
        """`means` is what `eval_step` returned."""
        recorded, self._recorded = self._recorded or [], None
        for name, values in self._to_collect:
            self._outputs(name).add(self._batches, values)
        if self.weight is None:  # skipped
            return
        if is_metric_object(means):
            means = {type(means).__name__.lower(): means}
        if means is None and self._collected:
            means = {}
        if not isinstance(means, Mapping):
            raise TrainingError(
                f'eval_step() must return a dict such as {{"loss": loss}}, not {means!r}.'
            )
        for name, value in means.items():
            if is_metric_object(value):
                self.objects.add(name, value)
            else:
                self._meters.add(name, as_value(name, value), self.weight)
        for name, value in recorded:
            self._meters.add_recorded(name, value, self.weight)

    def means(self, ranks: Ranks) -> dict[str, float]:
        return self._meters.means(ranks)

    def collected(self, ranks: Ranks) -> dict[str, Any]:
        """The values of all processes, in the data's order."""
        of_ranks = ranks.gather("collected names", list(self._collected) or None)
        names = dict.fromkeys(name for names in of_ranks for name in names or ())
        return {name: self._collected.get(name, Outputs(name)).joined(ranks) for name in names}
