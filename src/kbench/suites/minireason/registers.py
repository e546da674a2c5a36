"""Registers, pairs, and the layout that a task declares for them."""

import math
import numbers
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from kbench.core.errors import KbenchError
from kbench.core.outputs import checked_array

MAX_AXES = 3
MAX_CELLS = 4096
MAX_CATEGORIES = 2**16

Register: TypeAlias = tuple[Any, ...]  # Integers; in 2D and 3D, nested tuples of them.
Function: TypeAlias = Callable[[Register], Any]
F = TypeVar("F", bound=Callable[..., Any])


class Pair(NamedTuple):
    input: Register
    output: Register


@dataclass(frozen=True)
class Form:
    """A register's shape. Each cell holds a value from 0 to `categories` - 1."""

    shape: tuple[int, ...] = (16,)
    categories: int = 2

    @property
    def cells(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Layout:
    """All that a solver may know of a task, beyond its training pairs."""

    input: Form = Form()
    output: Form = Form()
    template: tuple[int | None, ...] | None = None  # The input's cells row by row; None where random.


def task(
    shape: int | Sequence[int] | None = None,
    categories: int = 2,
    *,
    output_shape: int | Sequence[int] | None = None,
    output_categories: int | None = None,
    template: Sequence[Any] | None = None,
) -> Callable[[F], F]:
    """Declare the registers of a task function that is not from 16 bits to 16 bits.

    The output is like the input unless it is described too. `template` is an input with None in the
    cells that are to be random; it gives the shape where that is left out.
    """
    if callable(shape):
        raise KbenchError("@task needs brackets, as in @task(shape=(4, 4)).")
    if shape is None:
        shape = 16 if template is None else np.array(template, object).shape
    given = form(shape, categories)
    output = form(
        given.shape if output_shape is None else output_shape,
        categories if output_categories is None else output_categories,
    )
    layout = Layout(given, output, flat_template(template, given))

    def declare(function: F) -> F:
        function.layout = layout  # type: ignore[attr-defined]
        return function

    return declare


def form(shape: Any, categories: Any) -> Form:
    sides = tuple(shape) if isinstance(shape, Iterable) else (shape,)
    if not 1 <= len(sides) <= MAX_AXES or not all(is_whole(side, 1, MAX_CELLS) for side in sides):
        raise KbenchError(f"shape: {shape!r:.80} should be 1 to {MAX_AXES} lengths from 1 to {MAX_CELLS:,}.")
    if not is_whole(categories, 2, MAX_CATEGORIES):
        raise KbenchError(f"categories: {categories!r:.80} should be a number from 2 to {MAX_CATEGORIES:,}.")
    checked = Form(tuple(map(int, sides)), int(categories))
    if checked.cells > MAX_CELLS:
        raise KbenchError(f"shape: {checked.cells:,} cells are past the limit of {MAX_CELLS:,}.")
    return checked


def flat_template(template: Any, of: Form) -> tuple[int | None, ...] | None:
    if template is None:
        return None
    cells = np.array(template, object)
    if cells.shape != of.shape:
        raise KbenchError(f"template: has shape {cells.shape}, but the input has shape {of.shape}.")
    for value in cells.flat:
        if value is not None and not is_whole(value, 0, of.categories - 1):
            raise KbenchError(
                f"template: {value!r:.40} should be a value from 0 to {of.categories - 1}, "
                "or None (null in JSON) for a random cell."
            )
    flat = tuple(None if value is None else int(value) for value in cells.flat)
    return flat if any(value is not None for value in flat) else None


def is_whole(value: Any, least: int, most: int) -> bool:
    return isinstance(value, numbers.Integral) and least <= int(value) <= most


def as_register(cells: np.ndarray, of: Form) -> Register:
    """From int[cells]."""
    return tuple(cells.tolist()) if len(of.shape) == 1 else _nested(cells.reshape(of.shape).tolist())


def _nested(rows: list[Any]) -> Register:
    return tuple(map(_nested, rows)) if isinstance(rows[0], list) else tuple(rows)


def checked_cells(returned: Any, expected: Form, where: str) -> list[int]:
    """A register's cells, row by row. `where` names who returned it, and for which input."""
    values: list[int] = checked_array(returned, expected.shape, where).ravel().tolist()
    for value in set(values):
        if not 0 <= value < expected.categories or value != int(value):
            raise KbenchError(
                f"{where} returned the value {value}, where whole numbers from 0 to "
                f"{expected.categories - 1} are expected."
            )
    return values


def applied(function: Function, inputs: np.ndarray, layout: Layout, where: str) -> np.ndarray:
    """A function's checked outputs uint16[S, output cells], for inputs [S, input cells]."""
    outputs = np.empty((len(inputs), layout.output.cells), np.uint16)
    for i, cells in enumerate(inputs):
        returned = function(as_register(cells, layout.input))
        outputs[i] = checked_cells(returned, layout.output, f"{where} input {i},")
    return outputs
