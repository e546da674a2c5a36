"""Drawing one panel of a chart."""

import functools
import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator

from kbench.core.figures import Panel, Point, Series
from kbench.pages.levels import draw_levels, ink_of
from kbench.pages.sheets import clean
from kbench.pages.styles import DASHES, FILLS, HATCHES, HEIGHT, Look, Palette

SERIES_ID = "series-"
MIN_WIDTH, MAX_WIDTH = 1.85, 6.5  # Of the axes, in inches.
_DIGIT = 0.062  # Inches of one character of a tick's label.
_LONGEST_TICK = 28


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
        look, variant = palette.look(series.label), variants.index(series.variant) % len(DASHES)
        for artist in _draw_series(axes, panel.kind, xs, points, look, variant, step, count):
            artist.set_gid(f"{SERIES_ID}{look.number}")
        curves.append(ink_of(panel.kind, xs, points, panel.log_x and not place and xs[0] > 0))
    _x_axis(axes, plot, width)
    if panel.fraction:
        axes.set_ylim(-0.03, 1.03)
        axes.set_yticks([0, 0.25, 0.5, 0.75, 1], ["0", "0.25", "0.5", "0.75", "1"])
    else:
        axes.yaxis.set_major_locator(MaxNLocator(5))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda y, _: _short(y)))
    draw_levels(axes, panel.levels, curves, width)
    axes.grid(axis="y", color="#e6e6e6", linewidth=0.5)
    axes.tick_params(length=2.5, width=0.6, pad=2)
    # Fixed places save the measuring that otherwise takes most of the time.
    axes.set_title(plot.title(width), y=1.0, pad=4)
    axes.set_xlabel(clean(panel.x_label))
    axes.set_ylabel(clean(panel.y_label))
    axes.xaxis.set_label_coords(0.5, -(0.22 + plot.slant(width)) / HEIGHT)
    axes.yaxis.set_label_coords(-0.35 / width, 0.5)


def _draw_series(
    axes: Axes,
    kind: str,
    xs: np.ndarray,
    points: list[Point],
    look: Look,
    variant: int,
    step: float,
    count: int,
) -> list[Artist]:
    values = np.array([point.value for point in points], float)
    lows, highs = np.array([point.interval or (math.nan, math.nan) for point in points], float).T
    drawn: list[Any] = []
    if kind == "bars":
        drawn += axes.bar(
            xs, values, step, color=look.colour, hatch=HATCHES[variant], edgecolor="white", lw=0
        )
    else:
        # Open markers let a curve show through another that it coincides with.
        size = 0 if kind == "line" and len(xs) > 25 else 3.6 if kind == "line" else 4.2
        drawn += axes.plot(
            xs, values, color=look.colour, marker=look.marker, ms=size, **line_style(kind, variant)
        )
    if kind == "line" and len(xs) > 1:
        opacity = 0.2 if count <= 10 else 0.1
        drawn.append(axes.fill_between(xs, lows, highs, color=look.colour, alpha=opacity, linewidth=0))
    elif not np.isnan(lows).all():
        colour = "black" if kind == "bars" else look.colour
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
    xs = sorted({float(point.x) for series in plot.series for point in series.points})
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
