"""One look for each label throughout a report, and the settings under which figures are drawn."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure
from matplotlib.markers import MarkerStyle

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
class Look:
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
        style: Any = MarkerStyle(self.marker)
        [corners] = style.get_path().to_polygons(style.get_transform().frozen().scale(90, -90))
        return " ".join(f"{x / 10:.1f},{y / 10:.1f}" for x, y in corners)


@dataclass
class Palette:
    numbers: dict[str, int] = field(default_factory=dict)

    def look(self, label: str) -> Look:
        return Look(self.numbers.setdefault(label, len(self.numbers)))


@contextmanager
def drawing() -> Iterator[None]:
    """The same figures whatever the user's matplotlibrc says."""
    with mpl.rc_context(), warnings.catch_warnings():
        mpl.rcdefaults()
        mpl.rcParams.update(_SETTINGS)
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def saved(figure: Figure, kind: str, settings: dict[Any, Any] | None = None) -> bytes:
    out = io.BytesIO()
    with mpl.rc_context(settings):
        figure.savefig(out, format=kind, metadata=_UNDATED[kind])
    return out.getvalue()
