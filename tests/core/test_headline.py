import math
from itertools import pairwise

import numpy as np
import pytest

from kbench.core.figures import Point
from kbench.core.headline import crossing
from kbench.core.intervals import wilson

GRID = [2**i for i in range(11)]


def capacity(values, half=0.01):
    return crossing("items", "c", "C", [Point(2**i, v, (v - half, v + half)) for i, v in enumerate(values)])


@pytest.mark.parametrize(
    ("values", "text"),
    [
        ([1, 0.75, 0.25], "2.83 [2.80, 2.86]"),
        ([0.9, 0.3, 0.9, 0.1], "1.59 [1.57, 1.60]"),
        ([0.9, 0.8, 0.7], "≥ 4 (0.700 there)"),
        ([0.9, 0.8, 0.505], "≥ 4 [3.95, ≥ 4]"),
        ([0.3, 0.9, 0.9], "< 1 (0.300 there)"),
        ([0.495, 0.2, 0.1], "< 1 [< 1, 1.01]"),
    ],
)
def test_a_capacity_is_the_first_crossing_in_the_logarithm(values, text):
    assert str(capacity(values)) == text


def test_a_curve_that_never_drops_ranks_by_its_last_value_and_one_that_starts_below_ranks_last():
    curves = [[1, 1, 0.9], [1, 1, 0.6], [1, 1, 0.4], [0.55, 0, 0], [0.45, 1, 1]]
    ranked = [capacity(curve) for curve in curves]
    assert all(a.rank_key > b.rank_key for a, b in pairwise(ranked))
    for i, headline in enumerate(ranked):
        assert [headline.beats(other) for other in ranked] == [i < j for j in range(5)]
    assert not capacity([1, 1, 0.91]).beats(capacity([1, 1, 0.9]))
    assert ranked[0].to_json()["interval"] == [4, None]


def true_capacity(values):
    drop = next((i for i, value in enumerate(values) if value < 0.5), None)
    if not drop:
        return math.inf if drop is None else 0
    return 2 ** (drop - 1 + (values[drop - 1] - 0.5) / (values[drop - 1] - values[drop]))


@pytest.mark.parametrize("samples", [200, 10_000])
@pytest.mark.parametrize(
    "truth",
    [
        pytest.param([min(1, 95 / n) for n in GRID], id="window of 4096 bits"),
        pytest.param([min(1, 64 / n) for n in GRID], id="on a grid point"),
        pytest.param([1 / (1 + (n / 40) ** 0.3) for n in GRID], id="shallow"),
        pytest.param([0.9, *[0.501] * 8, 0.2, 0.1], id="flat just above"),
        pytest.param([0.9, *[0.499] * 10], id="flat just below"),
        pytest.param([*[0.9] * 10, 0.501], id="never drops"),
        pytest.param([0.499, *[0.1] * 10], id="starts below"),
    ],
)
def test_the_interval_covers_the_true_capacity_93_times_in_100(truth, samples):
    expected, covered = true_capacity(truth), 0
    for means in (np.random.default_rng(0).binomial(samples, truth, (1000, 11)) / samples).tolist():
        curve = [Point(n, mean, wilson(mean, samples)) for n, mean in zip(GRID, means, strict=True)]
        low, high = crossing("items", "c", "C", curve).interval
        covered += low <= expected <= high
    assert covered >= 930
