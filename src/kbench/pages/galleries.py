"""Drawing rows of small grids."""

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass

from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.figure import Figure

from kbench.core.figures import Gallery, Grid
from kbench.pages.charts import PAGE_WIDTH
from kbench.pages.sheets import clean

# No red among them: that is for the cross on a wrong cell.
_CATEGORIES = (
    *("#ffffff", "#3d4a5c", "#56b4e9", "#f0e442", "#009e73"),
    *("#e69f00", "#b9a0d8", "#0072b2", "#b8e0b0", "#a0a0a0"),
)
WRONG = "#ff2a1a"
_CELL, _GAP, _LINE, _LETTER = 0.085, 0.14, 0.15, 0.056  # Inches.


@dataclass(frozen=True)
class Square:
    column: int
    row: int
    colour: str
    wrong: bool
    text: str  # The category, where colour alone cannot tell it.


def squares(grid: Grid) -> Iterator[Square]:
    for y, row in enumerate(grid.cells):
        for x, category in enumerate(row):
            known = 0 <= category < len(_CATEGORIES)
            wrong = grid.wrong is not None and bool(grid.wrong[y][x])
            text = "" if known else str(category) if category > 0 else "?"
            yield Square(x, y, _CATEGORIES[category] if known else "#eeeeee", wrong, text)


def shape(grid: Grid) -> tuple[int, int]:
    """Columns and rows."""
    return max(map(len, grid.cells), default=0), len(grid.cells)


def gallery_figure(gallery: Gallery) -> Figure:
    """One set of axes for all grids, in inches from the top left: an axes for each would take seconds."""
    figure = Figure()
    axes = figure.add_axes((0, 0, 1, 1))
    corners, colours, crosses = [], [], []
    y, right = 0.05, 1.0
    for label, grids in gallery.rows:
        heading = textwrap.fill(clean(label), 100)
        axes.text(0.05, y, heading, va="top", fontsize=7.5, weight="bold")
        right = max(right, min(len(heading), 100) * 0.072)
        x, y, tallest = 0.05, y + _LINE * (heading.count("\n") + 1), 0.0
        for grid in grids:
            (columns, rows), caption = shape(grid), clean(grid.label)
            width = max(columns * _CELL, len(caption) * _LETTER)
            if x + width > PAGE_WIDTH and tallest:
                x, y, tallest = 0.05, y + tallest + 0.05, 0.0
            axes.text(x, y, caption, va="top", fontsize=6.5)
            for square in squares(grid):
                x0, y0 = x + square.column * _CELL, y + 0.12 + square.row * _CELL
                x1, y1 = x0 + _CELL, y0 + _CELL
                corners.append([(x0, y0), (x1, y0), (x1, y1), (x0, y1)])
                colours.append(square.colour)
                crosses += [[(x0, y0), (x1, y1)], [(x0, y1), (x1, y0)]] if square.wrong else []
                if square.text:
                    axes.text((x0 + x1) / 2, (y0 + y1) / 2, square.text, ha="center", va="center", fontsize=4)
            x, tallest = x + width + _GAP, max(tallest, 0.12 + rows * _CELL)
            right = max(right, x)
        y += tallest + _GAP
    axes.add_collection(PolyCollection(corners, facecolors=colours, edgecolors="#999999", linewidths=0.3))
    axes.add_collection(LineCollection(crosses, colors=WRONG, linewidths=0.8))
    axes.set(xlim=(0, right), ylim=(y, 0))
    axes.set_axis_off()
    figure.set_size_inches(right, y)
    return figure
