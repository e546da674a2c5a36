"""Faster forms of NumPy's Generator draws.

Each gives the values of the call that it names, and leaves the generator where that call would.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

_BLOCK = 2**15  # Raw words at a time, which stay in the processor's cache.
_LARGEST = np.uint64(2**64 - 1)


def tokens(rng: np.random.Generator, bound: int, shape: tuple[int, ...]) -> np.ndarray:
    """`rng.integers(0, bound, shape, np.uint8)`."""
    if bound.bit_count() > 1:
        return rng.integers(0, bound, shape, np.uint8)
    # With a power of two nothing is rejected, and a token is the top of a raw byte.
    shift, size = 9 - bound.bit_length(), math.prod(shape)
    out = np.empty(-(-size // 4), "<u4")
    for start, halves in _halves(rng, len(out)):
        halves >>= shift
        np.bitwise_and(halves, (bound - 1) * 0x01010101, out=out[start : start + len(halves)])
    return out.view(np.uint8)[:size].reshape(shape)


def tokens_at(rng: np.random.Generator, bound: int, size: int, places: np.ndarray) -> np.ndarray:
    """`rng.integers(0, bound, size, np.uint8)[places]`, for rising places."""
    out = np.zeros(len(places), np.uint16)
    done = 0
    while done < size and bound > 1:
        # A byte gives at most one value, so this never draws too far.
        for _, halves in _halves(rng, -(-(size - done) // 4)):
            raw = halves.view(np.uint8)
            # Lemire's rule. For a vocabulary of 16 it rejects the zero byte alone.
            refused = raw == 0 if 256 % bound == 1 else raw * np.uint8(bound) < 256 % bound
            rejected = np.flatnonzero(refused)
            accepted = len(raw) - len(rejected)
            first, last = places.searchsorted((done, done + accepted))
            wanted = places[first:last] - done
            skipped = (rejected - np.arange(len(rejected))).searchsorted(wanted, "right")
            out[first:last] = raw[wanted + skipped]
            done += accepted
    return (out * bound >> 8).astype(np.uint8)


def places_below(rng: np.random.Generator, bound: float, size: int) -> np.ndarray:
    """`np.flatnonzero(rng.random(size, np.float32) < np.float32(bound))`."""
    limit = math.ceil(float(np.float32(bound)) * 2**24) << 8  # A float32 uniform is a half's top 24 bits.
    return np.concatenate([np.flatnonzero(halves < limit) + start for start, halves in _halves(rng, size)])


def smallest(
    rng: np.random.Generator, shape: tuple[int, int], count: int, skip: np.ndarray | None = None
) -> np.ndarray:
    """`np.argsort(rng.random(shape))[:, :count]` as uint16, leaving out each row's position `skip`.

    A float64 uniform is the top of a raw word, so the words have the same order.
    """
    rows, width = shape
    out = np.empty((rows, count), np.uint16)
    threshold = (count + 2.5 * math.sqrt(count) + 2) / width  # Nearly every row has `count` words below.
    by_threshold = skip is None and threshold < 1 / 32
    step = max(1, int(2 * _BLOCK / (threshold * width)) if by_threshold else 4 * _BLOCK // width)
    for start in range(0, rows, step):
        block = out[start : start + step]
        if by_threshold:
            block[:] = _by_threshold(rng, (len(block), width), count, threshold)
            continue
        words = rng.bit_generator.random_raw((len(block), width))
        if skip is not None:
            words[np.arange(len(words)), skip[start : start + step]] = _LARGEST
        if count:
            block[:] = (_by_top_bits if count < width <= 2**12 else _by_partition)(words, count)
    return out


def _by_partition(words: np.ndarray, count: int) -> np.ndarray:
    chosen = np.argpartition(words, count - 1)[:, :count]
    return np.take_along_axis(chosen, np.take_along_axis(words, chosen, 1).argsort(), 1)


def _by_threshold(
    rng: np.random.Generator, shape: tuple[int, int], count: int, threshold: float
) -> np.ndarray:
    """Keep only the words under a threshold. The few rows that have too few are drawn a second time."""
    rows, width = shape
    before: Any = rng.bit_generator.state
    limit, places, kept = np.uint64(threshold * 2**64), [], []
    for start in range(0, rows * width, _BLOCK):
        words = rng.bit_generator.random_raw(min(_BLOCK, rows * width - start))
        (below,) = (words < limit).nonzero()
        kept.append(words.take(below))
        places.append(below + start)
    hits, starts = np.concatenate([*places, [rows * width]]), np.arange(rows + 1) * width
    edges = hits.searchsorted(starts)
    counts = edges[1:] - edges[:-1]
    padded = np.full((rows, max(count, counts.max())), _LARGEST)
    padded[np.arange(padded.shape[1]) < counts[:, None]] = np.concatenate(kept)
    chosen = hits.take(padded.argsort()[:, :count] + edges[:-1, None], mode="clip") - starts[:-1, None]
    again = np.random.PCG64(0)
    for row in np.flatnonzero(counts < count).tolist():
        again.state = before
        chosen[row] = _by_partition(again.advance(row * width).random_raw((1, width)), count)[0]
    return np.asarray(chosen)


def _by_top_bits(words: np.ndarray, count: int) -> np.ndarray:
    """Sort 32-bit values made of a word's top and its position, then settle the few ties by whole words."""
    width = words.shape[1]
    position = np.uint32(2 ** (width - 1).bit_length() - 1)
    tops = words.astype("<u8", copy=False).view("<u4")[:, 1::2].copy()
    tops &= ~position
    tops |= np.arange(width, dtype=np.uint32)
    if width > 64:
        tops.partition(count)
        tops = tops[:, : count + 1]
    tops.sort()
    chosen = tops[:, :count] & position
    rows, ranks = np.divmod(np.flatnonzero(tops[:, :count] ^ tops[:, 1 : count + 1] <= position), count)
    inside = ranks < count - 1
    left = (rows * count + ranks)[inside]
    tied = np.array(sorted({*left.tolist(), *(left + 1).tolist()}), np.intp)
    positions = chosen.take(tied)
    chosen.put(tied, positions[np.lexsort((words[tied // count, positions], tied // count))])
    if len(unsure := rows[~inside]):  # A tie for the last place may run on among those left unsorted.
        chosen[unsure] = _by_partition(words[unsure], count)
    return np.asarray(chosen)


def _halves(rng: np.random.Generator, count: int) -> Iterator[tuple[int, np.ndarray]]:
    """The next `count` 32-bit draws, as (place, block).

    PCG64 keeps the unused half of a word for the next such draw, so odd ends go through the Generator.
    """
    done = 0
    if count and rng.bit_generator.state["has_uint32"]:
        yield 0, rng.integers(0, 2**32, 1, np.uint32).astype("<u4")
        done = 1
    while words := min(_BLOCK, (count - done) // 2):
        yield done, rng.bit_generator.random_raw(words).astype("<u8", copy=False).view("<u4")
        done += 2 * words
    if done < count:
        yield done, rng.integers(0, 2**32, 1, np.uint32).astype("<u4")
