"""The samples, drawn in the order that gives the published data set. docs/keyed.md lists the steps."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from kbench.suites.keyed import draws
from kbench.suites.keyed.protocol import EDITS, NEGATIVES, SPLITS, Chunk, Mix, Shape

_BLOCK_TOKENS = 2**18


@dataclass(frozen=True, eq=False)
class Samples:
    keys: np.ndarray  # uint16[S, N]
    sequences: np.ndarray  # uint8[S, N, L]
    query: np.ndarray  # uint16[S]
    candidates: np.ndarray | None = None  # uint8[S, 8, L]: edits, other keys', fresh. Not in train.
    num_changed: np.ndarray | None = None  # uint16[S, 8]. Not in train.

    def __len__(self) -> int:
        return len(self.query)

    def __getitem__(self, rows: slice | np.ndarray) -> Samples:
        return Samples(**{name: array[rows] for name, array in self.fields().items()})

    def fields(self) -> dict[str, np.ndarray]:
        return {name: array for name, array in vars(self).items() if array is not None}

    def truth(self) -> np.ndarray:
        """uint8[S, L]."""
        return _pick(self.sequences, self.query[:, None])[:, 0]

    def query_keys(self) -> np.ndarray:
        """uint16[S]."""
        return np.asarray(self.keys[np.arange(len(self)), self.query])

    def sha256(self) -> str:
        digest = hashlib.sha256()
        for array in self.fields().values():
            digest.update(np.ascontiguousarray(array, array.dtype.newbyteorder("<")).data)
        return digest.hexdigest()


@dataclass(frozen=True)
class Field:
    """One sample's part of a column. Its values lie below `bound`."""

    dtype: type[np.generic]
    dimensions: tuple[int, ...]
    bound: int

    @property
    def values(self) -> int:
        return math.prod(self.dimensions)


def fields(shape: Shape, split: str) -> dict[str, Field]:
    stored = {
        "keys": Field(np.uint16, (shape.n_items,), shape.key_space),
        "sequences": Field(np.uint8, (shape.n_items, shape.length), shape.vocabulary),
        "query": Field(np.uint16, (), shape.n_items),
    }
    negatives = {
        "candidates": Field(np.uint8, (NEGATIVES, shape.length), shape.vocabulary),
        "num_changed": Field(np.uint16, (NEGATIVES,), shape.length + 1),
    }
    return stored if split == "train" else stored | negatives


def joined(parts: Sequence[Samples]) -> Samples:
    """A copy, even of one part."""
    return Samples(**{name: np.concatenate([vars(p)[name] for p in parts]) for name in parts[0].fields()})


def generator(chunk: Chunk) -> np.random.Generator:
    shape = chunk.shape
    parts = [shape.n_items, shape.length, shape.vocabulary, shape.key_space]
    entropy = [chunk.seed, *parts, SPLITS.index(chunk.split), chunk.index]
    return np.random.Generator(np.random.PCG64(np.random.SeedSequence(entropy)))


def generate(chunk: Chunk) -> Samples:
    return draw(generator(chunk), chunk.shape, chunk.size, chunk.split)


def draw(rng: np.random.Generator, shape: Shape, size: int, split: str) -> Samples:
    keys = draws.smallest(rng, (size, shape.key_space), shape.n_items)
    sequences = _distinct_sequences(rng, shape, size)
    stored = Samples(keys, sequences, rng.integers(0, shape.n_items, size).astype(np.uint16))
    mix = Mix(EDITS, shape.others, shape.fresh)
    return stored if split == "train" else with_negatives(rng, shape, stored, mix)


