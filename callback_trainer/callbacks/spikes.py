"""Telling a spike in the loss from its ordinary noise."""

import dataclasses
import itertools
import math
import statistics

_FEWEST = 5
_RECENT = 40
_REMEMBERED = 400
_LATEST = 10


@dataclasses.dataclass
class LossLevel:
    """What the ordinary losses of a run have been like."""

    first: list[float] = dataclasses.field(default_factory=list)
    recent: list[float] = dataclasses.field(default_factory=list)
    jumps: list[float] = dataclasses.field(default_factory=list)
    """How far each loss was above the recent median."""

    def add(self, loss: float) -> None:
        self.first = [*self.first, loss][:_FEWEST]
        self.recent = [*self.recent, loss][-_RECENT:]
        self.jumps = [*self.jumps, loss - self.level()][-_REMEMBERED:]

    def level(self) -> float:
        """It follows a falling loss quickly, and a rising one slowly."""
        return min(statistics.median(self.recent), statistics.median(self.recent[-_LATEST:]))

    def limit(self, threshold: float) -> float:
        """The loss that lies `threshold` times the usual spread above the level."""
        if len(self.recent) < _FEWEST:
            return math.inf
        # From one loss to the next, so that a steady fall does not pass for noise.
        changes = [abs(b - a) for a, b in itertools.pairwise(self.recent)]
        noise = statistics.quantiles(changes, n=4, method="inclusive")[-1]
        spreads = (
            # A few values understate how far the noise can reach.
            noise * (1.5 + (2 * _FEWEST / len(self.recent)) ** 2),
            # Small batches jump at each hard example. The latest jumps may be a spike's beginning.
            0.3 * max(self.jumps[:-_LATEST], default=0.0),
            # A loss that has settled has next to no noise, so that any ripple would count.
            0.02 * (statistics.median(self.first) - self.level()),
            1e-3 * abs(self.level()) + 1e-6,
        )
        return self.level() + threshold * max(spreads)
