"""The built-in solvers that mark the floor."""

from collections.abc import Sequence

import numpy as np

from kbench.core import seeds
from kbench.core.errors import KbenchError
from kbench.suites.minireason.model import Predictor
from kbench.suites.minireason.registers import Form, Layout, Pair, Register, as_register, is_whole


class BuiltIn:
    fingerprint = "1"
    parallel = False  # A task takes less time than starting a process.
    layout: Layout | None = None

    def prepare(self, layout: Layout) -> None:
        self.layout = layout

    def _arrays(self, pairs: Sequence[Pair]) -> tuple[Layout, np.ndarray, np.ndarray]:
        """The layout (unprepared, as the pairs show it), and the inputs and outputs as int64[P, cells]."""
        inputs, outputs = (np.array([pair[side] for pair in pairs], np.int64) for side in (0, 1))
        if not (layout := self.layout):
            if not pairs:
                raise KbenchError("With no pairs to show the registers' shapes, call prepare(layout) first.")
            input_form, output_form = (Form(a.shape[1:], max(2, int(a.max()) + 1)) for a in (inputs, outputs))
            layout = Layout(input_form, output_form)
        return layout, inputs.reshape(-1, layout.input.cells), outputs.reshape(-1, layout.output.cells)


class Zeros(BuiltIn):
    """Answers 0 in every cell."""

    def fit(self, pairs: Sequence[Pair]) -> Predictor:
        output_form = self._arrays(pairs)[0].output
        zeros = as_register(np.zeros(output_form.cells, np.int64), output_form)
        return lambda register: zeros


class Identity(BuiltIn):
    """Copies the input cell by cell, with 0 where it has no cell or its value does not fit."""

    def fit(self, pairs: Sequence[Pair]) -> Predictor:
        output_form = self._arrays(pairs)[0].output

        def predict(register: Register) -> Register:
            copied, cells = np.ravel(register)[: output_form.cells], np.zeros(output_form.cells, np.int64)
            cells[: len(copied)] = np.where(copied < output_form.categories, copied, 0)
            return as_register(cells, output_form)

        return predict


class Random(BuiltIn):
    """Answers uniformly at random, and alike for the same input."""

    def __init__(self, seed: int = 0) -> None:
        if not is_whole(seed, 0, 2**53 - 1):
            raise KbenchError(f"random: seed must be a whole number from 0 to 2^53 - 1, not {seed!r}.")
        self.seed = seed

    def fit(self, pairs: Sequence[Pair]) -> Predictor:
        output_form = self._arrays(pairs)[0].output

        def predict(register: Register) -> Register:
            bits = seeds.stream(self.seed, "random solver", str(np.ravel(register).tolist()))
            return as_register(seeds.below(bits, output_form.categories, output_form.cells), output_form)

        return predict


class Nearest(BuiltIn):
    """Gives the output of the training input at the least Hamming distance, the first of equals."""

    def fit(self, pairs: Sequence[Pair]) -> Predictor:
        if not pairs:
            raise KbenchError("nearest needs at least one training pair.")
        layout, inputs, _ = self._arrays(pairs)
        planes = np.arange((layout.input.categories - 1).bit_length())[:, None, None]
        word = np.dtype(np.uint16 if layout.input.cells <= 16 else np.uint64)

        def packed(cells: np.ndarray) -> np.ndarray:
            """[planes, words, S]. Two cells differ if any of their bit planes do."""
            bits = np.packbits(cells >> planes & 1, axis=-1)
            padded = np.zeros((*bits.shape[:2], -(-bits.shape[2] // word.itemsize) * word.itemsize), np.uint8)
            padded[:, :, : bits.shape[2]] = bits
            return np.ascontiguousarray(padded.view(word).swapaxes(1, 2))

        known = packed(inputs)

        def predict(register: Register) -> Register:
            differing = known ^ packed(np.ravel(register)[None])
            counts = np.bitwise_count(np.bitwise_or.reduce(differing) if len(planes) > 1 else differing[0])
            distances = counts.sum(axis=0, dtype=np.uint16) if len(counts) > 1 else counts[0]
            return pairs[int(distances.argmin())][1]

        return predict
