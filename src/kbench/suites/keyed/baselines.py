"""The built-in memories. All use exact arithmetic, so any machine and batch size gives the same scores."""

import functools
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from kbench.core import seeds
from kbench.models.options import whole
from kbench.suites.keyed.model import Task

MAX_WINDOW_BITS = 2**32
MAX_BLOOM_BITS = 2**18
MAX_HASHES = 32
_BATCH_TOKENS = 2**23
_BLOCK_CELLS = 2**17
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
MAX_DIM = 256
_MATRIX_CELLS = 2**18
_BATCH_CELLS = 2**23
_SCALE = 64  # The delta rule's fixed point: a stored bit reads back as ±64.
_STEPS = 16  # Delta updates that are applied to the matrix together.


Packed = tuple[np.ndarray, np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Packing:
    """Pairs packed to the bit, and searched without unpacking. k take ⌈k × pair_bits / 8⌉ bytes a sample.

    They are held as each key's low byte, uint8[S, k]; each sequence's whole bytes, uint8[S, k, ·]; and the
    bits left over from both, in one string for each sample, uint8[S, ·].
    """

    key_space: int
    vocabulary: int
    length: int

    @property
    def pair_bits(self) -> int:
        return 8 + self._high_key_bits + self.length * self._token_bits

    def pack(self, keys: np.ndarray, sequences: np.ndarray) -> Packed:
        whole, rest = self._encode(sequences)
        spare = keys >> 8 | rest << self._high_key_bits
        bits = np.empty((*keys.shape, self._spare_bits), np.uint8)
        for bit in range(self._spare_bits):
            bits[..., bit] = spare >> bit & 1
        string = np.packbits(bits.reshape(len(keys), keys.shape[1] * self._spare_bits), 1, bitorder="little")
        return keys.astype(np.uint8), whole, string

    def holds(self, packed: Packed, keys: np.ndarray, sequences: np.ndarray) -> np.ndarray:
        """bool[S]: whether each sample has this sequence under this key."""
        rows, whole, rest = self._find(packed, keys)
        asked_whole, asked_rest = self._encode(sequences.take(rows, axis=0))
        same = rest == asked_rest
        if width := whole.shape[1]:
            kind = f"u{width}" if width in (1, 2, 4, 8) else f"S{width}"
            same &= (whole.view(kind) == asked_whole.view(kind))[:, 0]
        held = np.zeros(len(keys), bool)
        held[rows] = same
        return held

    def read(self, packed: Packed, keys: np.ndarray) -> np.ndarray:
        """uint8[S, L]: each key's sequence, or zeros where the key is missing."""
        rows, whole, rest = self._find(packed, keys)
        string = np.column_stack([whole, rest.astype(np.uint8)])
        bits = np.unpackbits(string, 1, self.length * self._token_bits, bitorder="little")
        sequences = np.zeros((len(keys), self.length), np.uint8)
        sequences[rows] = sum(
            bits[:, i :: self._token_bits] * np.uint8(2**i) for i in range(self._token_bits)
        )
        return sequences

    @property
    def _token_bits(self) -> int:
        return (self.vocabulary - 1).bit_length()

    @property
    def _high_key_bits(self) -> int:
        return max(0, (self.key_space - 1).bit_length() - 8)

    @property
    def _spare_bits(self) -> int:
        return self._high_key_bits + self.length * self._token_bits % 8

    def _encode(self, sequences: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The whole bytes of each sequence's bit string, and the rest as a number."""
        lead, (size, left) = sequences.shape[:-1], divmod(self.length * self._token_bits, 8)
        if self._token_bits == 4 and not left:
            pairs = np.ascontiguousarray(sequences).view("<u2")
            return (pairs >> 4 | pairs).astype(np.uint8), np.zeros(lead, np.uint16)
        bits = np.zeros((*lead, 8 * (size + 1)), np.uint8)
        for bit in range(self._token_bits):
            bits[..., bit : 8 * size + left : self._token_bits] = sequences & 2**bit
        string = np.packbits(bits, bitorder="little").reshape(*lead, size + 1)
        return string[..., :size].copy(), string[..., size].astype(np.uint16)

    def _find(self, packed: Packed, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rows that have their key, and its sequence as `_encode` gives it."""
        low, whole, string = packed
        hits = np.flatnonzero(low == keys.astype(np.uint8)[:, None])
        rows = hits // max(1, low.shape[1])
        start = rows * (8 * string.shape[1]) + (hits - rows * low.shape[1]) * self._spare_bits
        spare = np.zeros(len(hits), np.int64)
        for byte in range((self._spare_bits + 14) // 8 if self._spare_bits else 0):
            spare |= string.take((start >> 3) + byte, mode="clip").astype(np.int64) << 8 * byte
        spare = spare >> (start & 7) & 2**self._spare_bits - 1
        matches = np.flatnonzero(spare & 2**self._high_key_bits - 1 == keys.take(rows) >> 8)
        matched = whole.reshape(low.size, whole.shape[2]).take(hits[matches], axis=0)
        return rows[matches], matched, spare[matches] >> self._high_key_bits


class Sized:
    """Follows a variant's vocabulary and key space, which `write` alone cannot tell."""

    vocabulary = 16
    key_space = 2048
    batch_size: int | None = None

    def prepare(self, task: Task) -> None:
        self.vocabulary, self.key_space = task.vocabulary, task.key_space
        # Larger than the suite's default, since a call costs these memories more than a sample does.
        self.batch_size = max(1, _BATCH_TOKENS // ((task.n_items + 9) * (task.length + 1)))


class Constant:
    """Keeps nothing, and scores every candidate alike."""

    fingerprint = "1"

    def write(self, keys: np.ndarray, sequences: np.ndarray) -> np.ndarray:
        return np.empty((len(keys), 0), np.uint8)

    def score(self, state: np.ndarray, keys: np.ndarray, candidates: np.ndarray) -> np.ndarray:
        return np.zeros(len(keys))


class Exact(Sized):
    """Keeps every pair."""

    fingerprint = "1"

    def write(self, keys: np.ndarray, sequences: np.ndarray) -> Packed:
        self._packing = Packing(self.key_space, self.vocabulary, sequences.shape[2])
        first = self._forgotten(keys.shape[1])
        return self._packing.pack(keys[:, first:], sequences[:, first:])

    def score(self, state: Packed, keys: np.ndarray, candidates: np.ndarray) -> np.ndarray:
        return self._packing.holds(state, keys, candidates).astype(np.float64)

    def recall(self, state: Packed, keys: np.ndarray) -> np.ndarray:
        return self._packing.read(state, keys)

    def _forgotten(self, n_items: int) -> int:
        return 0


class Window(Exact):
    """Keeps the newest pairs that fit in `bits`."""

    fingerprint = "1"

    def __init__(self, bits: int = 4096) -> None:
        self.bits = whole("bits", bits, 0, MAX_WINDOW_BITS, step=8)

    def _forgotten(self, n_items: int) -> int:
        return max(0, n_items - self.bits // self._packing.pair_bits)


class Checksum(Sized):
    """Keeps each key with a 4-bit or 8-bit checksum of its sequence."""

    fingerprint = "1"

    def __init__(self, bits_per_key: int = 4) -> None:
        self._sums = whole("bits_per_key", bits_per_key, 4, 8, step=4) // 4

    def write(self, keys: np.ndarray, sequences: np.ndarray) -> Packed:
        return Packing(self.key_space, 16, self._sums).pack(keys, _checksums(sequences, self._sums))

    def score(self, state: Packed, keys: np.ndarray, candidates: np.ndarray) -> np.ndarray:
        packing = Packing(self.key_space, 16, self._sums)
        return packing.holds(state, keys, _checksums(candidates, self._sums)).astype(np.float64)


class Keyblind:
    """Keeps each sequence's 8-bit checksum, but not its key."""

    fingerprint = "1"

    def write(self, keys: np.ndarray, sequences: np.ndarray) -> np.ndarray:
        return self._byte(sequences)

    def score(self, state: np.ndarray, keys: np.ndarray, candidates: np.ndarray) -> np.ndarray:
        return np.asarray((state == self._byte(candidates)[:, None]).any(1).astype(np.float64))

    def _byte(self, sequences: np.ndarray) -> np.ndarray:
        sums = _checksums(sequences, 2)
        return np.asarray(sums[..., 0] | sums[..., 1] << 4)


class Bloom:
    """A Bloom filter of (key, sequence) in `bits`: it recognises, but cannot recall."""

    fingerprint = "1"

    def __init__(self, bits: int = 4096, hashes: int | None = None) -> None:
        self.bits = whole("bits", bits, 8, MAX_BLOOM_BITS, step=8)
        self.hashes = None if hashes is None else whole("hashes", hashes, 1, MAX_HASHES)

    def write(self, keys: np.ndarray, sequences: np.ndarray) -> np.ndarray:
        size, n_items = keys.shape
        # False matches are fewest at (bits / N) ln 2 hashes.
        self._count = self.hashes or max(1, min(MAX_HASHES, round(self.bits / n_items * 0.6931471805599453)))
        state = np.empty((size, self.bits // 8), np.uint8)
        step = max(1, _BLOCK_CELLS // max(self.bits // 8, n_items * self._count))
        for start in range(0, size, step):
            places = self._places(keys[start : start + step], sequences[start : start + step])
            filled = np.zeros((len(places), self.bits), bool)
            filled.reshape(-1)[places + (np.arange(len(places)) * self.bits)[:, None, None]] = True
            state[start : start + step] = np.packbits(filled, 1, bitorder="little")
        return state

    def score(self, state: np.ndarray, keys: np.ndarray, candidates: np.ndarray) -> np.ndarray:
        places = self._places(keys, candidates)
        return np.asarray(
            (np.take_along_axis(state, places >> 3, 1) >> (places & 7) & 1).all(1).astype(np.float64)
        )

    def _places(self, keys: np.ndarray, sequences: np.ndarray) -> np.ndarray:
        """int64[..., hashes]."""
        digest = sequence_hashes(sequences) + keys * _GOLDEN
        draws = mix(mix(digest)[..., None] + steps(self._count))
        return np.asarray(((draws >> 32) * self.bits >> 32).view(np.int64))


def _checksums(sequences: np.ndarray, count: int) -> np.ndarray:
    """uint8[..., count]: the sum of the tokens, then their sum weighted by 2i + 1, modulo 16."""
    odd = (2 * np.arange(sequences.shape[-1]) + 1).astype(np.uint8)
    weights = [np.ones_like(odd), odd][:count]
    return np.asarray(np.stack([np.einsum("...l,l->...", sequences, row) for row in weights], -1) & 15)


def sequence_hashes(sequences: np.ndarray) -> np.ndarray:
    """uint64[...], from uint8[..., L]."""
    length = sequences.shape[-1]
    padded = np.zeros((*sequences.shape[:-1], length + -length % 8), np.uint8)
    padded[..., :length] = sequences
    words = padded.view("<u8")
    return np.asarray(mix(words + mix(steps(words.shape[-1]))).sum(-1))


def steps(count: int) -> np.ndarray:
    return np.arange(1, count + 1, dtype=np.uint64) * _GOLDEN


def mix(words: np.ndarray) -> np.ndarray:
    """The output function of SplitMix64."""
    words = (words ^ words >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ words >> 27) * np.uint64(0x94D049BB133111EB)
    return np.asarray(words ^ words >> 31)


class _Matrix(Sized, ABC):
    """A matrix from ±1 key codes to the ±1 bits of the sequence.

    Every product is of whole numbers whose partial sums stay below 2²⁴. Float32 holds those exactly, so no
    BLAS, machine or batch shape can change a score.
    """

    def __init__(self, dim: int = 32) -> None:
        self.dim = whole("dim", dim, 1, MAX_DIM)

    def prepare(self, task: Task) -> None:
        super().prepare(task)
        self.batch_size = max(1, _BATCH_CELLS // self._cells(task.n_items, task.length))

    def write(self, keys: np.ndarray, sequences: np.ndarray) -> np.ndarray:
        """int16[S, dim, L × bits a token]."""
        size, n_items, length = sequences.shape
        state = np.empty((size, self.dim, length * _token_codes(self.vocabulary).shape[1]), np.int16)
        # The delta rule takes Python steps for each pair, which more samples at once pay for.
        step = max(1, _MATRIX_CELLS * min(n_items, 16) // self._cells(n_items, length) // 4)
        for start in range(0, size, step):
            rows = slice(start, start + step)
            state[rows] = _saturated(self._store(self._keys(keys[rows]), self._values(sequences[rows])))
        return state

    def score(self, state: np.ndarray, keys: np.ndarray, candidates: np.ndarray) -> np.ndarray:
        return np.asarray(
            np.einsum("sv,sv->s", self._read(state, keys), self._values(candidates), dtype=np.float64)
        )

    def recall(self, state: np.ndarray, keys: np.ndarray) -> np.ndarray:
        codes = _token_codes(self.vocabulary).astype(np.float64)
        agreement = self._read(state, keys).reshape(-1, codes.shape[1]) @ codes.T
        return np.asarray(agreement.argmax(1).astype(np.uint8).reshape(len(keys), -1))

    @abstractmethod
    def _store(self, keys: np.ndarray, values: np.ndarray) -> np.ndarray:
        """float32[S, dim, W], from the codes float32[S, N, dim] and float32[S, N, W]."""

    def _cells(self, n_items: int, length: int) -> int:
        width = length * _token_codes(self.vocabulary).shape[1]
        return int(self.dim * width + n_items * (self.dim + width))

    def _read(self, state: np.ndarray, keys: np.ndarray) -> np.ndarray:
        codes, step = self._keys(keys)[:, None], max(1, _MATRIX_CELLS // state[0].size)
        starts = range(0, len(keys), step)
        return np.concatenate([codes[i : i + step] @ state[i : i + step].astype(np.float32) for i in starts])[
            :, 0
        ]

    def _keys(self, keys: np.ndarray) -> np.ndarray:
        return _key_codes(self.key_space, self.dim).take(keys, axis=0)

    def _values(self, sequences: np.ndarray) -> np.ndarray:
        return _token_codes(self.vocabulary).take(sequences, axis=0).reshape(*sequences.shape[:-1], -1)


class Hebbian(_Matrix):
    """Sums the outer products of `dim`-wide random key codes and the sequences' bits."""

    fingerprint = "1"

    def _store(self, keys: np.ndarray, values: np.ndarray) -> np.ndarray:
        return np.asarray(keys.mT @ values)


class Delta(_Matrix):
    """Like hebbian, but each pair writes only the error in what its key already reads."""

    fingerprint = "1"

    def _store(self, keys: np.ndarray, values: np.ndarray) -> np.ndarray:
        matrix = np.zeros((len(keys), self.dim, values.shape[2]), np.float32)
        for start in range(0, keys.shape[1], _STEPS):
            block = keys[:, start : start + _STEPS]
            # What each key reads is its reading of the matrix, plus its overlap with the updates before it.
            updates, overlaps = block @ matrix, block @ block.mT.copy()
            for i in range(block.shape[1]):
                read = updates[:, i] + (overlaps[:, i, None, :i] @ updates[:, :i])[:, 0]
                updates[:, i] = _SCALE * values[:, start + i] - np.rint(read / self.dim)
            matrix = _saturated(matrix + block.mT @ updates)
        return matrix


def _saturated(matrix: np.ndarray) -> np.ndarray:
    return matrix.clip(-(2**15), 2**15 - 1, out=matrix)


@functools.lru_cache(maxsize=1)
def _key_codes(key_space: int, dim: int) -> np.ndarray:
    words = seeds.stream("keyed key codes", dim).random_raw((key_space, dim))
    return (words >> 63).astype(np.float32) * 2 - 1


@functools.cache
def _token_codes(vocabulary: int) -> np.ndarray:
    bits = np.arange(vocabulary)[:, None] >> np.arange((vocabulary - 1).bit_length()) & 1
    return bits.astype(np.float32) * 2 - 1
