"""Labelled lines such as chance, with each label placed clear of the data."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes

from kbench.core.figures import Point
from kbench.pages.sheets import clean
from kbench.pages.styles import GREY, HEIGHT


def draw_levels(axes: Axes, levels: Mapping[str, float], curves: list[np.ndarray], width: float) -> None:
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
        wide, ink = min(0.98, len(label) * 0.056 / width), np.concatenate(taken)
        lefts, bottoms = np.linspace(0.01, 0.99 - wide, 7), (y + 0.02, y - 0.02 - tall)
        spots = [(x, b) for b in bottoms if 0 <= b <= 1.02 - tall for x in lefts] or [(0.01, y)]
        centres = np.array(spots)[:, None] + (wide / 2, tall / 2)
        covered = (np.abs(ink - centres) < (wide / 2 + 0.02, tall / 2 + 0.012)).all(axis=2).sum(axis=1)
        x, bottom = spots[covered.argmin()]
        axes.text(
            x, bottom + tall / 2, clean(label), transform=axes.transAxes, va="center", size=7, color=GREY
        )
        taken.append(np.column_stack([x + wide * across, np.full(40, bottom + tall / 2)]))


def ink_of(kind: str, xs: np.ndarray, points: list[Point], log_x: bool) -> np.ndarray:
    """float[n, 2]: points along all that a series draws."""
    values = np.array([point.value for point in points], float)
    if kind == "line":
        places = np.linspace(0, len(xs) - 1, 8 * len(xs))
        along = np.interp(places, range(len(xs)), np.log(xs) if log_x else xs)
        return np.column_stack([np.exp(along) if log_x else along, np.interp(places, range(len(xs)), values)])
    ends = np.array([p.interval or (p.value, p.value) for p in points], float)
    ys = np.linspace(0 * values if kind == "bars" else ends[:, 0], ends[:, 1], 20)
    return np.column_stack([np.tile(xs, 20), ys.ravel()])
