"""Drawing one panel of a chart, with one style for each label throughout a report."""

import functools
import io
import math
import textwrap
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.markers import MarkerStyle
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from kbench.core.figures import Panel, Point, Series
from kbench.pages.tables import clean

# Colour and shape both tell labels apart, for print and for colour-blind readers. The two counts have no
# common factor, so 132 labels pass before a pairing recurs.
COLOURS = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"),
    *("#222222", "#7b3294", "#8c8c1a", "#a50f15", "#f0189b", "#8a5a3c"),
)
MARKERS = "os^Dv<P>Xp*"
DASHES: tuple[tuple[float, ...], ...] = ((), (4, 2), (1, 1.5), (6, 1.5, 1, 1.5), (8, 3), (3, 1, 1, 1, 1, 1))
FILLS = ("full", "none", "left", "bottom", "right", "top")
HATCHES = ("", "////", "....", "xxxx", "\\\\\\\\", "----")
GREY = "#555555"
HEIGHT = 1.75  # Of every panel's axes, in inches.
SERIES_ID = "series-"
MIN_WIDTH, MAX_WIDTH = 1.85, 6.5  # Of the axes, in inches.
_DIGIT = 0.062  # Inches of one character of a tick's label.
_LONGEST_TICK = 28

_SETTINGS: dict[Any, Any] = {
    "font.size": 8,
    "axes.titlesize": 8.5,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "axes.axisbelow": True,
    "text.parse_math": False,  # A name with two dollar signs is text.
    "pdf.fonttype": 42,  # Publishers refuse Type 3 fonts.
    "svg.hashsalt": "kbench",
}
_UNDATED = {"svg": {"Date": None, "Creator": None}, "pdf": {"CreationDate": None}}


@dataclass(frozen=True)
class Style:
    number: int

    @property
    def colour(self) -> str:
        return COLOURS[self.number % len(COLOURS)]

    @property
    def marker(self) -> str:
        return MARKERS[self.number % len(MARKERS)]

    @property
    def outline(self) -> str:
        """The marker as the points of an SVG polygon about the origin, for a page's legend."""
        marker: Any = MarkerStyle(self.marker)
        [corners] = marker.get_path().to_polygons(marker.get_transform().frozen().scale(90, -90))
        return " ".join(f"{x / 10:.1f},{y / 10:.1f}" for x, y in corners)


@dataclass
class Palette:
    numbers: dict[str, int] = field(default_factory=dict)

    @classmethod
    def of(cls, labels: Sequence[str]) -> "Palette":
        return cls({label: i for i, label in enumerate(dict.fromkeys(labels))})

    def style(self, label: str) -> Style:
        return Style(self.numbers.setdefault(label, len(self.numbers)))


@contextmanager
def drawing() -> Iterator[None]:
    """The same figures whatever the user's matplotlibrc says."""
    with mpl.rc_context(), warnings.catch_warnings():
        mpl.rcdefaults()
        mpl.rcParams.update(_SETTINGS)
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


class PaperFigure(Figure):
    """A figure that shows in a notebook without pyplot, and is saved with fonts that publishers take."""

    def savefig(self, *arguments: Any, **keywords: Any) -> None:
        with mpl.rc_context({"pdf.fonttype": _SETTINGS["pdf.fonttype"]}):
            super().savefig(*arguments, **keywords)

    def _repr_svg_(self) -> str:
        return saved(self, "svg").decode()


def saved(figure: Figure, kind: str, settings: dict[Any, Any] | None = None) -> bytes:
    out = io.BytesIO()
    with mpl.rc_context(settings):
        figure.savefig(out, format=kind, metadata=_UNDATED[kind])
    return out.getvalue()


@dataclass(frozen=True)
class Plot:
    """A panel, and what follows from it for the layout."""

    panel: Panel

    @functools.cached_property
    def series(self) -> list[Series]:
        return [series for series in self.panel.series if series.points]

    @functools.cached_property
    def categories(self) -> list[float | str]:
        """The x values in an order that agrees with every series. Empty if the axis is one of numbers."""
        if self.panel.kind != "bars" and not any(isinstance(p.x, str) for s in self.series for p in s.points):
            return []
        order: list[float | str] = []
        for series in self.series:
            xs = [point.x for point in series.points]
            for i, x in enumerate(xs):
                if x not in order:
                    order.insert(next((order.index(y) for y in xs[i + 1 :] if y in order), len(order)), x)
        return order if any(isinstance(x, str) for x in order) else sorted(order)

    @property
    def ticks(self) -> list[str]:
        texts = (clean(x) if isinstance(x, str) else _short(x) for x in self.categories)
        return [text if len(text) <= _LONGEST_TICK else f"{text[:12]}…{text[-15:]}" for text in texts]

    @property
    def width(self) -> float:
        abreast = 1 if self.panel.kind == "line" else len(self.series)
        return min(MAX_WIDTH, max(MIN_WIDTH, len(self.categories) * max(0.15, 0.055 * abreast + 0.05)))

    def slant(self, width: float) -> float:
        """The inches that slanted tick labels take, or 0 if they fit level."""
        longest = max(map(len, self.ticks), default=0) * _DIGIT
        return 0.72 * longest if longest * len(self.ticks) * 1.1 > width else 0

    def title(self, width: float) -> str:
        return textwrap.fill(clean(self.panel.title), int((width + 0.3) / 0.066))


