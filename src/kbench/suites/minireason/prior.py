"""The prior over programs: what a cell's rule costs in bits, given the rules before it.

Each choice is predicted by a mixture of experts, such as "as the neighbour did". All start with the same
weight, and each gains by its share in predicting a choice. So a regular program soon costs almost nothing
a cell, and an irregular one little more than naming its cells outright.
"""

import functools
from dataclasses import dataclass, field, replace

import numpy as np

START = 0.25  # An expert's first weight, counted in choices.
RECENT = 8  # How many tables can be used again.


@dataclass(frozen=True, eq=False)
class Forecast:
    shares: np.ndarray  # float[experts, choices], summing to 1 over both.

    @classmethod
    def of(cls, votes: np.ndarray, weights: np.ndarray) -> "Forecast":
        """An expert that has no votes yet takes no part."""
        totals = votes.sum(axis=1)
        weights = weights * (totals > 0)
        return cls(votes * (weights / (np.maximum(totals, 1e-9) * weights.sum()))[:, None])

    @functools.cached_property
    def bits(self) -> np.ndarray:
        return np.asarray(-np.log2(np.maximum(self.shares.sum(axis=0), 1e-300)))

    def credit(self, choice: int) -> np.ndarray:
        return np.asarray(self.shares[:, choice] / self.shares[:, choice].sum())


@dataclass(frozen=True)
class Place:
    """An output cell's neighbour: the cell before it in its row or, at the start of one, above it."""

    axis: int
    neighbour: int | None

    @classmethod
    def of(cls, cell: int, shape: tuple[int, ...]) -> "Place":
        stride = 1
        for axis, side in enumerate(reversed(shape)):
            if cell // stride % side:
                return cls(axis, cell - stride)
            stride *= side
        return cls(0, None)


@dataclass(frozen=True, eq=False)
class TablePrior:
    """Which table a cell uses: its neighbour's, that of two cells back, any earlier one, or a new one."""

    chosen: tuple[int, ...] = ()
    weights: np.ndarray = field(default_factory=lambda: np.full(4, START))

    def forecast(self, place: Place, tables: int) -> Forecast:
        """Over the program's tables, and last a new one."""
        votes = np.zeros((4, tables + 1))
        if place.neighbour is not None:
            votes[0, self.chosen[place.neighbour]] = 1
            votes[1, list(self.chosen[-2:-1])] = 1
            votes[2] = np.bincount(self.chosen, minlength=tables + 1)
        votes[3, tables] = 1
        return Forecast.of(votes, self.weights)

    def recent(self) -> list[int]:
        return list(dict.fromkeys(reversed(self.chosen)))[:RECENT]

    def after(self, table: int, forecast: Forecast) -> "TablePrior":
        return TablePrior((*self.chosen, table), self.weights + forecast.credit(table) * bool(self.chosen))


@dataclass(frozen=True, eq=False)
class WirePrior:
    """Which input cell a slot of a rule reads, as a step from what the neighbour's slot read.

    The step is the last one again, the one before that, or any earlier one; or the cell is a near one,
    one of the least read, or any at all.
    """

    shape: tuple[int, ...]  # The input's.
    reads: np.ndarray  # int[input cells]
    wires: tuple[tuple[int, ...], ...] = ()  # By output cell. A slot that is not in use keeps its place.
    steps: tuple[tuple[int, ...], ...] = ((),) * 9  # For each of three slots along each of three axes.
    weights: np.ndarray = field(default_factory=lambda: np.full(6, START))

    def forecast(self, place: Place, slot: int) -> Forecast:
        cells, before = len(self.reads), self._before(place)
        votes = np.zeros((6, cells))
        origin = before[slot] if slot < len(before) else len(self.wires) % cells
        if steps := self.steps[3 * place.axis + slot] if slot < len(before) else ():
            reached = (origin + np.array(steps)) % cells
            votes[0, reached[-1]] = 1
            votes[1, reached[-2:-1]] = 1
            votes[2] = np.bincount(reached, minlength=cells)
        votes[3] = _nearness(self.shape, origin)
        votes[4] = self.reads == self.reads.min()
        votes[5] = 1
        return Forecast.of(votes, self.weights)

    def after(self, place: Place, wires: tuple[int, ...], forecasts: list[Forecast]) -> "WirePrior":
        before, steps, reads, weights = self._before(place), list(self.steps), self.reads.copy(), self.weights
        for slot, cell in enumerate(wires):
            reads[cell] += 1
            if slot < len(before):
                if steps[3 * place.axis + slot]:  # Until then, half the experts could not take part.
                    weights = weights + forecasts[slot].credit(cell)
                steps[3 * place.axis + slot] += (cell - before[slot],)
        carried = (*self.wires, wires + before[len(wires) :])
        return replace(self, reads=reads, wires=carried, steps=tuple(steps), weights=weights)

    def _before(self, place: Place) -> tuple[int, ...]:
        return () if place.neighbour is None else self.wires[place.neighbour]


@functools.lru_cache(maxsize=1024)
def _nearness(shape: tuple[int, ...], origin: int) -> np.ndarray:
    """Falls with the square of the distance, where each axis is a ring."""
    apart = np.abs(np.indices(shape).reshape(len(shape), -1).T - np.unravel_index(origin, shape))
    return np.asarray(1 / np.maximum(1, np.minimum(apart, np.array(shape) - apart).sum(axis=1)) ** 2)
