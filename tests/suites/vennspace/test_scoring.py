import itertools
import math
from fractions import Fraction
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kbench
from kbench.core.protocol import load_protocol
from kbench.core.suite import Job
from kbench.suites.vennspace import items, scoring
from kbench.suites.vennspace.baselines import Lexical


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def plain_outcomes(loaded, embed):
    """The five metrics and the p-values as docs/vennspace.md defines them, for vectors that never tie."""

    def read(split):
        vectors = unit(unit(embed(split.texts)).astype(np.float16).astype(np.float32)).astype(np.float64)
        return [dict(zip(split.rows.tolist(), part, strict=True)) for part in (vectors, split.labels)]

    (train, train_label), (test, test_label), drawn = *map(read, loaded.corpus.splits.values()), loaded.trials
    references = np.array([train[row] for row in drawn["references"]])
    found = {
        "nearest_reference": [
            train_label[drawn["references"][(references @ test[row]).argmax()]] == test_label[row]
            for row in drawn["queries"]
        ]
    }
    for rows in drawn["small"]:
        x, labels = np.array([train[row] for row in rows]), [train_label[row] for row in rows]
        distances = [((x[i] - np.delete(x, i, axis=0).mean(axis=0)) ** 2).sum() for i in range(8)]
        found.setdefault("membership_7plus1", []).append(labels.count(labels[np.argmax(distances)]) == 1)
    for rows in drawn["large"]:
        x = np.array([train[row] for row in rows])
        fifth = [np.sort(((np.delete(x, i, axis=0) - x[i]) ** 2).sum(axis=1))[4] for i in range(200)]
        found.setdefault("membership_190plus10", []).append((np.argsort(fifth)[-10:] >= 190).mean())
    for name, kind in ("null_alarm", "shift_null"), ("shift_detection", "shift_shifted"):
        for rows, signs in zip(drawn[kind], drawn["signs"], strict=True):
            x, w = np.array([test[row] for row in rows]), np.repeat([1 / 48, -1 / 48], 48)
            kernel = np.exp(-((x[:, None] - x) ** 2).sum(axis=2) / 2)
            reached = sum(v @ kernel @ v >= w @ kernel @ w - 1e-12 for v in np.where(signs, 1 / 48, -1 / 48))
            found.setdefault(name, []).append((1 + reached) / 200)
    return found


class Noisy:
    def __init__(self, seed, scale):
        self.seed, self.scale = seed, scale

    def embed(self, texts):
        rows = [np.random.default_rng([self.seed, *text.encode()[:14]]).normal(size=12) for text in texts]
        return rows + self.scale * np.eye(12)[[int(text.split()[0][1:]) for text in texts]]


@settings(max_examples=4)
@given(seed=st.integers(0, 1000), scale=st.sampled_from([2.5, 4.0]))
def test_the_scores_are_those_of_the_plain_definitions(mine, tmp_path_factory, seed, scale):
    protocol, model, folder = load_protocol(mine), Noisy(seed, scale), tmp_path_factory.mktemp("run")
    summary = kbench.run(mine, model, output=folder, cache=False)
    plain = plain_outcomes(items.load(Job(protocol, "tickets", protocol.seed)), model.embed)
    for metric, column in zip(
        summary["metrics"], ["credit", "credit", "recall", "p_value", "p_value"], strict=True
    ):
        expected = np.array(plain[metric["name"]], float)
        stored = pq.read_table(Path(folder, "tables", "tickets", f"{metric['name']}.parquet"))
        assert stored[column].to_pylist() == expected.tolist()
        assert metric["value"] == pytest.approx(
            np.mean(expected <= 0.05 if column == "p_value" else expected)
        )


def values(mine, embed):
    model = type("Model", (), {"embed": staticmethod(embed)})()
    return [metric["value"] for metric in kbench.run(mine, model)["metrics"]]


@pytest.mark.parametrize("vector", [[1.0], np.linspace(-1, 3, 385)])
def test_one_vector_for_every_text_scores_chance(mine, vector):
    assert values(mine, lambda texts: [vector] * len(texts)) == pytest.approx([1 / 12, 1 / 8, 1 / 20, 0, 0])


def test_vectors_all_at_right_angles_score_chance(mine):
    axes = itertools.count()
    found = values(mine, lambda texts: np.eye(792)[[next(axes) for _ in texts]])
    assert found == pytest.approx([1 / 12, 1 / 8, 1 / 20, 0, 0])


def test_a_vector_for_each_label_is_perfect(mine):
    found = values(mine, lambda texts: np.eye(12)[[int(text.split()[0][1:]) for text in texts]])
    assert found == [1, 1, 1, 0, 1]


@settings(max_examples=15)
@given(st.integers(0, 2**32), st.integers(1, 400))
def test_dot_products_are_exact_so_no_order_of_adding_can_break_a_tie(seed, dimensions):
    rng = np.random.default_rng(seed)
    x = unit(rng.normal(size=(3, dimensions)) ** 5).astype(np.float16).astype(np.float64)
    dots = [[float(sum(Fraction(p) * Fraction(q) for p, q in zip(a, b, strict=True))) for b in x] for a in x]
    exact = [[dots[i][j] / math.sqrt(dots[i][i] * dots[j][j]) for j in range(3)] for i in range(3)]
    shuffled = x[:, rng.permutation(dimensions)]
    assert scoring.cosines(x, x).tolist() == scoring.cosines(shuffled, shuffled.copy()).tolist() == exact


def test_rows_tied_at_the_tenth_place_share_what_places_are_left():
    x = np.eye(21)[[0] * 180 + list(range(1, 21))]
    x[180:196, 0] = 1  # Sixteen rows lean towards the crowd, and four do not.
    shares = scoring.flagged(scoring.cosines(x, x))
    assert shares.tolist() == [0] * 180 + [6 / 16] * 16 + [1] * 4


def test_the_lexical_baseline_counts_each_texts_own_character_ngrams():
    vectors = Lexical(65_536).embed(["abab", " ABAB ", "a", "😀 x"])
    assert np.rint((vectors**2).sum(axis=1)).tolist() == [4 + 3 + 2, 9, 1, 3 + 2 + 1]
    assert np.array_equal(vectors[0], vectors[1])
    assert np.array_equal(vectors[3], Lexical(65_536).embed(["😀 x"])[0])
    assert vectors[0] @ vectors[3] == 0
