from collections import defaultdict
from statistics import mean

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kbench.core.intervals import wilson
from kbench.suites.keyed import scoring
from kbench.suites.keyed.items import generate
from kbench.suites.keyed.model import SCORE_COLUMNS
from kbench.suites.keyed.protocol import Chunk, Shape


def marks_for(samples, scores, recalled=None):
    columns = dict(zip(SCORE_COLUMNS, scores.T.astype(float), strict=True))
    if recalled is not None:
        columns["recall"] = pa.array([row.tobytes() for row in recalled], pa.binary(recalled.shape[1]))
    return scoring.mark(samples, pa.table(columns), "0" * 64)


@given(n=st.sampled_from([1, 2, 4, 5, 35]), length=st.sampled_from([3, 8, 21]), levels=st.integers(1, 9))
def test_outcomes_and_breakdowns_follow_their_definitions(n, length, levels):
    shape, rng = Shape(n, length, key_space=40), np.random.default_rng([n, length, levels])
    samples = generate(Chunk(shape, levels, "test", 0, 60))
    scores = rng.integers(0, levels, (60, 9))
    recalled = samples.truth() ^ (rng.random((60, length)) < 0.1)
    expected, by_changed, by_age = defaultdict(list), defaultdict(list), defaultdict(list)
    for row, (truth, *negatives) in enumerate(scores.tolist()):
        expected["acc9"].append(1 / (1 + negatives.count(truth)) if truth >= max(negatives) else 0)
        wins, k = [1 if truth > other else 0.5 * (truth == other) for other in negatives], min(4, n - 1)
        for kind, some in {"edit": wins[:4], "other": wins[4 : 4 + k], "fresh": wins[4 + k :]}.items():
            if some:
                expected[f"pairwise_{kind}"].append(mean(some))
        right = (recalled[row] == samples.sequences[row, samples.query[row]]).tolist()
        expected["recall_exact"].append(all(right))
        expected["recall_token"].append(sum(right) / length)
        changed = [min(5, count) for count in samples.num_changed[row, :4].tolist()]
        for count in set(changed):
            by_changed[count].append(mean(win for win, c in zip(wins, changed, strict=False) if c == count))
        width = 3 if n == 35 else 1
        by_age[(n - 1 - int(samples.query[row])) // width * width].append(expected["acc9"][-1])

    marks = marks_for(samples, scores, recalled)
    assert {name: got.values.tolist() for name, got in scoring.outcomes(shape, marks).items()} == expected
    details = scoring.details(shape, marks)
    for name, bins in {"pairwise_edit_by_num_changed": by_changed, "acc9_by_age": by_age}.items():
        assert [part["from"] for part in details[name]] == sorted(bins)
        for part in details[name]:
            values = bins[part["from"]]
            assert (part["value"], part["n"]) == (pytest.approx(mean(values)), len(values))
            assert part["interval"] == pytest.approx(wilson(mean(values), len(values)))


def test_breakdown_intervals_cover_the_truth_when_a_samples_pairs_move_together():
    shape, rng = Shape(2, 8, key_space=2), np.random.default_rng(0)
    samples, covered = generate(Chunk(shape, 0, "test", 0, 200)), 0
    for _ in range(1000):
        scores = np.zeros((200, 9))
        scores[:, 0] = np.where(rng.random(200) < 0.7, 1, -1)
        low, high = scoring.details(shape, marks_for(samples, scores))["pairwise_edit_by_num_changed"][1][
            "interval"
        ]
        covered += low <= 0.7 <= high
    assert covered >= 930
