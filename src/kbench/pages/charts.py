"""Laying out a chart or a gallery as one figure for a paper."""

import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from matplotlib.artist import Artist
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from kbench.core.figures import Chart, Gallery, Grid, Matrix
from kbench.pages.matrices import matrix_figure
from kbench.pages.panels import (
    ARROWS,
    DASHES,
    GREY,
    HATCHES,
    LIMIT,
    PAGE_WIDTH,
    Palette,
    PaperFigure,
    draw_panel,
    line_style,
    slant,
    title,
)
from kbench.pages.plots import Plot
from kbench.pages.tables import clean

HEIGHT = 1.75  # Inches of a panel's axes.
_LEFT, _RIGHT, _LINE = 0.52, 0.14, 0.135


def chart_figure(chart: Chart, palette: Palette) -> Figure:
    """All panels in rows, over one legend that is no taller than they are."""
    plots, palette = [Plot(panel) for panel in chart.panels], palette.within(chart)
    width = max(plot.width for plot in plots)
    across = max(1, min(len(plots), int((PAGE_WIDTH + 0.1) / (width + _left(plots, width) + _RIGHT))))
    rows = math.ceil(len(plots) / across)
    across = math.ceil(len(plots) / rows)  # Even rows.
    width = max(width, 2.8) if across < 3 else width

    variants = {series.variant: plot.panel.kind for plot in plots for series in plot.series}
    handles = _handles(plots, variants, palette)
    labels, columns, below = _legend([label for label, _ in handles], across * (width + _LEFT + _RIGHT))
    if below > HEIGHT / 2:
        width = max(width, PAGE_WIDTH / across - _LEFT - _RIGHT)
        labels, columns, below = _legend([label for label, _ in handles], PAGE_WIDTH)
    height = max(HEIGHT, below / rows)

    slanted = max(slant(plot, width) for plot in plots)
    bottom = slanted + (0.42 if any(plot.panel.x_label for plot in plots) else 0.22)
    left = _left(plots, width)
    width = min(width, PAGE_WIDTH / across - left - _RIGHT)
    top = 0.12 + _LINE * max(len(title(plot, width).splitlines()) for plot in plots)
    cell = left + width + _RIGHT, top + height + bottom
    size = across * cell[0], rows * cell[1] + below
    figure = PaperFigure(size)
    for i, plot in enumerate(plots):
        x, y = i % across * cell[0] + left, below + (rows - 1 - i // across) * cell[1] + bottom
        axes = figure.add_axes((x / size[0], y / size[1], width / size[0], height / size[1]))
        draw_panel(axes, plot, (width, height), palette, list(variants))
    if handles:
        figure.legend(
            [handle for _, handle in handles],
            [f" {label}" if label.startswith("_") else label for label in labels],  # Else it is left out.
            loc="lower center",
            ncols=columns,
            frameon=False,
            fontsize=7,
            labelspacing=0.35,
            columnspacing=1.2,
            borderaxespad=0.2,
        )
    return figure


def _left(plots: Sequence[Plot], width: float) -> float:
    """The margin of each panel. The first slanted label reaches out to the left."""
    return max(_LEFT, *(slant(plot, width) + 0.05 for plot in plots))


def _legend(labels: Sequence[str], width: float) -> tuple[list[str], int, float]:
    """The labels in lines, the most columns that fit the width, and the height that these take."""
    wrapped = [textwrap.fill(clean(label), 45) for label in labels]
    for rows in range(1, len(labels) + 1):
        count = math.ceil(len(labels) / rows)
        each, longer = divmod(len(labels), count)  # Matplotlib gives the first columns one more.
        starts = [i * each + min(i, longer) for i in range(count + 1)]
        columns = ["\n".join(wrapped[starts[i] : starts[i + 1]]).split("\n") for i in range(count)]
        if count == 1 or sum(0.42 + 0.06 * max(map(len, lines)) for lines in columns) <= width - 0.1:
            return wrapped, count, max(map(len, columns)) * 0.142 + 0.08
    return [], 1, 0.08


def _handles(
    plots: Sequence[Plot], variants: Mapping[str, str], palette: Palette
) -> list[tuple[str, Artist]]:
    def handle(kind: str, colour: str, marker: str, variant: int = 0) -> Artist:
        if kind == "bars":
            return Patch(facecolor=colour, hatch=HATCHES[variant], edgecolor="white", linewidth=0)
        return Line2D([], [], color=colour, marker=marker, markersize=4, **line_style(kind, variant))

    named, keys = {}, {}
    for i, (name, kind) in enumerate(variants.items()):
        keys[name] = handle(kind, GREY, "" if kind == "line" else "o", i % len(DASHES))
    for plot in plots:
        for series in plot.series:
            style = palette.style(series.like or series.label)
            lone = plot.panel.kind == "joined" and len(series.points) == 1
            named[series.label] = handle("dots" if lone else plot.panel.kind, style.colour, style.marker)
    for limit in (limit for plot in plots for limit in plot.panel.limits if "\n" in limit.label):
        keys[limit.label.partition("\n")[0].rstrip(",")] = Line2D([], [], **LIMIT)
    points = [point for plot in plots for series in plot.series for point in series.points]
    if any(point.values for point in points):
        keys["one seed"] = Line2D([], [], ls="", color=GREY, marker="o", ms=1.9, mew=0)
    for mark in dict.fromkeys(mark for point in points for mark in point.marks):
        marker, face = (ARROWS[mark.shape][0], GREY) if mark.shape in ARROWS else ("o", "white")
        keys[mark.meaning] = Line2D([], [], ls="", color=GREY, marker=marker, ms=3.5, mew=0.7, mfc=face)
    return [(name, artist) for name, artist in (*named.items(), *keys.items()) if name]


def figure_of(block: Chart | Gallery | Matrix, palette: Palette, note: str = "") -> Figure:
    """The figure for a paper. The note stands above it, so that it is not lost with the caption."""
    if isinstance(block, Chart):
        figure = chart_figure(block, palette)
    else:
        figure = gallery_figure(block) if isinstance(block, Gallery) else matrix_figure(block)
    if note:
        width, height = figure.get_size_inches()
        note = textwrap.fill(note, int(width / 0.058))
        taller = height + _LINE * (note.count("\n") + 1) + 0.05
        for axes in figure.axes:
            left, bottom, wide, high = axes.get_position().bounds
            axes.set_position((left, bottom * height / taller, wide, high * height / taller))
        figure.set_size_inches(width, taller)
        figure.text(0.5, 1 - 0.04 / taller, note, ha="center", va="top", size=7, color=GREY)
    return figure


# No red among them: that is for the cross on a wrong cell.
_CATEGORIES = (
    *("#ffffff", "#3d4a5c", "#56b4e9", "#f0e442", "#009e73"),
    *("#e69f00", "#b9a0d8", "#0072b2", "#b8e0b0", "#a0a0a0"),
)
WRONG = "#ff2a1a"
_CELL, _GAP, _HEADING, _LETTER = 0.085, 0.14, 0.15, 0.056  # Inches.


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
    figure = PaperFigure()
    axes = figure.add_axes((0, 0, 1, 1))
    corners, colours, crosses = [], [], []
    y, right = 0.05, 1.0
    for label, grids in gallery.rows:
        heading = textwrap.fill(clean(label), 100)
        axes.text(0.05, y, heading, va="top", fontsize=7.5, weight="bold")
        right = max(right, min(len(heading), 100) * 0.072)
        x, y, tallest = 0.05, y + _HEADING * (heading.count("\n") + 1), 0.0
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