def draw_panel(axes: Axes, plot: Plot, width: float, palette: Palette, variants: Sequence[str]) -> None:
    panel, count = plot.panel, len(plot.series)
    place = {x: i for i, x in enumerate(plot.categories)}
    curves = []
    for i, series in enumerate(plot.series):
        pairs = sorted(((place[p.x] if place else float(p.x), p) for p in series.points), key=lambda p: p[0])
        xs, points = np.array([x for x, _ in pairs], float), [point for _, point in pairs]
        step = min(0.8 / count, 0.8 if panel.kind == "bars" else 0.1 * len(place) / width)
        if place and panel.kind != "line":
            xs += (i - (count - 1) / 2) * step
        style, variant = palette.style(series.label), variants.index(series.variant) % len(DASHES)
        for artist in _draw_series(axes, panel.kind, xs, points, style, variant, step, count):
            artist.set_gid(f"{SERIES_ID}{style.number}")
        curves.append(_covered_by(panel.kind, xs, points, panel.log_x and not place and xs[0] > 0))
    for limit in panel.limits:
        _draw_limit(axes, limit)
    _x_axis(axes, plot, width)
    if panel.fraction:
        axes.set_ylim(-0.03, 1.03)
        axes.set_yticks([0, 0.25, 0.5, 0.75, 1], ["0", "0.25", "0.5", "0.75", "1"])
    else:
        if panel.log_y:
            axes.set_yscale("log", base=2)
        axes.yaxis.set_major_locator(LogLocator(2, numticks=7) if panel.log_y else MaxNLocator(5))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda y, _: _short(y)))
    _draw_levels(axes, panel.levels, curves, width)
    axes.grid(axis="y", color="#e6e6e6", linewidth=0.5)
    axes.tick_params(length=2.5, width=0.6, pad=2)
    # Fixed places save the measuring that otherwise takes most of the time.
    axes.set_title(plot.title(width), y=1.0, pad=4)
    axes.set_xlabel(clean(panel.x_label))
    axes.set_ylabel(clean(panel.y_label))
    axes.xaxis.set_label_coords(0.5, -(0.22 + plot.slant(width)) / HEIGHT)
    axes.yaxis.set_label_coords(-0.35 / width, 0.5)


