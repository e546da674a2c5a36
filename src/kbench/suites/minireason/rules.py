"""The default solver: a beam search for the program that describes the training pairs in the fewest bits.

It knows no task. A program gives each output cell a table and the input cells that index it. Cells can share
a table, and then share their evidence for it too. An entry costs its bits once, when a pair first needs it.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from kbench.core.errors import KbenchError
from kbench.suites.minireason.baselines import BuiltIn, Zeros
from kbench.suites.minireason.model import Predictor
from kbench.suites.minireason.prior import Forecast, Place, TablePrior, WirePrior
from kbench.suites.minireason.registers import Layout, Pair, Register, as_register, is_whole

MAX_BEAM = 4096
MARGIN = 24  # A program that falls this many bits behind the best is dropped.
OPENING = 16  # How many times wider the beam is for the first two cells.
_TICKS = 2**20  # Costs are compared in whole ticks, so that the last bit of a logarithm breaks no tie.
UNKNOWN = -1
MAX_COMBINATIONS = 50_000  # Of input cells. Rules with more than this to try are left out.
MAX_ENTRIES = 2**16  # Of one table.
MAX_FITS = 512  # Kept for one output cell and one number of inputs.
_FIRST_ROWS = 24  # Most combinations fail on these, so the other pairs are checked on few.
_WORK = 2**20  # The most keys that are held for a cell's fits.


@dataclass(frozen=True, eq=False)
class Fits:
    """Ordered choices of input cells on which equal values always go with equal outputs."""

    wires: np.ndarray  # int[W, arity]
    keys: np.ndarray  # int[W, P]: each training pair's place in a table.
    first: np.ndarray  # bool[W, P]: no earlier pair has that key.
    plain: np.ndarray  # bool[W]: no cell is read twice.

    def matching(self, table: np.ndarray, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The fits that agree with a table, and how many unknown entries each would fill."""
        entries = table[self.keys]
        unknown = entries == UNKNOWN
        # A new table that reads a cell twice would only be a smaller table in disguise.
        allowed = self.plain | (table.max() > UNKNOWN)
        agreeing = np.flatnonzero((unknown | (entries == outputs)).all(axis=1) & allowed)
        return agreeing, (unknown & self.first).sum(axis=1)[agreeing]


