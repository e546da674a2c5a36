"""A chart as one figure for a paper, and as separate panels for a page that may be narrow."""

import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from xml.etree import ElementTree

from matplotlib.artist import Artist
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from kbench.core.figures import Chart, Panel
from kbench.pages.panels import SERIES_ID, Plot, draw_panel, line_style
from kbench.pages.sheets import clean
from kbench.pages.styles import DASHES, FILLS, GREY, HATCHES, HEIGHT, Look, Palette, saved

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


class Drawing:
    def __init__(self, chart: Chart, palette: Palette) -> None:
        self.palette, self.plots = palette, [Plot(panel) for panel in chart.panels]
        series = [(plot.panel.kind, series) for plot in self.plots for series in plot.series]
        self.kind = series[0][0] if series else "line"
        self.looks: dict[str, Look] = {s.label: palette.look(s.label) for _, s in series}
        self.kinds = {s.variant: kind for kind, s in series}  # By variant.

    @property
    def variants(self) -> list[Variant]:
        styles = ((label, kind, i % len(DASHES)) for i, (label, kind) in enumerate(self.kinds.items()))
        return [
            Variant(label, kind, " ".join(str(1.5 * d) for d in DASHES[i]), FILLS[i], HATCHES[i][:2])
            for label, kind, i in styles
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
        found = []
        for i, plot in enumerate(self.plots):
            width = max(plot.width, 2.4)
            figure = self._grid([plot], width, 1, below=0)
            svg = saved(figure, "svg", {"svg.fonttype": "none", "svg.hashsalt": f"{salt}-{i}"})
            found.append((figure.get_figwidth(), _embeddable(svg, plot.panel)))
        return found

    def _grid(self, plots: Sequence[Plot], width: float, across: int, below: float) -> Figure:
        top = 0.1 + _LINE * max(len(plot.title(width).splitlines()) for plot in plots)
        bottom = 0.42 + max(plot.slant(width) for plot in plots)
        # The first slanted label reaches out to the left.
        left = max(_LEFT, *(plot.slant(width) + 0.05 for plot in plots))
        cell, rows = (left + width + _RIGHT, top + HEIGHT + bottom), math.ceil(len(plots) / across)
        size = (across * cell[0], rows * cell[1] + below)
        figure = Figure(size)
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

        labels = [(name, handle(self.kind, look.colour, look.marker, 0)) for name, look in self.looks.items()]
        variants = [
            (name, handle(kind, GREY, "" if kind == "line" else "o", i % len(DASHES)))
            for i, (name, kind) in enumerate(self.kinds.items())
        ]
        return [(name, artist) for name, artist in labels + variants if name]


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