def _draw_limit(axes: Axes, limit: Series) -> None:
    """Its label stands above its slope, where no result can be, or else runs down the panel's edge."""
    xs, ys = [float(point.x) for point in limit.points], [point.value for point in limit.points]
    axes.plot(xs, ys, color=GREY, lw=1.0, ls=(0, (3, 1.5)), zorder=1.8)
    sloping, label = [i for i, y in enumerate(ys) if y < max(ys)] or [0], clean(limit.label)
    place: dict[str, Any]
    if ys[-1] >= ys[0]:
        i = sloping[len(sloping) // 2]
        place = {"xy": (xs[i], ys[i]), "xytext": (-3, 2), "ha": "right", "va": "bottom"}
    elif (i := sloping[0]) < 0.85 * (len(xs) - 1):
        place = {"xy": (xs[i], ys[i]), "xytext": (3, 2), "ha": "left", "va": "bottom"}
    else:
        label = label.replace("\n", " ")
        place = {"xy": (xs[-1], ys[0]), "xytext": (4, 0), "ha": "left", "va": "top", "rotation": -90}
    axes.annotate(label, size=7, color=GREY, textcoords="offset points", **place)


def _draw_series(
    axes: Axes,
    kind: str,
    xs: np.ndarray,
    points: list[Point],
    style: Style,
    variant: int,
    step: float,
    count: int,
) -> list[Artist]:
    values = np.array([point.value for point in points], float)
    lows, highs = np.array([point.interval or (math.nan, math.nan) for point in points], float).T
    drawn: list[Any] = []
    if kind == "bars":
        drawn += axes.bar(
            xs, values, step, color=style.colour, hatch=HATCHES[variant], edgecolor="white", lw=0
        )
    else:
        # Open markers let a curve show through another that it coincides with.
        size = 0 if kind == "line" and len(xs) > 25 else 3.6 if kind == "line" else 4.2
        drawn += axes.plot(
            xs, values, color=style.colour, marker=style.marker, ms=size, **line_style(kind, variant)
        )
    if kind == "line" and len(xs) > 1:
        opacity = 0.2 if count <= 10 else 0.1
        drawn.append(axes.fill_between(xs, lows, highs, color=style.colour, alpha=opacity, linewidth=0))
    elif not np.isnan(lows).all():
        colour = "black" if kind == "bars" else style.colour
        drawn.append(axes.vlines(xs, lows, highs, color=colour, linewidth=0.8))
    return drawn


def line_style(kind: str, variant: int) -> dict[str, Any]:
    if kind == "line":
        return {
            "linestyle": (0, DASHES[variant]) if variant else "-",
            "linewidth": 1.0,
            "fillstyle": "none",
            "mew": 0.7,
        }
    return {"linestyle": "", "fillstyle": FILLS[variant], "mew": 0.7}


def _x_axis(axes: Axes, plot: Plot, width: float) -> None:
    if plot.categories:
        every = math.ceil(len(plot.ticks) * 0.125 / width)
        slanted: Any = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if plot.slant(width) else {}
        axes.set_xticks(range(0, len(plot.ticks), every), plot.ticks[::every], **slanted)
        axes.set_xlim(-0.6, len(plot.ticks) - 0.4)
        if plot.panel.kind == "dots" and len(plot.series) > 1:  # Stripes say which dots belong together.
            for i in range(1, len(plot.ticks), 2):
                axes.axvspan(i - 0.5, i + 0.5, color="#f3f4f6", linewidth=0, zorder=0)
        return
    xs = sorted({float(point.x) for series in (*plot.series, *plot.panel.limits) for point in series.points})
    room = int(width / 0.3)
    if plot.panel.log_x and xs and xs[0] > 0:
        axes.set_xscale("log", base=2)
        gaps, span = np.diff(np.log2(xs)), math.log2(xs[-1] / xs[0])
        if len(xs) > 1 and gaps.min() < span / room:
            powers = range(math.floor(math.log2(xs[0])), math.ceil(math.log2(xs[-1])) + 1)
            xs = [2.0**power for power in powers[:: math.ceil(len(powers) / room)]]
        axes.set_xticks(xs)
    else:
        axes.xaxis.set_major_locator(MaxNLocator(room - 1, integer=all(x.is_integer() for x in xs)))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(FuncFormatter(lambda x, _: _short(x)))


def _short(number: float) -> str:
    """4096 as 4K and 20000 as 20k."""
    for unit, letter in ((2**30, "Gi"), (10**6, "M"), (2**20, "M"), (1000, "k"), (2**10, "K")):
        if abs(number) >= 4000 and number % unit == 0:
            return f"{number / unit:g}{letter}"
    return f"{number:.0f}" if float(number).is_integer() and abs(number) < 1e9 else f"{number:.4g}"


def _draw_levels(axes: Axes, levels: Mapping[str, float], curves: list[np.ndarray], width: float) -> None:
    """Label each level wherever along it, above or below, the least is drawn."""
    lines = {
        label: axes.axhline(y, color=GREY, lw=0.7, ls=(0, (1, 1.5)), zorder=1.5)
        for label, y in levels.items()
    }
    axes.autoscale_view()
    to_axes = axes.transData + axes.transAxes.inverted()
    taken = [to_axes.transform(curve) for curve in curves]
    heights = {label: to_axes.transform((axes.get_xlim()[0], levels[label]))[1] for label in lines}
    across = np.linspace(0, 1, 40)
    taken += [np.column_stack([across, np.full(40, y)]) for y in heights.values()]
    tall = 0.11 / HEIGHT
    for label, y in heights.items():
        wide, drawn = min(0.98, len(label) * 0.056 / width), np.concatenate(taken)
        lefts, bottoms = np.linspace(0.01, 0.99 - wide, 7), (y + 0.02, y - 0.02 - tall)
        spots = [(x, b) for b in bottoms if 0 <= b <= 1.02 - tall for x in lefts] or [(0.01, y)]
        centres = np.array(spots)[:, None] + (wide / 2, tall / 2)
        covered = (np.abs(drawn - centres) < (wide / 2 + 0.02, tall / 2 + 0.012)).all(axis=2).sum(axis=1)
        x, bottom = spots[covered.argmin()]
        axes.text(
            x, bottom + tall / 2, clean(label), transform=axes.transAxes, va="center", size=7, color=GREY
        )
        taken.append(np.column_stack([x + wide * across, np.full(40, bottom + tall / 2)]))


def _covered_by(kind: str, xs: np.ndarray, points: list[Point], log_x: bool) -> np.ndarray:
    """float[n, 2]: points along all that a series draws."""
    values = np.array([point.value for point in points], float)
    if kind == "line":
        places = np.linspace(0, len(xs) - 1, 8 * len(xs))
        along = np.interp(places, range(len(xs)), np.log(xs) if log_x else xs)
        return np.column_stack([np.exp(along) if log_x else along, np.interp(places, range(len(xs)), values)])
    ends = np.array([p.interval or (p.value, p.value) for p in points], float)
    ys = np.linspace(0 * values if kind == "bars" else ends[:, 0], ends[:, 1], 20)
    return np.column_stack([np.tile(xs, 20), ys.ravel()])