class Combinations:
    """All choices of `arity` input cells. A cell may be read twice, as where two strides cross."""

    def __init__(self, inputs: np.ndarray, categories: int, arity: int) -> None:
        self.inputs, self.categories, self.arity = inputs, categories, arity
        sets = list(itertools.combinations_with_replacement(range(inputs.shape[1]), arity))
        self.wires = np.array(sets, np.intp).reshape(len(sets), arity)
        self.earliest = _earliest(self._keys(self.wires, _FIRST_ROWS))

    @staticmethod
    def affordable(cells: int, categories: int, arity: int) -> bool:
        return math.comb(cells + arity - 1, arity) <= MAX_COMBINATIONS and categories**arity <= MAX_ENTRIES

    def fitting(self, outputs: np.ndarray) -> Fits:
        """The fits for one output cell, whose values are int[P]."""
        wires, earliest, rows = self.wires, self.earliest, _FIRST_ROWS
        while True:
            kept = np.flatnonzero((outputs[earliest] == outputs[:rows]).all(axis=1))
            if len(kept) > (most := max(8, min(MAX_FITS, _WORK // min(4 * rows, len(outputs))))):
                # The smallest tables, and among those the most compact sets of cells.
                entries = (earliest[kept] == np.arange(earliest.shape[1])).sum(axis=1)
                kept = kept[np.lexsort((np.ptp(wires[kept], axis=1), entries))[:most]]
            wires, earliest = wires[kept], earliest[kept]
            if rows >= len(outputs) or not len(wires):
                break
            rows *= 4
            earliest = _earliest(self._keys(wires, rows))
        orders = list(itertools.permutations(range(self.arity)))
        first = (earliest == np.arange(earliest.shape[1])).reshape(len(earliest), len(outputs))
        plain = np.count_nonzero(np.diff(wires, axis=1) == 0, axis=1) == 0
        wires = np.concatenate([wires[:, list(order)] for order in orders])
        # Where a cell is read twice, two orders are the same.
        once = np.sort(np.unique(wires @ self.inputs.shape[1] ** np.arange(self.arity), return_index=True)[1])
        origin = once % max(1, len(first))
        return Fits(wires[once], self._keys(wires[once], len(outputs)), first[origin], plain[origin])

    def _keys(self, wires: np.ndarray, rows: int) -> np.ndarray:
        columns = self.inputs[:rows].T
        keys = np.zeros((len(wires), columns.shape[1]), np.intp)
        for slot in range(self.arity):
            keys = keys * self.categories + columns[wires[:, slot]]
        return keys


def _earliest(keys: np.ndarray) -> np.ndarray:
    """For each of keys[W, P], the first column of its row that holds the same key."""
    order = np.argsort(keys, axis=1, kind="stable")
    starts = np.diff(np.take_along_axis(keys, order, axis=1), axis=1, prepend=-1) != 0
    leaders = np.maximum.accumulate(starts * np.arange(keys.shape[1]), axis=1)
    earliest = np.empty_like(order)
    np.put_along_axis(earliest, order, np.take_along_axis(order, leaders, axis=1), axis=1)
    return earliest


@dataclass(frozen=True, eq=False)
class Table:
    arity: int
    entries: np.ndarray | None  # int[categories ** arity]. None: no rule, and the values are spelt out.


@dataclass(frozen=True, eq=False)
class Program:
    bits: float
    tables: tuple[Table, ...]
    choices: TablePrior
    wiring: WirePrior
    signature: int = 0  # The same for programs that differ only in the order of a rule's inputs.


@dataclass(frozen=True, eq=False)
class _Branch:
    """The ways to go on from one program with one table."""

    program: Program
    index: int  # The table's, in the program. One past the end for a new one.
    table: Table
    fits: np.ndarray
    bits: np.ndarray
    choice: Forecast
    slots: list[Forecast]


class Search:
    def __init__(self, layout: Layout, beam: int, arities: list[int]) -> None:
        self.layout, self.beam, self.place = layout, beam, Place(0, None)
        size = layout.input.categories
        copying = np.where(np.arange(size) < layout.output.categories, np.arange(size), UNKNOWN)
        self.fresh = [Table(arity, np.full(size**arity, UNKNOWN, np.int32)) for arity in arities]
        self.fresh += [Table(1, copying.astype(np.int32)), Table(0, None)]
        wiring = WirePrior(layout.input.shape, np.zeros(layout.input.cells, np.int64))
        self.programs = [Program(0.0, (), TablePrior(), wiring)]

    def extend(self, cell: int, values: np.ndarray, fits: Mapping[int, Fits]) -> None:
        """Give the programs a rule for the next output cell, whose training values are int[P]."""
        self.place = Place.of(cell, self.layout.output.shape)
        # It takes two cells to set a pattern, and only the third shows which patterns go on.
        beam = self.beam * (OPENING if cell < 2 else 1)
        matches: dict[Table, tuple[np.ndarray, np.ndarray]] = {}
        branches = [b for program in self.programs for b in self._branches(program, values, fits, matches)]
        bits = np.concatenate([branch.bits for branch in branches])
        owners = np.repeat(np.arange(len(branches)), [len(branch.fits) for branch in branches])
        rows = np.concatenate([branch.fits for branch in branches])
        near = np.flatnonzero(bits <= bits.min() + MARGIN)
        best: dict[tuple[int, ...], tuple[float, _Branch, int]] = {}
        for i in near[np.argsort(np.rint(bits[near] * _TICKS), kind="stable")[: 6 * beam]].tolist():
            branch, row = branches[owners[i]], int(rows[i])
            wires = fits[branch.table.arity].wires[row].tolist() if branch.table.arity else []
            new = self.fresh.index(branch.table) + 1 if branch.index == len(branch.program.tables) else 0
            # Twins merge a cell late, since the order of a rule's inputs decides how a pattern goes on.
            key = (
                hash((branch.program.signature, branch.index, new, *sorted(wires))),
                *([] if new else wires),
            )
            if twin := best.get(key):
                best[key] = (-float(np.logaddexp2(-twin[0], -bits[i])), *twin[1:])
            else:
                best[key] = (float(bits[i]), branch, row)
        ranked = sorted(best.items(), key=lambda item: round(item[1][0] * _TICKS))[:beam]
        known: dict[tuple[int, bytes], Table] = {}
        self.programs = [self._taken(key[0], *way, values, fits, known) for key, way in ranked]

    def _branches(
        self,
        program: Program,
        values: np.ndarray,
        fits: Mapping[int, Fits],
        matches: dict[Table, tuple[np.ndarray, np.ndarray]],
    ) -> Iterator[_Branch]:
        count = len(program.tables)
        choice = program.choices.forecast(self.place, count)
        slots: list[Forecast] = []
        old = [(i, program.tables[i], 0.0) for i in program.choices.recent()]
        for index, table, naming in [*old, *((count, new, math.log2(len(self.fresh))) for new in self.fresh)]:
            if table not in matches:
                matches[table] = self._matching(table, values, fits[table.arity])
            rows, bits = matches[table]
            if len(rows):
                bits = bits + (program.bits + choice.bits[index] + naming)
                for slot in range(table.arity):
                    if slot == len(slots):
                        slots.append(program.wiring.forecast(self.place, slot))
                    bits += slots[slot].bits[fits[table.arity].wires[rows, slot]]
                yield _Branch(program, index, table, rows, bits, choice, slots)

    def _matching(self, table: Table, values: np.ndarray, fits: Fits) -> tuple[np.ndarray, np.ndarray]:
        categories = self.layout.output.categories
        if table.entries is not None:
            rows, filled = fits.matching(table.entries, values)
            return rows, filled * math.log2(categories)
        # The Krichevsky-Trofimov code, which learns how common each value is.
        nats = math.lgamma(len(values) + categories / 2) - math.lgamma(categories / 2)
        nats -= sum(math.lgamma(n + 0.5) - math.lgamma(0.5) for n in np.unique_counts(values).counts.tolist())
        return np.zeros(1, np.intp), np.array([nats / math.log(2)])

    def _taken(
        self,
        signature: int,
        bits: float,
        branch: _Branch,
        row: int,
        values: np.ndarray,
        fits: Mapping[int, Fits],
        known: dict[tuple[int, bytes], Table],
    ) -> Program:
        program, table = branch.program, branch.table
        wires: tuple[int, ...] = ()
        if table.entries is not None:
            entries = table.entries.copy()
            entries[fits[table.arity].keys[row]] = values
            # Equal tables are one object, so that they are matched once for the next cell.
            table = known.setdefault((table.arity, entries.tobytes()), Table(table.arity, entries))
            wires = tuple(fits[table.arity].wires[row].tolist())
        return Program(
            bits,
            (*program.tables[: branch.index], table, *program.tables[branch.index + 1 :]),
            program.choices.after(branch.index, branch.choice),
            program.wiring.after(self.place, wires, branch.slots),
            signature,
        )


class RuleSearch(BuiltIn):
    """Searches for the shortest program that reads each output cell from a few input cells."""

    def __init__(self, arity: int = 3, beam: int = 16) -> None:
        for name, value, most in (("arity", arity, 3), ("beam", beam, MAX_BEAM)):
            if not is_whole(value, 1, most):
                raise KbenchError(f"rules: {name} must be a whole number from 1 to {most:,}, not {value!r}.")
        self.arity, self.beam = arity, beam

    def fit(self, pairs: Sequence[Pair], progress: Callable[..., None] | None = None) -> Predictor:
        layout, inputs, outputs = self._arrays(pairs)
        if not pairs:
            zeros = Zeros()
            zeros.prepare(layout)
            return zeros.fit(pairs)
        cells, categories = layout.input.cells, layout.input.categories
        arities = [k for k in range(self.arity + 1) if Combinations.affordable(cells, categories, k)]
        sets = {k: Combinations(inputs, categories, k) for k in arities}
        # A search for each limit on a rule's inputs, so that wide rules cannot crowd narrow ones out.
        searches = {k: Search(layout, self.beam, arities[: i + 1]) for i, k in enumerate(arities) if k}
        for cell, values in enumerate(outputs.T):
            fits = {k: sets[k].fitting(values) for k in arities}
            for search in searches.values():
                search.extend(cell, values, fits)
        commonest = [int(np.bincount(values).argmax()) for values in outputs.T]
        best = searches[1].programs[0]
        for arity, search in searches.items():
            best = min(best, search.programs[0], key=lambda program: round(program.bits, 6))
            if progress:
                progress(_predictor(best, layout, commonest), step=arity, bits=round(best.bits, 3))
        return _predictor(best, layout, commonest)


def _predictor(program: Program, layout: Layout, commonest: list[int]) -> Predictor:
    """Where a cell has no rule, or its table no entry, it gets its commonest training value."""
    lookups = []
    for table in program.tables:
        entries = np.empty(0) if table.entries is None else table.entries
        known = entries.reshape((layout.input.categories,) * table.arity) if len(entries) else entries
        lookups.append({key: int(value) for key, value in np.ndenumerate(known) if value != UNKNOWN})
    rules = [
        (lookups[index], wires[: program.tables[index].arity], default)
        for index, wires, default in zip(program.choices.chosen, program.wiring.wires, commonest, strict=True)
    ]

    def predict(register: Register) -> Register:
        cells = np.ravel(register).tolist()
        values = [lookup.get(tuple([cells[i] for i in wires]), default) for lookup, wires, default in rules]
        return as_register(np.array(values), layout.output)

    return predict
