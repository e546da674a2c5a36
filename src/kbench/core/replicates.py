"""Intervals over replicates, such as training seeds. docs/intervals.md has the rules."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

METHOD = "seeds"


@dataclass(frozen=True)
class Spread:
    """The replicates' values, and how far their own intervals reach below and above them, on average."""

    values: Sequence[float]
    below: float = 0.0
    above: float = 0.0

    @classmethod
    def of(cls, estimates: Sequence[tuple[float, tuple[float, float]]]) -> "Spread":
        """From each replicate's value and interval."""
        return cls(
            [value for value, _ in estimates],
            statistics.fmean(max(0.0, value - low) for value, (low, _) in estimates),
            statistics.fmean(max(0.0, high - value) for value, (_, high) in estimates),
        )

    @property
    def mean(self) -> float:
        return statistics.fmean(self.values)

    @property
    def interval(self) -> tuple[float, float]:
        # Replicates share their items, so averaging them does not shrink the items' part.
        return widened(self.mean, self.below, self.above, self.values)

    def exceeds(self, other: "Spread") -> bool:
        items = math.hypot(self.below, other.above)
        return widened(self.mean - other.mean, items, items, self.values, other.values)[0] > 0


def widened(value: float, below: float, above: float, *groups: Sequence[float]) -> tuple[float, float]:
    """The 95% interval of a group's mean, or of the difference of two, given its reach over items alone."""
    seeds = _half_width(groups)
    return value - math.hypot(seeds, below), value + math.hypot(seeds, above)


def predicted(value: float, interval: tuple[float, float], values: Sequence[float]) -> tuple[float, float]:
    """Where one more replicate falls, given the interval of the mean of `values`."""
    further = _half_width([values]) * math.sqrt(len(values))
    return value - math.hypot(value - interval[0], further), value + math.hypot(interval[1] - value, further)


def _half_width(groups: Sequence[Sequence[float]]) -> float:
    """Student's for one group, and Welch's for two. A lone value counts as fixed."""
    from scipy.special import stdtrit

    parts = [(statistics.variance(g) / len(g), len(g) - 1) for g in groups if len(g) > 1]
    if not (variance := sum(part for part, _ in parts)):
        return 0.0
    freedom = 1 / sum((part / variance) ** 2 / own for part, own in parts)
    return float(stdtrit(freedom, 0.975)) * math.sqrt(variance)
