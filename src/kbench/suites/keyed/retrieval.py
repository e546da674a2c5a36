"""`retrieval`: a memory that stores no key, and so comes close to the information ceiling.

Each key hashes to an equation over GF(2): the XOR of some of 64 neighbouring rows of a table equals the
key's value. `write` solves the equations, and the solved table is the state. This is known as ribbon
retrieval. A key whose equation depends on the others is lost.
"""

from dataclasses import dataclass

import numpy as np

from kbench.core.errors import KbenchError
from kbench.models.options import whole
from kbench.suites.keyed.baselines import Sized, mix, sequence_hashes, steps

MAX_BITS = 2**20
WIDTH = 64
MAX_HASH_BITS = 32  # More would reject no more candidates, and spare rows lose fewer keys.
_ONE = np.uint64(1)

State = tuple[np.ndarray, np.ndarray]  # Each row's whole bytes, and all rows' remaining bits packed together.


@dataclass(frozen=True)
class _Table:
    rows: int
    value_bits: int
    token_bits: int
    length: int

    @property
    def width(self) -> int:
        return min(WIDTH, self.rows)

    @property
    def holds_sequences(self) -> bool:
        return self.value_bits == self.token_bits * self.length


class Retrieval(Sized):
    """Solves for a table of `bits` that maps each key to its sequence, or to a hash if those do not fit."""

    fingerprint = "1"

    def __init__(self, bits: int = 4096, keep: str = "recognition") -> None:
        if keep not in ("recognition", "recall"):
            raise KbenchError(f"keep must be recognition or recall, not {keep!r}.")
        self.bits, self.keep = whole("bits", bits, 8, MAX_BITS, step=8), keep

    def write(self, keys: np.ndarray, sequences: np.ndarray) -> State:
        size, n_items, length = sequences.shape
        table = self._table = self._layout(n_items, length)
        # Where not all can fit, a few more than there are rows fill the table as well as all would.
        newest = slice(max(0, n_items - _with_spare(table.rows)), None)
        solution = _solve(table, keys[:, newest], self._values(sequences[:, newest]))
        full, spare = divmod(table.value_bits, 8)
        rest = np.unpackbits(solution[:, :, full:], axis=2, count=spare, bitorder="little") if spare else None
        packed = np.empty((size, 0), np.uint8) if rest is None else np.packbits(rest.reshape(size, -1), 1)
        return solution[:, :, :full].copy(), packed

    def score(self, state: State, keys: np.ndarray, candidates: np.ndarray) -> np.ndarray:
        return np.asarray((self._read(state, keys) == self._values(candidates)).all(1), np.float64)

    def recall(self, state: State, keys: np.ndarray) -> np.ndarray:
        table = self._table
        if not table.holds_sequences:
            return np.zeros((len(keys), table.length), np.uint8)
        bits = np.unpackbits(self._read(state, keys), 1, table.value_bits, "little")
        tokens = np.packbits(bits.reshape(len(keys), table.length, -1), 2, "little")[:, :, 0]
        return np.minimum(tokens, self.vocabulary - 1)  # A lost key reads as any bits.

    def _layout(self, n_items: int, length: int) -> _Table:
        token_bits = (self.vocabulary - 1).bit_length()
        value_bits = token_bits * length
        if self.keep == "recognition" and value_bits > self.bits // n_items:
            value_bits = max(1, min(self.bits // n_items, MAX_HASH_BITS))
        return _Table(min(self.bits // value_bits, _with_spare(n_items)), value_bits, token_bits, length)

    def _values(self, sequences: np.ndarray) -> np.ndarray:
        """uint8[..., bytes]: what is stored for each sequence, lowest bit first."""
        table, lead = self._table, sequences.shape[:-1]
        if table.holds_sequences:
            padded = np.zeros((*lead, table.length + -table.length % 8), np.uint8)
            padded[..., : table.length] = sequences
            words = np.zeros((*lead, padded.shape[-1] // 8), "<u8")
            for i in range(8):
                words |= padded[..., i::8].astype(np.uint64) << np.uint64(i * table.token_bits)
            values = words[..., None].view(np.uint8)[..., : table.token_bits].reshape(*lead, -1)
        else:
            hashes = mix(sequence_hashes(sequences)) >> np.uint64(64 - table.value_bits)
            values = hashes.astype("<u8")[..., None].view(np.uint8)
        return values[..., : -(-table.value_bits // 8)]

    def _read(self, state: State, keys: np.ndarray) -> np.ndarray:
        """uint8[S, bytes]: the XOR of the rows that each key's equation names."""
        table, (full, packed), size = self._table, state, len(keys)
        starts, masks = _equations(table, keys)
        rows = starts + np.arange(table.width)[:, None]
        samples, named = np.arange(size), _bits(masks)[: table.width, :, None]
        parts = [np.bitwise_xor.reduce(full[samples, rows] * named, 0)]
        if spare := table.value_bits % 8:
            rest = np.unpackbits(packed, 1, table.rows * spare).reshape(size, table.rows, spare)
            parts.append(np.packbits(np.bitwise_xor.reduce(rest[samples, rows] * named, 0), 1, "little"))
        return np.concatenate(parts, 1)


def _with_spare(count: int) -> int:
    return count + count // 8 + 16


def _equations(table: _Table, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each key's first row, and a mask that is never 0 of the rows from there on."""
    places, masks = (mix(mix(keys.astype(np.uint64)) + step) for step in steps(2))
    # The first and last rows lie in few windows, so the windows at the two ends get more keys.
    starts = ((places >> 32) * np.uint64(table.rows) >> 32).view(np.int64) - table.width // 2
    masks &= np.uint64(2**table.width - 1)
    return starts.clip(0, table.rows - table.width), np.maximum(masks, _ONE)


def _solve(table: _Table, keys: np.ndarray, values: np.ndarray) -> np.ndarray:
    """uint8[S, rows, bytes], from keys [S, N] and their values [S, N, bytes]."""
    size, depth = len(keys), values.shape[2]
    if not table.rows:
        return np.zeros((size, 0, depth), np.uint8)
    starts, masks = _equations(table, keys)
    slots, masks = (starts + table.rows * np.arange(size)[:, None]).ravel(), masks.ravel()
    values = values.reshape(-1, depth)
    pivots, targets = np.zeros(size * table.rows, np.uint64), np.zeros((size * table.rows, depth), np.uint8)
    owners = np.full(size * table.rows, -1)
    # Gaussian elimination of all equations at once. Each moves to its first row, and takes it if it is free.
    # Then that row's equation is subtracted, which leaves 0 of the one that took it and of a dependent one.
    while len(masks):
        zeros = np.bitwise_count(~masks & (masks - _ONE))
        slots, masks = slots + zeros, masks >> zeros
        if len(free := np.flatnonzero(pivots[slots] == 0)):
            np.maximum.at(owners, slots[free], free)  # The newest key wins, whatever the batch.
            winners = free[owners[slots[free]] == free]
            pivots[slots[winners]], targets[slots[winners]] = masks[winners], values[winners]
        masks ^= pivots[slots]
        left = np.flatnonzero(masks != 0)
        slots, masks = slots[left], masks[left]
        values = values.take(left, 0) ^ targets.take(slots, 0)

    by_row = np.ascontiguousarray(pivots.reshape(size, -1).T)
    solution = np.ascontiguousarray(targets.reshape(size, table.rows, depth).transpose(1, 2, 0))
    for row in reversed(range(table.rows - 1)):
        later = solution[row + 1 : row + WIDTH]
        solution[row] ^= np.bitwise_xor.reduce(later * _bits(by_row[row])[1 : len(later) + 1, None], 0)
    return solution.transpose(2, 0, 1)


def _bits(masks: np.ndarray) -> np.ndarray:
    """uint8[64, S], the lowest first."""
    octets = np.ascontiguousarray(masks.astype("<u8").view(np.uint8).reshape(-1, 8).T)
    return (octets[:, None] >> np.arange(8, dtype=np.uint8)[:, None] & 1).reshape(64, -1)
