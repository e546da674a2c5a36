"""Putting samples to a model, so that it learns nothing but what its methods' arguments say.

The truth is the centre of its edits, so the nine candidates together would give it away. The model gets
one at a time, in an order shuffled for each sample, and only ever copies.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from kbench.core import seeds
from kbench.core.columns import to_arrow
from kbench.core.errors import KbenchError
from kbench.core.outputs import checked_array
from kbench.models.options import whole
from kbench.suites.keyed.items import Samples
from kbench.suites.keyed.shapes import NEGATIVES, Chunk, Shape, power_of_two_within

CANDIDATES = 1 + NEGATIVES
SCORE_COLUMNS = [f"score_{i}" for i in range(CANDIDATES)]  # The truth, then the negatives in their order.
_BATCH_TOKENS = 2**20
_BATCH_SAMPLES = 2048


def batch_size(model: Any, shape: Shape) -> int:
    """The model's own, or as many samples as stay near the processor's cache."""
    own = getattr(model, "batch_size", None)
    if own is None:
        tokens = (shape.n_items + CANDIDATES) * (shape.length + 1)
        return power_of_two_within(
            min(_BATCH_SAMPLES, getattr(model, "batch_tokens", _BATCH_TOKENS) // tokens)
        )
    return whole("The model's batch_size", own)


def call_order(chunk: Chunk, start: int, size: int) -> np.ndarray:
    """int64[S, 9]: which candidate each call of `score` gets. 0 is the truth."""
    shape = chunk.shape
    bits = seeds.stream(chunk.seed, "keyed order", shape.name, shape.key_space, chunk.split, chunk.index)
    bits.advance(start * CANDIDATES)
    return seeds.shuffled(bits, (size, CANDIDATES))


def ask(model: Any, task: str, chunk: Chunk, samples: Samples, batch: int, offset: int = 0) -> pa.Table:
    """The raw outputs for `samples`, which are the chunk's rows from `offset` on."""
    size, shape = len(samples), chunk.shape
    order = call_order(chunk, offset, size)
    scores, bits, tokens = np.empty((CANDIDATES, size)), np.empty(size, np.int64), []
    for start in range(0, size, batch):
        rows, first_row = slice(start, start + batch), chunk.first_row + offset + start
        part = samples[rows]
        state = model.write(part.keys.copy(), part.sequences.copy())
        measured = state_bytes(state, len(part))
        bits[rows] = -1 if measured is None else 8 * measured // len(part)
        tokens.append(recalled(model, state, part, shape, task, first_row))
        scores[:, rows] = scored(model, state, part, order[rows], task, first_row).T
        del state  # Or two would be held at once.

    columns: dict[str, np.ndarray] = dict(zip(SCORE_COLUMNS, scores, strict=True))
    if bits.min() >= 0:
        columns["state_bits"] = bits
    if tokens[0].shape[1]:
        columns["recall"] = np.concatenate(tokens)
    return pa.table({name: to_arrow(array) for name, array in columns.items()})


def recalled(model: Any, state: Any, samples: Samples, shape: Shape, task: str, first_row: int) -> np.ndarray:
    """uint8[S, L], or [S, 0] for a model without `recall`."""
    if not callable(getattr(model, "recall", None)):
        return np.empty((len(samples), 0), np.uint8)
    returned = model.recall(state, samples.query_keys())
    return _checked_tokens(returned, len(samples), shape, f"{task}: recall", first_row).astype(np.uint8)


def scored(
    model: Any, state: Any, samples: Samples, order: np.ndarray, task: str, first_row: int
) -> np.ndarray:
    """float64[S, 9]: the truth's score, then the negatives'. They are asked for in `order` [S, 9]."""
    assert samples.candidates is not None
    size, keys = len(samples), samples.query_keys()
    nine = np.concatenate([samples.truth()[:, None], samples.candidates], axis=1).reshape(
        size * CANDIDATES, -1
    )
    scores = np.empty(size * CANDIDATES)
    for chosen in order.T + np.arange(size) * CANDIDATES:
        returned = model.score(state, keys.copy(), nine.take(chosen, axis=0))
        scores[chosen] = _checked_scores(returned, size, f"{task}: score", first_row)
    return scores.reshape(size, CANDIDATES)


def state_bytes(state: Any, samples: int) -> int | None:
    """The bytes in a state's arrays, or None unless it is all arrays with a row for each sample."""
    if isinstance(state, Mapping | tuple | list):
        parts = state.values() if isinstance(state, Mapping) else state
        sizes = [state_bytes(part, samples) for part in parts]
        return None if None in sizes else sum(filter(None, sizes))
    shape = getattr(state, "shape", None)
    if not isinstance(shape, tuple) or shape[:1] != (samples,) or getattr(state, "is_sparse", False):
        return None
    if getattr(getattr(state, "dtype", None), "hasobject", False):  # Only the pointers would be counted.
        return None
    return getattr(state, "nbytes", None)


def _checked_scores(returned: Any, size: int, where: str, first_row: int) -> np.ndarray:
    scores = checked_array(returned, (size,), where, first_row)
    if scores.dtype != np.float64 and scores.dtype.itemsize >= 8:
        # Python compares an integer with a float exactly, which NumPy does not.
        for row in np.flatnonzero((scores > 2**53) | (scores < -(2**53)) | (scores.dtype.kind == "f")):
            if (value := scores[row].item()) != float(value):
                raise KbenchError(
                    f"{where} returned {value} for row {first_row + row}. Scores are kept as float64, which "
                    "would round it and could make false ties. Return float64, or integers up to 2**53."
                )
    return scores


def _checked_tokens(returned: Any, size: int, shape: Shape, where: str, first_row: int) -> np.ndarray:
    tokens = checked_array(returned, (size, shape.length), where, first_row)
    wrong = (tokens < 0) | (tokens >= np.uint16(shape.vocabulary))
    if tokens.dtype.kind == "f":
        wrong |= tokens != np.floor(tokens)
    if wrong.any():
        row, position = np.argwhere(wrong)[0]
        raise KbenchError(
            f"{where} returned {tokens[row, position]} for row {first_row + row}. "
            f"Tokens are whole numbers from 0 to {shape.vocabulary - 1}."
        )
    return tokens
