"""Laying out a chart, as one figure for a paper and as separate panels for a page; and drawing a gallery."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from xml.etree import ElementTree

from matplotlib.artist import Artist
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from kbench.core.figures import Chart, Gallery, Grid, Panel
from kbench.pages.panels import (
    DASHES,
    FILLS,
    GREY,
    HATCHES,
    HEIGHT,
    SERIES_ID,
    Palette,
    PaperFigure,
    Plot,
    Style,
    draw_panel,
    line_style,
    saved,
)
from kbench.pages.tables import clean

PAGE_WIDTH = 7.5  # Inches.
_LEFT, _RIGHT, _LINE = 0.52, 0.13, 0.135
_SVG = "{http://www.w3.org/2000/svg}"


@dataclass(frozen=True)
class Variant:
    """How a page's legend shows one."""

    label: str
    kind: str
    dashes: str
    fill: str
    hatch: str


class ChartLayout:
    def __init__(self, chart: Chart, palette: Palette) -> None:
        self.palette, self.plots = palette, [Plot(panel) for panel in chart.panels]
        series = [(plot.panel.kind, series) for plot in self.plots for series in plot.series]
        self.kind = series[0][0] if series else "line"
        self.styles: dict[str, Style] = {s.label: palette.style(s.label) for _, s in series}
        self.kinds = {s.variant: kind for kind, s in series}  # By variant.

    @property
    def variants(self) -> list[Variant]:
        variants = ((label, kind, i % len(DASHES)) for i, (label, kind) in enumerate(self.kinds.items()))
        return [
            Variant(label, kind, " ".join(str(1.5 * d) for d in DASHES[i]), FILLS[i], HATCHES[i][:2])
            for label, kind, i in variants
            if label
        ]

    def figure(self) -> Figure:
        """All panels in rows, over one legend."""
        width = max(plot.width for plot in self.plots)
        across = max(1, min(len(self.plots), int(PAGE_WIDTH / (width + _LEFT + _RIGHT))))
        across = math.ceil(len(self.plots) / math.ceil(len(self.plots) / across))  # Even rows.
        width = max(width, 2.8) if across < 3 else width
        whole = across * (width + _LEFT + _RIGHT)

        handles = self._handles()
        labels = [textwrap.fill(clean(label), int(min(whole - 0.6, 4.5) / 0.062)) for label, _ in handles]
        longest = max((len(line) for label in labels for line in label.splitlines()), default=1)
        columns = max(1, min(len(labels), int((whole - 0.1) / (0.45 + 0.062 * longest))))
        rows = math.ceil(len(labels) / columns)
        lines = max(
            (sum(t.count("\n") + 1 for t in labels[i : i + rows]) for i in range(len(labels))), default=0
        )
        figure = self._grid(self.plots, width, across, below=lines * 0.142 + 0.08)
        if handles:
            figure.legend(
                [handle for _, handle in handles],
                [f" {label}" if label.startswith("_") else label for label in labels],  # Else it is left out.
                loc="lower center",
                ncols=math.ceil(len(labels) / rows),
                frameon=False,
                fontsize=7,
                labelspacing=0.35,
                columnspacing=1.2,
                borderaxespad=0.2,
            )
        return figure

    def inline(self, salt: str) -> list[tuple[float, str]]:
        """Each panel's width in inches, and its SVG element. `salt` keeps its ids from any other's."""
        panels = []
        for i, plot in enumerate(self.plots):
            width = max(plot.width, 2.4)
            figure = self._grid([plot], width, 1, below=0)
            svg = saved(figure, "svg", {"svg.fonttype": "none", "svg.hashsalt": f"{salt}-{i}"})
            panels.append((figure.get_figwidth(), _embeddable(svg, plot.panel)))
        return panels

    def _grid(self, plots: Sequence[Plot], width: float, across: int, below: float) -> Figure:
        top = 0.1 + _LINE * max(len(plot.title(width).splitlines()) for plot in plots)
        bottom = 0.42 + max(plot.slant(width) for plot in plots)
        # The first slanted label reaches out to the left.
        left = max(_LEFT, *(plot.slant(width) + 0.05 for plot in plots))
        cell, rows = (left + width + _RIGHT, top + HEIGHT + bottom), math.ceil(len(plots) / across)
        size = (across * cell[0], rows * cell[1] + below)
        figure = PaperFigure(size)
        for i, plot in enumerate(plots):
            x, y = i % across * cell[0] + left, below + (rows - 1 - i // across) * cell[1] + bottom
            axes = figure.add_axes((x / size[0], y / size[1], width / size[0], HEIGHT / size[1]))
            draw_panel(axes, plot, width, self.palette, list(self.kinds))
        return figure

    def _handles(self) -> list[tuple[str, Artist]]:
        def handle(kind: str, colour: str, marker: str, variant: int) -> Artist:
            if kind == "bars":
                return Patch(facecolor=colour, hatch=HATCHES[variant], edgecolor="white", linewidth=0)
            return Line2D([], [], color=colour, marker=marker, markersize=4, **line_style(kind, variant))

        labels = [
            (name, handle(self.kind, style.colour, style.marker, 0)) for name, style in self.styles.items()
        ]
        variants = [
            (name, handle(kind, GREY, "" if kind == "line" else "o", i % len(DASHES)))
            for i, (name, kind) in enumerate(self.kinds.items())
        ]
        return [(name, artist) for name, artist in labels + variants if name]


def figure_of(block: Chart | Gallery, palette: Palette, note: str = "") -> Figure:
    """The figure for a paper. The note stands above it, so that it is not lost with the caption."""
    figure = gallery_figure(block) if isinstance(block, Gallery) else ChartLayout(block, palette).figure()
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


def _embeddable(svg: bytes, panel: Panel) -> str:
    """Without what would leak into the page around it, and with a class on each series."""
    root = ElementTree.fromstring(svg)
    for element in list(root.iter()):
        element[:] = [child for child in element if child.tag not in (f"{_SVG}metadata", f"{_SVG}style")]
        if element.tag == f"{_SVG}g" and (name := element.attrib.pop("id", "")).startswith(SERIES_ID):
            element.set("data-series", name.removeprefix(SERIES_ID))
        if target := element.attrib.pop("{http://www.w3.org/1999/xlink}href", None):
            element.set("href", target)
    for element in root.iter():
        element.tag, element.tail = element.tag.removeprefix(_SVG), None
    description = clean(f"{panel.title}: {panel.y_label} against {panel.x_label or 'task'}".lstrip(": "))
    root.attrib = {"viewBox": root.attrib["viewBox"], "role": "img", "aria-label": description}
    return ElementTree.tostring(root, encoding="unicode")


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
