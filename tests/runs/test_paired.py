import math
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kbench.core.intervals import Outcomes, Z, bootstrap
from kbench.runs.diff import differences, signs


def discordant(n, better, worse):
    a, b = np.zeros(n), np.zeros(n)
    b[:better], a[better : better + worse] = 1, 1
    return Outcomes(a), Outcomes(b)


def plain_interval(a, b, clusters, seed):
    """The rule as docs/checking.md gives it, for outcomes that are exact fractions."""
    gaps = [y - x for x, y in zip(a, b, strict=True)]
    units = [[g for g, c in zip(gaps, clusters, strict=True) if c == u] for u in sorted(set(clusters))]
    means, n = [sum(unit) / len(unit) for unit in units], len(units)
    if n - max(Counter(means).values()) >= 30:
        return bootstrap([Outcomes(np.array(gaps, float), np.array(clusters))], seed)[0]
    size = Fraction(len(gaps), n)
    pairs = [(sum(unit) / size, len(unit) / size) for unit in units] + [(1, 1), (-1, 1)]
    centre = sum(s for s, _ in pairs) / (n + 2)
    half = Z * math.sqrt(sum((s - centre * w) ** 2 for s, w in pairs)) / (n + 2)
    low, high = max(-1, centre - half), min(1, centre + half)
    return (min(low, 0), max(high, 0)) if sum(mean != 0 for mean in means) < 6 else (low, high)


@st.composite
def rivals(draw):
    """Two models' outcomes in ninths, and the samples' clusters."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    n, changed = draw(st.sampled_from([1, 5, 40, 150])), draw(st.sampled_from([0, 0.03, 0.2, 0.3, 1]))
    a = rng.integers(0, 10, n)
    b = np.where(rng.random(n) < changed, rng.integers(draw(st.integers(0, 7)), 10, n), a)
    return a, b, rng.integers(0, n, n) if draw(st.booleans()) else None


@given(rivals())
def test_intervals_follow_the_documented_rule(case):
    a, b, clusters = case
    [found] = differences([(Outcomes(a / 9, clusters), Outcomes(b / 9, clusters))], seed=3)
    exact = [[Fraction(int(x), 9) for x in side] for side in (a, b)]
    units = list(range(len(a)) if clusters is None else clusters)
    assert found.interval == pytest.approx(plain_interval(*exact, units, seed=3), abs=1e-9)
    assert found.value == pytest.approx((b - a).mean() / 9, abs=1e-9)


@given(st.lists(rivals(), min_size=1, max_size=4))
def test_the_leaderboards_shortcut_gives_the_verdicts_of_diff_either_way_round(cases):
    pairs = [(Outcomes(a / 9, clusters), Outcomes(b / 9, clusters)) for a, b, clusters in cases]
    verdicts = [found.sign for found in differences(pairs, seed=3)]
    assert signs(pairs, seed=3) == verdicts
    assert signs([pair[::-1] for pair in pairs], seed=3) == [-verdict for verdict in verdicts]


@pytest.mark.parametrize("n", [6, 64, 10_000])
def test_it_takes_six_discordant_samples_to_exclude_zero_as_in_the_sign_test(n):
    found = differences([discordant(n, better, 0) for better in range(7)], seed=1)
    assert [difference.sign for difference in found] == [0, 0, 0, 0, 0, 0, 1]
    assert [difference.discordant for difference in found] == list(range(7))


def test_equal_outcomes_do_not_give_an_interval_of_no_width():
    [found] = differences([discordant(64, 0, 0)], seed=1)
    assert found.interval == pytest.approx((-0.042, 0.042), abs=1e-3)


def test_rounding_noise_is_not_a_difference():
    values = np.random.default_rng(0).random(500) / 2
    [found] = differences([(Outcomes(values), Outcomes(values * (1 + 1e-15)))], seed=1)
    assert (found.sign, found.discordant) == (0, 0)


def test_samples_of_one_cluster_count_once():
    a, b = discordant(100, 20, 0)
    clusters = np.arange(100) // 10
    apart, together = differences([(a, b), (Outcomes(a.values, clusters), Outcomes(b.values, clusters))], 1)
    assert (apart.sign, together.sign, together.n) == (1, 0, 10)


@pytest.mark.parametrize(
    ("n", "better", "worse"), [(64, 0.03, 0.03), (300, 0.01, 0.0), (300, 0.06, 0.04), (300, 0.25, 0.25)]
)
def test_intervals_cover_the_true_difference_at_least_93_percent_of_the_time(n, better, worse):
    draws = np.random.default_rng(n).random((1000, n))
    pairs = [(Outcomes(1.0 * (row > 1 - worse)), Outcomes(1.0 * (row < better))) for row in draws]
    covered = [d.interval[0] <= better - worse <= d.interval[1] for d in differences(pairs, seed=1)]
    assert np.mean(covered) >= 0.93
