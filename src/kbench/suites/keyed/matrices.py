"""Built-in memories that hold a matrix from ±1 key codes to the ±1 bits of the sequence.

Every product here is of whole numbers whose partial sums stay below 2²⁴. Float32 holds those exactly, so
no BLAS, machine or batch shape can change a score.
"""

import functools
from abc import ABC, abstractmethod

import numpy as np

from kbench.core import seeds
from kbench.models.options import whole
from kbench.suites.keyed.baselines import Sized
from kbench.suites.keyed.memory import Task

MAX_DIM = 256
_BLOCK_CELLS = 2**18
_BATCH_CELLS = 2**23
_SCALE = 64  # The delta rule's fixed point: a stored bit reads back as ±64.
_STEPS = 16  # Delta updates that are applied to the matrix together.


class _Matrix(Sized, ABC):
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
        step = max(1, _BLOCK_CELLS * min(n_items, 16) // self._cells(n_items, length) // 4)
        for start in range(0, size, step):
            rows = slice(start, start + step)
            state[rows] = _saturated(self._store(self._keys(keys[rows]), self._values(sequences[rows])))
        return state

    def score(self, state: np.ndarray, keys: np.ndarray, candidates: np.ndarray) -> np.ndarray:
        return np.einsum("sv,sv->s", self._read(state, keys), self._values(candidates), dtype=np.float64)

    def recall(self, state: np.ndarray, keys: np.ndarray) -> np.ndarray:
        codes = _token_codes(self.vocabulary).astype(np.float64)
        agreement = self._read(state, keys).reshape(-1, codes.shape[1]) @ codes.T
        return agreement.argmax(1).astype(np.uint8).reshape(len(keys), -1)

    @abstractmethod
    def _store(self, keys: np.ndarray, values: np.ndarray) -> np.ndarray:
        """float32[S, dim, W], from the codes float32[S, N, dim] and float32[S, N, W]."""

    def _cells(self, n_items: int, length: int) -> int:
        width = length * _token_codes(self.vocabulary).shape[1]
        return self.dim * width + n_items * (self.dim + width)

    def _read(self, state: np.ndarray, keys: np.ndarray) -> np.ndarray:
        codes, step = self._keys(keys)[:, None], max(1, _BLOCK_CELLS // state[0].size)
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
        return keys.mT @ values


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
