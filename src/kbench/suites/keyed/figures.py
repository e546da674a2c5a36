"""The keyed suite's figures and tables."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Literal

from kbench.core.documents import FRACTION, INTERVAL, between, check_schema
from kbench.core.figures import Chart, Exhibit, Panel, Point, Series, Table
from kbench.core.summary import Result
from kbench.suites.keyed.protocol import NEGATIVES, Shape


@dataclass(frozen=True)
class Sweep:
    """Tasks that differ only in N, or only in L, in rising order."""

    axis: Literal["N", "L"]
    shapes: tuple[Shape, ...]

    @property
    def fixed(self) -> str:
        return f"L = {self.shapes[0].length}" if self.axis == "N" else f"N = {self.shapes[0].n_items}"

    def nearest(self, n_items: int) -> Shape:
        return min(self.shapes, key=lambda shape: abs(math.log(shape.n_items / n_items)))

    def curve(self, result: Result, metric: str) -> list[Point]:
        tasks, metrics = tasks_of(result), result.summary.by_key
        return [
            metrics[tasks[shape], metric].point(shape.n_items if self.axis == "N" else shape.length)
            for shape in self.shapes
            if (tasks.get(shape, ""), metric) in metrics
        ]


def tasks_of(result: Result) -> dict[Shape, str]:
    """The tasks that were run, by shape, since a variant may name them as it likes."""
    return {Shape.of(result.protocol, task): task for task in result.summary.tasks}


def sweeps(shapes: Iterable[Shape]) -> list[Sweep]:
    """Every sweep of two tasks or more, over N first and the longest first. A lone task is a sweep of N."""
    groups: dict[tuple[Literal["N", "L"], int, int, int], list[Shape]] = defaultdict(list)
    for shape in sorted(set(shapes), key=lambda s: (s.n_items, s.length, s.vocabulary, s.key_space)):
        groups["N", shape.length, shape.vocabulary, shape.key_space].append(shape)
        groups["L", shape.n_items, shape.vocabulary, shape.key_space].append(shape)
    swept = {shape for group in groups.values() if len(group) > 1 for shape in group}
    every = [
        Sweep(axis, tuple(group))
        for (axis, *_), group in groups.items()
        if len(group) > 1 or (axis == "N" and group[0] not in swept)
    ]
    return sorted(every, key=lambda sweep: (sweep.axis == "L", -len(sweep.shapes)))


def capacity(curve: Sequence[Point], level: float) -> str:
    """The grid points between which the curve first drops below the level."""
    if not curve:
        return "–"
    drop = next((i for i, point in enumerate(curve) if point.value < level), None)
    if drop is None:
        bracket, marks = f"≥ {curve[-1].x}", ["never drops"]
    else:
        bracket, marks = f"{curve[drop - 1].x} to {curve[drop].x}" if drop else f"< {curve[0].x}", []
    returns = drop is not None and any(point.value >= level for point in curve[drop:])
    # A flat curve wobbles, so a rise counts only where the intervals are apart.
    rises = any(a.interval and b.interval and b.interval[0] > a.interval[1] for a, b in pairwise(curve))
    marks += ["not monotone"] if returns or rises else []
    return f"{bracket} ({', '.join(marks)})" if marks else bracket


MAX_SWEEPS_DRAWN = 12
CLOSE_UPS = (16, 64, 256)  # The breakdowns show the tasks whose N is nearest to these.
_AXES = {"N": "Pairs stored, N", "L": "Sequence length, L"}
_ONE_OF_NINE = {"chance": 1 / (1 + NEGATIVES)}
_ONE_OF_TWO = {"chance": 0.5}
_BANDS = "Bands are 95% intervals."

_COUNT = between(0, 2**53)
_BIN = {
    "from": _COUNT,
    "to": _COUNT,
    "value": FRACTION,
    "interval": INTERVAL,
}
_BINS = {
    "type": "array",
    "maxItems": 100,
    "items": {"type": "object", "properties": _BIN, "required": [*_BIN]},
}
_DETAILS = {
    "state_bits": {**_COUNT, "type": ["integer", "null"]},
    "pairwise_edit_by_num_changed": _BINS,
    "acc9_by_age": _BINS,
}


def exhibits(results: Sequence[Result]) -> Iterator[Exhibit]:
    if not (every := sweeps(shape for result in results for shape in tasks_of(result))):
        return
    drawn = every[:MAX_SWEEPS_DRAWN]
    shapes = list(dict.fromkeys(every[0].nearest(n_items) for n_items in CLOSE_UPS))
    charts = [_decay(results, sweep, i, drawn) for i, sweep in enumerate(drawn)]
    charts += [
        _kinds(results, drawn),
        _changed(results, shapes),
        _age(results, shapes),
        _bits(results, shapes),
    ]
    for chart in charts:
        if panels := [panel for panel in chart.panels if panel.series]:
            yield replace(chart, panels=panels)
    yield _capacities(results, every)
    yield _sizes(results, shapes)


def _decay(results: Sequence[Result], sweep: Sweep, place: int, drawn: Sequence[Sweep]) -> Chart:
    earlier = sum(other.axis == sweep.axis for other in drawn[:place])
    guess = 1 / sweep.shapes[0].vocabulary
    # Over L the chance of a whole sequence is no one level.
    whole = {"chance": guess ** sweep.shapes[0].length} if sweep.axis == "N" else {}
    return Chart(
        f"over-{sweep.axis.lower()}" + (f"-{earlier + 1}" if earlier else ""),
        f"Recognition and recall over {sweep.axis}, at {sweep.fixed}",
        "Recognition picks the stored sequence from nine candidates; recall produces it from the key alone. "
        f"A memory without recall is missing from those panels. {_BANDS}",
        [
            _along(results, sweep, "acc9", "Recognition", _ONE_OF_NINE),
            _along(results, sweep, "recall_exact", "Recall of the whole sequence", whole),
            _along(results, sweep, "recall_token", "Recall of tokens", {"chance": guess}),
        ],
    )


def _kinds(results: Sequence[Result], drawn: Sequence[Sweep]) -> Chart:
    kinds = {"pairwise_edit": "Against edits", "pairwise_other": "Against other keys"}
    return Chart(
        "edits-and-other-keys",
        "Edits against other keys",
        "How often the truth outranks an edit of itself, which needs its content, and another key's "
        f"sequence, which needs the binding of key to sequence. {_BANDS}",
        [
            _along(results, sweep, metric, f"{title}, {sweep.fixed}", _ONE_OF_TWO)
            for sweep in drawn
            for metric, title in kinds.items()
        ],
    )


def _changed(results: Sequence[Result], shapes: Sequence[Shape]) -> Chart:
    def label(part: Mapping[str, Any]) -> str:
        return f"{part['from']}" if part["from"] == part["to"] else f"{part['from']}+"

    panels = []
    for shape in shapes:
        bins = [(result, _detail(result, shape, "pairwise_edit_by_num_changed") or []) for result in results]
        series = _series((r, [_point(label(part), part) for part in parts]) for r, parts in bins)
        panels.append(Panel(_title(shape), "Tokens changed", "pairwise_edit", series, levels=_ONE_OF_TWO))
    caption = f"How often the truth outranks an edit, by the number of tokens that the edit changes. {_BANDS}"
    return Chart("by-num-changed", "Recognition by the size of the edit", caption, panels)


def _age(results: Sequence[Result], shapes: Sequence[Shape]) -> Chart:
    panels = []
    for shape in shapes:
        bins = [(result, _detail(result, shape, "acc9_by_age") or []) for result in results]
        series = _series((r, [_point((p["from"] + p["to"]) / 2, p) for p in parts]) for r, parts in bins)
        panels.append(Panel(_title(shape), "Age of the queried pair", "acc9", series, levels=_ONE_OF_NINE))
    caption = f"Age is the number of pairs stored after the queried one, drawn at each bin's middle. {_BANDS}"
    return Chart("by-age", "Recognition by the query's age", caption, panels)


def _bits(results: Sequence[Result], shapes: Sequence[Shape]) -> Chart:
    panels = []
    for shape in shapes:
        series = [
            Series(result.label, [metric.point(bits)], f"size {_trust(result)}")
            for result in results
            if (bits := _detail(result, shape, "state_bits"))
            and (metric := result.summary.by_key.get((tasks_of(result)[shape], "acc9")))
        ]
        panels.append(Panel(_title(shape), "State, bits", "acc9", series, "dots", True, levels=_ONE_OF_NINE))
    caption = (
        "The measured size of one sample's state. A size is checked only once an audit has passed. States of "
        "no bits or of unknown size are left out. Bars are 95% intervals."
    )
    return Chart("against-state-bits", "Recognition against state size", caption, panels)


def _capacities(results: Sequence[Result], every: Sequence[Sweep]) -> Table:
    cells = [(metric, level) for metric in ("acc9", "recall_exact") for level in (0.5, 0.9)]
    rows = [
        [
            result.label,
            f"{sweep.axis} at {sweep.fixed}",
            *(capacity(sweep.curve(result, m), p) for m, p in cells),
        ]
        for sweep in every
        for result in results
        if not tasks_of(result).keys().isdisjoint(sweep.shapes)
    ]
    caption = (
        "The last N or L before the metric first drops below the level, and the grid point where it does. "
        "Not monotone: the curve regains the level, or rises between neighbours by more than their intervals."
    )
    columns = ["Model", "Over", *(f"{metric} ≥ {level:.0%}" for metric, level in cells)]
    return Table("capacity", "Capacity", caption, columns, rows)


def _sizes(results: Sequence[Result], shapes: Sequence[Shape]) -> Table:
    def cell(result: Result, shape: Shape) -> int | str:
        bits = _detail(result, shape, "state_bits")
        return bits if bits is not None else "unknown" if shape in tasks_of(result) else "–"

    rows = [[result.label, *(cell(result, shape) for shape in shapes), _trust(result)] for result in results]
    caption = "Bits for one sample. Until an audit has passed, a model could keep more outside its state."
    return Table("state-bits", "State size", caption, ["Model", *map(_title, shapes), "Size is"], rows)


def _along(
    results: Sequence[Result], sweep: Sweep, metric: str, title: str, levels: Mapping[str, float]
) -> Panel:
    series = _series((result, sweep.curve(result, metric)) for result in results)
    return Panel(title, _AXES[sweep.axis], metric, series, log_x=True, levels=levels)


def _series(curves: Iterable[tuple[Result, Sequence[Point]]]) -> list[Series]:
    return [Series(result.label, points) for result, points in curves if points]


def _detail(result: Result, shape: Shape, name: str) -> Any:
    """One of a task's details, checked since an entry is a file that anyone may have edited."""
    task = tasks_of(result).get(shape, "")
    if (value := result.summary.details.get(task, {}).get(name)) is not None:
        check_schema(value, _DETAILS[name], f"{result.label}: details.{task}.{name}")
    return value


def _point(x: float | str, part: Mapping[str, Any]) -> Point:
    return Point(x, part["value"], tuple(part["interval"]))


def _title(shape: Shape) -> str:
    return f"N = {shape.n_items}, L = {shape.length}"


def _trust(result: Result) -> str:
    return "checked" if result.state_checked else "unchecked"
