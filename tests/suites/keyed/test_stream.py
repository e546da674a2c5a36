"""The fast generator against the recipe of docs/keyed.md, written plainly."""

import numpy as np
import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from kbench.suites.keyed import draws
from kbench.suites.keyed.items import Samples, generate
from kbench.suites.keyed.protocol import Chunk, Shape


def plain(n, length, v, key_space, seed, split, index, m):
    rng = np.random.default_rng([seed, n, length, v, key_space, split, index])
    keys = np.argsort(rng.random((m, key_space)))[:, :n]
    sequences = rng.integers(0, v, (m, n, length), np.uint8)
    redraw = v**length < 2**64

    def stored(row):
        return {sequence.tobytes() for sequence in sequences[row]}

    while redraw and (rows := [row for row in range(m) if len(stored(row)) < n]):
        sequences[rows] = rng.integers(0, v, (len(rows), n, length), np.uint8)
    query = rng.integers(0, n, m)
    fields = [keys.astype(np.uint16), sequences, query.astype(np.uint16)]
    if split == 0:
        return fields

    truth = sequences[np.arange(m), query][:, None]
    changed = rng.random((m, 4, length), np.float32) < np.float32(1 / (length - 1) if length > 1 else 0)
    changed |= rng.integers(0, length, (m, 4))[..., None] == np.arange(length)
    added = rng.integers(1, v, (m, 4, length), np.uint8)
    edits = (truth.astype(int) + changed * added) % v
    k, order = min(4, n - 1), np.argsort(rng.random((m, n)))
    others = [sequences[row, order[row][order[row] != query[row]][:k]] for row in range(m)]
    fresh = rng.integers(0, v, (m, 4 - k, length), np.uint8)
    while redraw and (rows := [row for row in range(m) if stored(row) & {s.tobytes() for s in fresh[row]}]):
        fresh[rows] = rng.integers(0, v, (len(rows), 4 - k, length), np.uint8)
    candidates = np.concatenate([edits, others, fresh], axis=1).astype(np.uint8)
    return [*fields, candidates, (candidates != truth).sum(-1).astype(np.uint16)]


@settings(max_examples=200)
@given(
    n=st.integers(1, 9) | st.sampled_from([33, 70, 300]),
    length=st.integers(1, 18) | st.sampled_from([40, 63, 64, 301]),
    v=st.sampled_from([2, 3, 4, 16, 16, 17, 100, 129, 256]),
    key_space=st.integers(1, 80) | st.sampled_from([300, 2048, 2049, 4096, 5000]),
    seed=st.integers(0, 2**53 - 1),
    split=st.integers(0, 2),
    index=st.integers(0, 3),
    m=st.integers(1, 41),
)
@example(n=8, length=1, v=16, key_space=8, seed=1, split=2, index=0, m=33)
@example(n=70, length=16, v=2, key_space=70, seed=1, split=2, index=0, m=99)
@example(n=300, length=8, v=4, key_space=300, seed=1, split=2, index=0, m=9)
@example(n=3, length=1023, v=16, key_space=2**16, seed=1, split=2, index=0, m=131)
@example(n=5, length=1023, v=129, key_space=11, seed=1, split=1, index=0, m=131)
def test_any_variant_has_the_samples_of_the_plain_recipe(n, length, v, key_space, seed, split, index, m):
    assume(n <= key_space and n * n <= 4 * v**length and n < v**length)
    chunk = Chunk(Shape(n, length, v, key_space), seed, ["train", "validation", "test"][split], index, m)
    expected = plain(n, length, v, key_space, seed, split, index, m)
    for got, field in zip(generate(chunk).fields().values(), expected, strict=True):
        np.testing.assert_array_equal(got, field, strict=True)


def twins(seed, half_left):
    pair = np.random.default_rng(seed), np.random.default_rng(seed)
    for rng in pair:
        rng.integers(0, 2**32, int(half_left), np.uint32)
    return pair


def assert_in_step(fast, slow):
    assert fast.integers(0, 2**32, 3, np.uint32).tolist() == slow.integers(0, 2**32, 3, np.uint32).tolist()


sizes = st.integers(1, 40) | st.sampled_from([2**16 + 1, 2**18, 2**18 + 5])


@given(st.integers(0, 99), st.booleans(), sizes, st.integers(1, 255))
def test_picked_tokens_are_numpys_and_leave_the_stream_where_numpy_does(seed, half_left, size, bound):
    fast, slow = twins(seed, half_left)
    places = np.arange(seed % 3, size, 3)
    expected = slow.integers(0, bound, size, np.uint8)[places]
    np.testing.assert_array_equal(draws.tokens_at(fast, bound, size, places), expected)
    assert_in_step(fast, slow)


@given(st.integers(0, 99), st.booleans(), sizes, st.floats(0, 1))
def test_float32_thresholds_are_numpys(seed, half_left, size, bound):
    fast, slow = twins(seed, half_left)
    expected = np.flatnonzero(slow.random(size, np.float32) < np.float32(bound))
    np.testing.assert_array_equal(draws.places_below(fast, bound, size), expected)
    assert_in_step(fast, slow)


@pytest.mark.parametrize("count", [1, 40, 41, 64, 2000, 4095, 4096])
def test_keys_survive_short_rows_and_ties_in_the_top_bits(count):
    # In this many rows, some have too few words under the threshold, or tie for the last place.
    fast, slow = twins(count, half_left=True)
    expected = np.argsort(slow.random((600, 4096)))[:, :count]
    np.testing.assert_array_equal(draws.smallest(fast, (600, 4096), count), expected)
    assert_in_step(fast, slow)


def test_neighbouring_seeds_share_no_sample():
    first, second = (generate(Chunk(Shape(4, 8), seed, "test", 0, 500)).truth() for seed in (7, 8))
    assert not {row.tobytes() for row in first} & {row.tobytes() for row in second}


def test_the_digest_ignores_byte_order_and_memory_layout():
    samples = generate(Chunk(Shape(4, 8), 1, "test", 0, 9))
    fields = samples.fields().items()
    other = {name: np.asfortranarray(array, array.dtype.newbyteorder(">")) for name, array in fields}
    assert Samples(**other).sha256() == samples.sha256()
