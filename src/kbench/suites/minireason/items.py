"""A task's training and test pairs: drawn from a function, or read from a JSON file.

The file is how a user's own task enters a protocol without its code.
"""

import hashlib
import json
import logging
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from kbench.core import seeds
from kbench.core.documents import canonical, check_format, check_schema, read_json, record
from kbench.core.errors import KbenchError
from kbench.suites.minireason.registers import (
    Function,
    Layout,
    Pair,
    applied,
    as_register,
    checked_cells,
    is_whole,
)

MAX_PAIRS = 100_000
MAX_TASK_CELLS = 2**23
LIBRARY_SEED = 0
FORMAT_VERSION = 1
MAX_BYTES = 128 * 2**20
_SPLIT = {"type": "array", "maxItems": MAX_PAIRS}
_SCHEMA = record({"train": _SPLIT, "test": _SPLIT}, {"format_version": {"const": FORMAT_VERSION}})
log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Pairs:
    inputs: np.ndarray  # uint16[S, input cells]
    outputs: np.ndarray  # uint16[S, output cells]

    def __len__(self) -> int:
        return len(self.inputs)

    def head(self, count: int | None) -> "Pairs":
        return Pairs(self.inputs[:count], self.outputs[:count])

    def listed(self, layout: Layout) -> list[Pair]:
        return [
            Pair(as_register(given, layout.input), as_register(expected, layout.output))
            for given, expected in zip(self.inputs, self.outputs, strict=True)
        ]


@dataclass(frozen=True, eq=False)
class Items:
    layout: Layout
    train: Pairs
    test: Pairs

    def sha256(self) -> str:
        forms = {"input": asdict(self.layout.input), "output": asdict(self.layout.output)}
        digest = hashlib.sha256(canonical({**forms, "train": len(self.train), "test": len(self.test)}))
        for cells in (self.train.inputs, self.train.outputs, self.test.inputs, self.test.outputs):
            digest.update(cells.astype("<u2").tobytes())
        return digest.hexdigest()

    def reported_overlap(self, name: str) -> int:
        """How many test inputs are training inputs too. Any at all get a warning."""
        seen = {row.tobytes() for row in self.train.inputs}
        if overlap := sum(row.tobytes() in seen for row in self.test.inputs):
            log.warning("%s: %d of %d test inputs are training inputs too.", name, overlap, len(self.test))
        return overlap


def check_sizes(name: str, layout: Layout, train: int, test: int) -> None:
    for kind, count, least in (("training", train, 0), ("test", test, 1)):
        if not is_whole(count, least, MAX_PAIRS):
            raise KbenchError(f"{name}: {kind} pairs must number {least} to {MAX_PAIRS:,}, not {count!r}.")
    if (cells := (train + test) * (layout.input.cells + layout.output.cells)) > MAX_TASK_CELLS:
        raise KbenchError(f"{name}: its pairs hold {cells:,} cells, past the limit of {MAX_TASK_CELLS:,}.")


def check_supply(name: str, layout: Layout, seed: int, train: int, test: int) -> None:
    free = len(_free_cells(layout))
    if not _as_the_library(layout, seed) and train + test > (supply := layout.input.categories**free):
        raise KbenchError(
            f"{name}: {train:,} training and {test:,} test pairs need {train + test:,} distinct inputs, but "
            f"only {supply:,} exist ({free} random cells of {layout.input.categories} categories). "
            "Ask for fewer pairs."
        )


def generate(name: str, function: Function, layout: Layout, seed: int, train: int, test: int) -> Items:
    check_sizes(name, layout, train, test)
    check_supply(name, layout, seed, train, test)
    if _as_the_library(layout, seed):
        inputs = {"test": _library_inputs(name, 0, test), "training": _library_inputs(name, 1, train)}
    else:
        # The test inputs come first, so that they are the same along a learning curve.
        taken: set[bytes] = set()
        inputs = {
            "test": _distinct_inputs(seeds.stream(seed, "minireason", name, "test"), layout, test, taken),
            "training": _distinct_inputs(
                seeds.stream(seed, "minireason", name, "train"), layout, train, taken
            ),
        }

    def pairs(kind: str) -> Pairs:
        where = f"{name}: the task function, for {kind}"
        return Pairs(inputs[kind], applied(function, inputs[kind], layout, where))

    return Items(layout, pairs("training"), pairs("test"))


def _as_the_library(layout: Layout, seed: int) -> bool:
    return seed == LIBRARY_SEED and layout == Layout()


def _library_inputs(name: str, training: int, count: int) -> np.ndarray:
    tails = b"".join(hashlib.sha256(f"{name}:{training}:{i}".encode()).digest()[16:] for i in range(count))
    return (np.frombuffer(tails, np.uint8).reshape(count, 16) & 1).astype(np.uint16)


def _free_cells(layout: Layout) -> list[int]:
    return [i for i in range(layout.input.cells) if not layout.template or layout.template[i] is None]


def _distinct_inputs(bits: np.random.PCG64, layout: Layout, count: int, taken: set[bytes]) -> np.ndarray:
    """The stream's first `count` inputs that are not yet taken. The size of a draw changes nothing."""
    free = _free_cells(layout)
    inputs = np.empty((count, layout.input.cells), np.uint16)
    inputs[:] = [value or 0 for value in layout.template] if layout.template else 0
    drawn: list[np.ndarray] = []
    while len(drawn) < count:
        for row in seeds.below(bits, layout.input.categories, (max(count, 256), len(free))).astype(np.uint16):
            if len(drawn) < count and (key := row.tobytes()) not in taken:
                taken.add(key)
                drawn.append(row.copy())
    inputs[:, free] = np.reshape(drawn, (count, len(free)))
    return inputs


def encode(items: Items) -> bytes:
    """One line with no line end, so that its digest survives a checkout on any platform."""
    splits = {"train": items.train, "test": items.test}
    listed = {name: [pair._asdict() for pair in pairs.listed(items.layout)] for name, pairs in splits.items()}
    return json.dumps({"format_version": FORMAT_VERSION, **listed}, separators=(",", ":")).encode()


def read(path: Path, layout: Layout, train: int, test: int) -> Items:
    """The file's first `train` training pairs and first `test` test pairs."""
    document = read_json(path, MAX_BYTES)
    check_format(document, FORMAT_VERSION, path)
    check_schema(document, _SCHEMA, path)

    def side(split: str, count: int, name: str) -> np.ndarray:
        expected = getattr(layout, name)
        cells = np.empty((count, expected.cells), np.uint16)
        for i, pair in enumerate(document[split][:count]):
            if not isinstance(pair, dict) or set(pair) != {"input", "output"}:
                raise KbenchError(f'{path}: {split}[{i}]: should be an object of "input" and "output".')
            try:
                cells[i] = checked_cells(pair[name], expected, "")
            except KbenchError as error:
                cause = str(error).removeprefix(" returned ")
                raise KbenchError(f"{path}: {split}[{i}].{name}: holds {cause}") from None
        return cells

    def pairs(split: str, count: int) -> Pairs:
        if count > (held := len(document[split])):
            raise KbenchError(
                f"{path}: {split}: holds {held:,} pairs, but {count:,} are asked for. "
                "Ask for fewer, or freeze the collection again with more."
            )
        return Pairs(side(split, count, "input"), side(split, count, "output"))

    return Items(layout, pairs("train", train), pairs("test", test))
