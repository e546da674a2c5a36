import math
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kbench.suites.keyed import baselines
from kbench.suites.keyed.baselines import Bloom, Checksum, Constant, Delta, Exact, Hebbian, Window
from kbench.suites.keyed.suite import KeyedSuite


def test_constant_scores_give_one_ninth_and_one_half(means):
    halves = dict.fromkeys(["pairwise_edit", "pairwise_other", "pairwise_fresh"], 0.5)
    assert means(Constant(), 2, 8) == pytest.approx({"acc9": 1 / 9, **halves}, abs=1e-15)


@pytest.mark.parametrize(
    ("n", "length", "vocabulary", "key_space"),
    [(1, 1, 16, 2048), (8, 1, 16, 8), (3, 5, 3, 5000), (40, 9, 256, 300)],
)
def test_exact_is_always_right(means, n, length, vocabulary, key_space):
    assert set(means(Exact(), n, length, vocabulary=vocabulary, key_space=key_space).values()) == {1}


@pytest.mark.parametrize(("n", "length", "bits"), [(128, 8, 4096), (8, 256, 4096), (8, 1, 48), (8, 64, 264)])
def test_window_follows_its_closed_form(evaluate, n, length, bits):
    _, scores = evaluate(Window(bits), n, length, test=4000)
    got = {name: outcomes.mean for name, outcomes in scores.outcomes.items()}
    k = bits // (11 + 4 * length)
    p = 2 * got["pairwise_edit"] - 1  # The share of these queries that fall in the window.
    assert p == pytest.approx(k / n, abs=3.5 * math.sqrt(k / n * (1 - k / n) / 4000))
    assert (got["acc9"], got["pairwise_other"]) == pytest.approx((p + (1 - p) / 9, (1 + p) / 2))
    assert scores.details["state_bits"] == 8 * math.ceil(k * (11 + 4 * length) / 8) <= bits
    for part in scores.details["acc9_by_age"]:
        if not part["from"] < k <= part["to"]:
            assert part["value"] == (1 if part["to"] < k else 1 / 9)


@pytest.mark.parametrize(
    ("n", "bits", "option", "hashes"), [(256, 1024, None, 3), (64, 512, 1, 1), (256, 1024, 6, 6)]
)
def test_bloom_follows_its_closed_form(evaluate, n, bits, option, hashes):
    _, scores = evaluate(Bloom(bits, option), n, 8, test=5000)
    false = (1 - math.exp(-hashes * n / bits)) ** hashes
    acc9 = scores.outcomes["acc9"]
    assert acc9.mean == pytest.approx(
        (1 - (1 - false) ** 9) / (9 * false), abs=3.5 * acc9.values.std() / 5000**0.5
    )
    assert scores.outcomes["pairwise_other"].mean == pytest.approx(1 - false / 2, abs=0.005)
    assert scores.details["state_bits"] == bits
    assert "recall_exact" not in scores.outcomes


def test_a_checksum_takes_its_key_and_its_bits(evaluate):
    assert [evaluate(Checksum(bits), 8, 8)[1].details["state_bits"] for bits in (4, 8)] == [8 * 15, 8 * 19]


def test_hebbian_is_flat_in_age_and_delta_favours_the_newest(evaluate):
    hebbian, delta = (evaluate(m(), 64, 8, test=4000)[1].details["acc9_by_age"] for m in (Hebbian, Delta))
    newer, older = (np.mean([part["value"] for part in half]) for half in (hebbian[:8], hebbian[8:]))
    assert newer == pytest.approx(older, abs=3 / 4000**0.5)  # Three standard errors, at most.
    assert delta[0]["interval"][0] > newer > delta[-1]["interval"][1]


@given(
    n=st.integers(1, 12),
    length=st.integers(1, 20),
    vocabulary=st.sampled_from([2, 3, 16, 16, 17, 128, 256]),
    key_space=st.sampled_from([12, 256, 257, 2048, 2**16]),
    budget=st.integers(0, 60),
)
def test_window_is_a_dictionary_of_the_newest_pairs(n, length, vocabulary, key_space, budget):
    rng = np.random.default_rng([n, length, budget])
    # Keys that share their low byte are the hard case.
    pool = np.flatnonzero(np.arange(key_space) % 256 < 12)
    keys = np.array([rng.choice(pool, n, replace=False) for _ in range(30)], np.uint16)
    sequences = rng.integers(0, vocabulary, (30, n, length), np.uint8)
    model = Window(8 * budget)
    model.prepare(SimpleNamespace(n_items=n, length=length, vocabulary=vocabulary, key_space=key_space))
    state = model.write(keys, sequences)
    assert sum(part.nbytes for part in state) <= 30 * budget
    k = 8 * budget // (max(8, math.ceil(math.log2(key_space))) + length * math.ceil(math.log2(vocabulary)))
    for slot in range(n):
        kept, truth = slot >= n - k, sequences[:, slot].copy()
        np.testing.assert_array_equal(model.recall(state, keys[:, slot]), truth * kept)
        assert set(model.score(state, keys[:, slot], truth)) == {kept}
        truth[np.arange(30), rng.integers(0, length, 30)] ^= 1
        assert not model.score(state, keys[:, slot], truth).any()


@pytest.mark.parametrize("model", [Hebbian, Delta])
@pytest.mark.parametrize(("n", "length", "dim"), [(1, 1, 1), (37, 3, 7), (600, 8, 32), (600, 2, 256)])
def test_the_matrices_are_their_rules_in_whole_numbers(model, n, length, dim):
    rng = np.random.default_rng(n)
    keys = rng.permutation(2048)[:n].astype(np.uint16)
    sequences = rng.integers(0, 16, (n, length), np.uint8)
    codes = baselines._key_codes(2048, dim)[keys].astype(np.int64)
    values = (sequences[..., None].astype(np.int64) >> np.arange(4) & 1).reshape(n, -1) * 2 - 1
    matrix = np.zeros((dim, 4 * length), np.int64)
    for code, value in zip(codes, values, strict=True):
        error = 64 * value - np.rint(code @ matrix / dim).astype(np.int64)
        matrix += np.outer(code, value if model is Hebbian else error)
    memory = model(dim)
    state = memory.write(keys[None], sequences[None])
    np.testing.assert_array_equal(state[0], matrix)
    score = memory.score(state, keys[-1:], sequences[:1])
    assert score[0] == codes[-1] @ matrix @ values[0]
    read = (codes[-1] @ matrix > 0).reshape(length, 4) @ 2 ** np.arange(4)
    np.testing.assert_array_equal(memory.recall(state, keys[-1:])[0], read)


@pytest.mark.parametrize("name", KeyedSuite.models)
def test_no_result_depends_on_the_batch_size(evaluate, name):
    (outputs, scores), *others = (
        evaluate(KeyedSuite.models[name](), 100, 9, batch, test=45) for batch in (None, 1, 7)
    )
    for other_outputs, other in others:
        assert other_outputs == outputs
        assert other.details == scores.details


@pytest.mark.parametrize(
    ("model", "option", "cause"),
    [
        ("window", "bits=100", "bits must be a multiple of 8"),
        ("window", "bits=-8", "not -8"),
        ("window", "bits=lots", "not 'lots'"),
        ("checksum", "bits_per_key=16", "from 4 to 8"),
        ("bloom", "bits=0", "from 8 to"),
        ("bloom", "hashes=true", "not True"),
        ("delta", "dim=1000", "from 1 to 256"),
    ],
)
def test_a_bad_option_is_named(cli, model, option, cause):
    assert cause in cli("run", "--protocol", "keyed-v1", "--model", model, "-O", option, status=2).stderr
