"""The built-in memories. All use exact arithmetic, so any machine and batch size gives the same scores."""

import numpy as np

from kbench.models.options import whole
from kbench.suites.keyed.memory import Task
from kbench.suites.keyed.packing import Packed, Packing

MAX_WINDOW_BITS = 2**32
MAX_BLOOM_BITS = 2**18
MAX_HASHES = 32
_BATCH_TOKENS = 2**23
_BLOCK_CELLS = 2**17
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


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
        return (state == self._byte(candidates)[:, None]).any(1).astype(np.float64)

    def _byte(self, sequences: np.ndarray) -> np.ndarray:
        sums = _checksums(sequences, 2)
        return sums[..., 0] | sums[..., 1] << 4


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
        return (np.take_along_axis(state, places >> 3, 1) >> (places & 7) & 1).all(1).astype(np.float64)

    def _places(self, keys: np.ndarray, sequences: np.ndarray) -> np.ndarray:
        """int64[..., hashes]."""
        length = sequences.shape[-1]
        padded = np.zeros((*keys.shape, length + -length % 8), np.uint8)
        padded[..., :length] = sequences
        words = padded.view("<u8")
        digest = _mix(words + _mix(_steps(words.shape[-1]))).sum(-1) + keys * _GOLDEN
        draws = _mix(_mix(digest)[..., None] + _steps(self._count))
        return ((draws >> 32) * self.bits >> 32).view(np.int64)


def _checksums(sequences: np.ndarray, count: int) -> np.ndarray:
    """uint8[..., count]: the sum of the tokens, then their sum weighted by 2i + 1, modulo 16."""
    odd = (2 * np.arange(sequences.shape[-1]) + 1).astype(np.uint8)
    weights = [np.ones_like(odd), odd][:count]
    return np.stack([np.einsum("...l,l->...", sequences, row) for row in weights], -1) & 15


def _steps(count: int) -> np.ndarray:
    return np.arange(1, count + 1, dtype=np.uint64) * _GOLDEN


def _mix(words: np.ndarray) -> np.ndarray:
    """The output function of SplitMix64."""
    words = (words ^ words >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ words >> 27) * np.uint64(0x94D049BB133111EB)
    return words ^ words >> 31
