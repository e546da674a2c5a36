"""Figures and tables as data. A suite says what to show; `kbench.pages` draws it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Point:
    x: float | str  # Text makes the axis categorical.
    value: float
    interval: tuple[float, float] | None = None
    values: Sequence[float] = ()  # A group's replicates, each drawn as a small point.


@dataclass(frozen=True)
class Series:
    label: str  # One label has one colour throughout a report.
    points: Sequence[Point]
    variant: str = ""  # Tells apart series of one label in a panel, by line style.


@dataclass(frozen=True)
class Panel:
    """`line` draws interval bands; `dots` and `bars` draw error bars."""

    title: str
    x_label: str
    y_label: str
    series: Sequence[Series]
    kind: Literal["line", "dots", "bars"] = "line"
    log_x: bool = False
    fraction: bool = True  # The values run from 0 to 1.
    levels: Mapping[str, float] = field(default_factory=dict)  # Labelled lines, such as chance.
    limits: Sequence[Series] = ()  # Labelled curves over numbers that no result can pass, such as a ceiling.
    log_y: bool = False


@dataclass(frozen=True)
class Chart:
    name: str  # The stem of its files.
    title: str
    caption: str
    panels: Sequence[Panel]


@dataclass(frozen=True)
class Grid:
    """Cells of small categories, [rows][columns]. `wrong` has the same shape and marks cells."""

    label: str
    cells: Sequence[Sequence[int]]
    wrong: Sequence[Sequence[bool]] | None = None


@dataclass(frozen=True)
class Gallery:
    name: str
    title: str
    caption: str
    rows: Sequence[tuple[str, Sequence[Grid]]]  # A label and its grids, side by side.


@dataclass(frozen=True)
class Table:
    name: str
    title: str
    caption: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str | int | float]]


Exhibit = Chart | Gallery | Table
