import copy
import itertools
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kbench.core.intervals import Outcomes
from kbench.core.protocol import load_protocol
from kbench.core.summary import Deviations, ModelRecord, Result, Summary
from kbench.leaderboard.standings import divisions
from kbench.runs.diff import differences
from kbench.runs.scoring import compute_metrics

KEY = ("N2_L4_V16", "acc9")


@pytest.fixture(scope="module")
def protocol(small):
    return load_protocol(small)


def result(protocol, name, right, digest="0" * 64, limit=None, **disclosures):
    outcomes = {KEY: Outcomes(1.0 * (np.arange(100) < right))}
    model, metrics = ModelRecord(name, None, disclosures=disclosures), compute_metrics(protocol, outcomes)
    summary = Summary(protocol.id, protocol.sha256, model, Deviations(limit), {KEY[0]: digest}, metrics, {})
    return Result(name, protocol, summary, outcomes=outcomes)


def test_ties_are_paired_and_not_transitive(protocol):
    [division] = divisions([result(protocol, str(right), right) for right in (50, 54, 58, 20)])
    ranks = {label: (rank.groups, rank.leads) for (label, _), rank in division.ranks.items()}
    # The intervals of 50 and 58 overlap widely, yet all eight discordant samples fall one way.
    assert ranks == {"58": (["a"], True), "54": (["a", "b"], True), "50": (["b"], False), "20": ([], False)}


@given(st.lists(st.integers(40, 60), min_size=2, max_size=7))
def test_two_share_a_letter_exactly_when_their_difference_includes_zero(protocol, scores):
    field = [result(protocol, str(i), right) for i, right in enumerate(scores)]
    [division] = divisions(field)
    for a, b in itertools.combinations(field, 2):
        [gap] = differences([(a.outcomes[KEY], b.outcomes[KEY])], protocol.seed)
        first, second = (set(division.ranks[c.label, KEY].groups) for c in (a, b))
        assert bool(first & second) == (gap.sign == 0)


@pytest.mark.parametrize(("direction", "leaders"), [("higher", ["90"]), ("lower", ["10"]), ("none", [])])
def test_the_protocol_says_which_way_is_better(protocol, direction, leaders):
    document = copy.deepcopy(protocol.document)
    document["metrics"][0]["direction"] = direction
    [division] = divisions([result(replace(protocol, document=document), str(n), n) for n in (10, 90)])
    assert [label for (label, _), rank in division.ranks.items() if rank.leads] == leaders


@pytest.mark.parametrize(
    ("unlike", "labels"),
    [
        ({"tools": True}, ["tools=false", "tools=true"]),
        ({"limit": 100}, ["tools=false", "tools=false, limit=100"]),
        ({"digest": "1" * 64}, ["tools=false, data version 1", "tools=false, data version 2"]),
    ],
)
def test_unlike_results_are_never_ranked_together(protocol, unlike, labels):
    usual = {"tools": False}
    found = divisions([result(protocol, "a", 50, **usual), result(protocol, "b", 50, **usual | unlike)])
    assert [division.label for division in found] == labels
    assert not any(division.ranks for division in found)