def with_negatives(rng: np.random.Generator, shape: Shape, stored: Samples, mix: Mix) -> Samples:
    size, truth = len(stored), stored.truth()
    candidates = np.empty((size, sum(mix), shape.length), np.uint8)
    num_changed = np.empty((size, sum(mix)), np.uint16)

    if mix.edits:
        places, added = _edits(rng, shape, size * mix.edits)
        edit, position = np.divmod(places, shape.length)
        row, column = np.divmod(edit, mix.edits)
        candidates[:, : mix.edits] = truth[:, None]
        candidates[row, column, position] = (truth[row, position] + added) % shape.vocabulary
        num_changed[:, : mix.edits] = np.bincount(edit).reshape(size, mix.edits)

    others = draws.smallest(rng, (size, shape.n_items), mix.others, skip=stored.query)
    fresh = _fresh_sequences(rng, shape, stored.sequences, mix.fresh)
    step = max(1, _BLOCK_TOKENS // (NEGATIVES * shape.length))
    for start in range(0, size, step):
        rows = slice(start, start + step)
        block = np.concatenate([_pick(stored.sequences[rows], others[rows]), fresh[rows]], axis=1)
        candidates[rows, mix.edits :] = block
        num_changed[rows, mix.edits :] = count_true(block != truth[rows, None])
    return Samples(stored.keys, stored.sequences, stored.query, candidates, num_changed)


def count_true(flags: np.ndarray) -> np.ndarray:
    """uint16[...]: `flags.sum(-1)`, eight flags at a time where they fill whole words."""
    if flags.shape[-1] % 8 == 0:
        return np.asarray(np.bitwise_count(flags.view(np.uint64)).sum(-1, dtype=np.uint16))
    return np.asarray(flags.sum(-1, dtype=np.uint16))


def _pick(sequences: np.ndarray, slots: np.ndarray) -> np.ndarray:
    """uint8[S, k, L]: each sample's sequences at `slots` [S, k]."""
    size, n_items, length = sequences.shape
    return np.asarray(sequences.reshape(-1, length).take(np.arange(size)[:, None] * n_items + slots, axis=0))


def _edits(rng: np.random.Generator, shape: Shape, edits: int) -> tuple[np.ndarray, np.ndarray]:
    """The changed places of the flattened [edits, L], rising, and what is added at each."""
    length = shape.length
    by_chance = draws.places_below(rng, 1 / (length - 1) if length > 1 else 0, edits * length)
    always = np.arange(edits) * length + rng.integers(0, length, edits)
    places = np.sort(np.concatenate([by_chance, always]))
    places = places[np.diff(places, prepend=-1) > 0]
    return places, draws.tokens_at(rng, shape.vocabulary - 1, edits * length, places).astype(np.uint16) + 1


def _distinct_sequences(rng: np.random.Generator, shape: Shape, size: int) -> np.ndarray:
    each = (shape.n_items, shape.length)
    sequences = draws.tokens(rng, shape.vocabulary, (size, *each))
    if shape.can_collide:
        rows = _rows_with_repeats(sequences, shape)
        while len(rows):
            sequences[rows] = redrawn = draws.tokens(rng, shape.vocabulary, (len(rows), *each))
            rows = rows[_rows_with_repeats(redrawn, shape)]
    return sequences


def _fresh_sequences(rng: np.random.Generator, shape: Shape, sequences: np.ndarray, count: int) -> np.ndarray:
    each = (count, shape.length)
    fresh = draws.tokens(rng, shape.vocabulary, (len(sequences), *each))
    if shape.can_collide and count:
        stored, rows = _codes(sequences, shape), np.arange(len(sequences))
        while len(rows := rows[(_codes(fresh[rows], shape)[..., None] == stored[rows, None]).any((1, 2))]):
            fresh[rows] = draws.tokens(rng, shape.vocabulary, (len(rows), *each))
    return fresh


def _rows_with_repeats(sequences: np.ndarray, shape: Shape) -> np.ndarray:
    repeats = np.zeros(len(sequences), bool)
    step = max(1, _BLOCK_TOKENS // (shape.n_items * shape.length))
    for start in range(0, len(sequences), step):
        codes = _codes(sequences[start : start + step], shape)
        codes.sort()
        repeats[start + np.flatnonzero(codes[:, 1:] == codes[:, :-1]) // max(1, shape.n_items - 1)] = True
    return np.flatnonzero(repeats)


def _codes(sequences: np.ndarray, shape: Shape) -> np.ndarray:
    """A new array with one integer for each sequence, equal only where the sequences are."""
    if shape.length == 8 and shape.vocabulary <= 16:
        halves = sequences.view(np.uint32)  # 32-bit codes sort twice as fast as 64-bit ones.
        return halves[..., 0] << 4 | halves[..., 1]
    return np.asarray(sequences @ np.uint64(shape.vocabulary) ** np.arange(shape.length, dtype=np.uint64))


def first_fault(samples: Samples, shape: Shape) -> tuple[int, str] | None:
    """The first broken rule, with the first row that breaks it. Values are known to be in range."""
    return next(((int(rows.argmax()), cause) for rows, cause in _rules(samples, shape) if rows.any()), None)


def _rules(samples: Samples, shape: Shape) -> Iterator[tuple[np.ndarray, str]]:
    stored = _as_values(samples.sequences)
    yield _repeats(samples.keys), "a key is stored twice"
    yield _repeats(stored), "a sequence is stored twice"
    if samples.candidates is None or samples.num_changed is None:
        return
    changed = count_true(samples.candidates != samples.truth()[:, None])
    yield (changed != samples.num_changed).any(1), "num_changed does not count the changed tokens"
    yield (changed == 0).any(1), "a wrong candidate equals the truth"
    rest = _as_values(samples.candidates)[:, EDITS:]
    is_stored = (rest[:, :, None] == stored[:, None]).any(2)
    yield (
        ~is_stored[:, : shape.others].all(1),
        "a candidate that should be another key's sequence is not stored",
    )
    yield _repeats(rest[:, : shape.others]), "another key's sequence is a candidate twice"
    yield is_stored[:, shape.others :].any(1), "a candidate that should be fresh is stored"


def _as_values(sequences: np.ndarray) -> np.ndarray:
    """[S, n]: each sequence's bytes as one value, an integer where one fits since those sort faster."""
    length = sequences.shape[2]
    return sequences.view(f"u{length}" if length in (1, 2, 4, 8) else f"S{length}")[..., 0]


def _repeats(values: np.ndarray) -> np.ndarray:
    ordered = np.sort(values, axis=1)
    return np.asarray((ordered[:, 1:] == ordered[:, :-1]).any(1))
