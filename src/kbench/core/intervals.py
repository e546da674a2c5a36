"""95% intervals. Stored ones must recompute for ever, so docs/intervals.md fixes every step."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from kbench.core import seeds

Z = 1.959963984540054
RESAMPLES = 2000
TAIL = 50
MIN_DIFFERING = 30
_BLOCK_CELLS = 2**20
_MAX_KEPT_UNITS = 20_000


@dataclass(frozen=True, eq=False)
class Outcomes:
    """One metric's outcomes: `values` float64[samples] in [0, 1], and `clusters` int[samples].

    The cluster is the unit that is resampled. Without clusters, each sample is its own.
    """

    values: np.ndarray
    clusters: np.ndarray | None = None

    @functools.cached_property
    def units(self) -> tuple[np.ndarray, np.ndarray]:
        """Each unit's sum and size, float64[units], in rising order of cluster."""
        if self.clusters is None:
            return np.asarray(self.values, np.float64), np.ones(len(self.values))
        _, index = np.unique(self.clusters, return_inverse=True)
        return np.bincount(index, self.values), np.bincount(index).astype(np.float64)

    @functools.cached_property
    def mean(self) -> float:
        return math.fsum(np.asarray(self.values, np.float64).tolist()) / len(self.values)

    @functools.cached_property
    def differing(self) -> int:
        """How many units differ from the commonest value."""
        sums, sizes = self.units
        return len(sums) - int(np.unique(sums / sizes, return_counts=True)[1].max())


@dataclass(frozen=True)
class Estimate:
    value: float
    interval: tuple[float, float]
    method: str
    n: int


def wilson(mean: float, n: int) -> tuple[float, float]:
    centre = 2 * n * mean + Z * Z
    half = Z * math.sqrt(Z * Z + 4 * n * mean * (1 - mean))
    scale = 2 * (n + Z * Z)
    return (0.0 if mean == 0 else (centre - half) / scale, 1.0 if mean == 1 else (centre + half) / scale)


def is_resampled(outcomes: Outcomes, method: str) -> bool:
    return method == "bootstrap-fixed" or (method == "bootstrap" and outcomes.differing >= MIN_DIFFERING)


def estimate(metrics: Sequence[tuple[Outcomes, str]], seed: int) -> list[Estimate]:
    """Estimate each metric by its pinned method: `wilson`, `bootstrap` or `bootstrap-fixed`."""
    resampled = [i for i, metric in enumerate(metrics) if is_resampled(*metric)]
    ends = dict(zip(resampled, bootstrap([metrics[i][0] for i in resampled], seed), strict=True))
    estimates = []
    for i, (outcomes, _) in enumerate(metrics):
        mean, n = outcomes.mean, len(outcomes.units[0])
        interval, method = (ends[i], "bootstrap") if i in ends else (wilson(mean, n), "wilson")
        estimates.append(Estimate(mean, interval, method, n))
    return estimates


def bootstrap(columns: Sequence[Outcomes], seed: int) -> list[tuple[float, float]]:
    """Percentile intervals of the means. Values may lie in [-1, 1], as paired differences do."""
    by_size = defaultdict(list)
    for i, outcomes in enumerate(columns):
        by_size[len(outcomes.units[0])].append(i)
    ends = {}
    for n, members in by_size.items():
        means = np.sort(_resampled_means([columns[i] for i in members], n, seed), axis=0)
        for column, i in enumerate(members):
            ends[i] = (float(means[TAIL - 1, column]), float(means[-TAIL, column]))
    return [ends[i] for i in range(len(columns))]


def _resampled_means(columns: Sequence[Outcomes], n: int, seed: int) -> np.ndarray:
    """float64[RESAMPLES, columns]."""
    # On this grid every partial sum is a whole number below 2⁵³. The product is then exact, so it is the
    # same for any BLAS, thread count or choice of neighbouring columns.
    sums, sizes = zip(*(outcomes.units for outcomes in columns), strict=True)
    scales = np.array([2.0 ** (52 - (n * int(size.max())).bit_length()) for size in sizes])
    uneven = [i for i, size in enumerate(sizes) if size.min() < size.max()]
    matrix = np.array(
        [*(np.rint(s * k) for s, k in zip(sums, scales, strict=True)), *(sizes[i] for i in uneven)]
    )
    totals = np.concatenate([block.astype(np.float64) @ matrix.T for block in draw_resamples(n, seed)])
    drawn = np.tile([size.sum() for size in sizes], (RESAMPLES, 1))
    drawn[:, uneven] = totals[:, len(columns) :]
    return np.asarray(totals[:, : len(columns)] / scales / drawn)


def draw_resamples(n: int, seed: int) -> Iterable[np.ndarray]:
    """`_counts`, kept for the next call unless they are large."""
    return _kept_counts(n, seed) if n <= _MAX_KEPT_UNITS else _counts(n, seed)


def _counts(n: int, seed: int) -> Iterator[np.ndarray]:
    """How often each resample draws each unit: blocks of uint8[resamples, n]."""
    bits = seeds.stream(seed, "bootstrap", n)
    rows = max(16, _BLOCK_CELLS // n)
    for start in range(0, RESAMPLES, rows):
        block = np.empty((min(rows, RESAMPLES - start), n), np.uint8)
        for row in block:
            row[:] = np.bincount(seeds.below(bits, n, n), minlength=n)
        yield block


@functools.lru_cache(maxsize=4)
def _kept_counts(n: int, seed: int) -> list[np.ndarray]:
    return list(_counts(n, seed))
