"""The keyed suite's figures and tables."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from kbench.core.documents import FRACTION, INTERVAL, between, check_schema
from kbench.core.figures import Chart, Exhibit, Panel, Point, Series, Table
from kbench.core.headline import crossing
from kbench.core.summary import Result
from kbench.suites.keyed import limits
from kbench.suites.keyed.capacity import (
    CAPACITIES,
    LEVEL,
    Sweep,
    budget_of,
    capacity,
    division_name,
    largest_state,
    sweeps,
    tasks_of,
    tracks_of,
)
from kbench.suites.keyed.protocol import NEGATIVES, Shape

MAX_SWEEPS_DRAWN = 12
MAX_CURVES = 12  # With more results, each budget gets a figure of its own.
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
    "pairwise_edit_by_num_changed": _BINS,
    "acc9_by_age": _BINS,
}


def exhibits(results: Sequence[Result]) -> Iterator[Exhibit]:
    if not (every := sweeps(shape for result in results for shape in tasks_of(result))):
        return
    drawn = every[:MAX_SWEEPS_DRAWN]
    shapes = list(dict.fromkeys(every[0].nearest(n_items) for n_items in CLOSE_UPS))
    charts = [_against_bits(results)]
    charts += [chart for i, sweep in enumerate(drawn) for chart in _decays(results, sweep, i, drawn)]
    charts += [
        _kinds(results, drawn),
        _changed(results, shapes),
        _age(results, shapes),
        _bits(results, shapes),
    ]
    for chart in charts:
        if panels := [panel for panel in chart.panels if panel.series]:
            yield replace(chart, panels=panels)
    if (table := _capacities(results, every)).rows:
        yield table
    yield _sizes(results, shapes)


def _against_bits(results: Sequence[Result]) -> Chart:
    members: dict[Sweep, list[tuple[Result, int]]] = defaultdict(list)
    for result in sorted(results, key=lambda result: not result.state_checked):
        for sweep in dict.fromkeys(tracks_of(result).values()):
            if bits := largest_state(result, sweep):
                members[sweep].append((result, bits))
    panels = []
    for sweep, sized in list(members.items())[:MAX_SWEEPS_DRAWN]:
        for metric, (_, title) in CAPACITIES.items():
            series = []
            for result, bits in sized:
                if (own := capacity(result, "", sweep, metric)) and own.censored != "below":
                    assert own.interval and own.grid
                    ends = max(own.interval[0], own.grid[0]), min(own.interval[1], own.grid[1])
                    variant = f"size {_trust(result)}" + (", never drops" if own.censored else "")
                    series.append(Series(result.label, [Point(bits, own.value, ends)], variant))
            series.sort(key=lambda one: one.variant)
            sizes = [int(one.points[0].x) for one in series]
            limit = _capacity_ceiling(sweep, sizes) if sizes and metric == "recall_exact" else []
            heading, axis = f"{title}, {sweep.fixed}", _AXES[sweep.axis]
            panels.append(
                Panel(heading, "State, bits", axis, series, "dots", True, False, limits=limit, log_y=True)
            )
    caption = (
        "Capacity against the largest state on the track. No memory can lie above the ceiling, and none "
        "can show more than the track's last point. Capacities below its first point, and states of no bits "
        "or of unknown size, are left out. Bars are 95% intervals."
    )
    return Chart("capacity-against-bits", "Capacity against state size", caption, panels)


def _capacity_ceiling(sweep: Sweep, sizes: Sequence[int]) -> list[Series]:
    points = []
    for half_powers in range(2 * min(sizes).bit_length() - 4, 2 * max(sizes).bit_length() + 1):
        [curve] = _ceilings(sweep, "recall_exact", [bits := round(2 ** (half_powers / 2))])
        if (best := crossing("", "", "", curve.points, LEVEL)).censored != "below":
            points.append(Point(bits, best.value))
    return [Series("ceiling", points)] if points else []


def _ceilings(sweep: Sweep, metric: str, sizes: Iterable[int]) -> list[Series]:
    return [
        Series(
            f"ceiling,\n{bits:,} bits",
            [Point(sweep.x(s), limits.ceiling(s, metric, bits)) for s in sweep.shapes],
        )
        for bits in sizes
    ]


def _decays(results: Sequence[Result], sweep: Sweep, place: int, drawn: Sequence[Sweep]) -> Iterator[Chart]:
    earlier = sum(other.axis == sweep.axis for other in drawn[:place])
    name = f"over-{sweep.axis.lower()}" + (f"-{earlier + 1}" if earlier else "")
    title = f"Recognition and recall over {sweep.axis}, at {sweep.fixed}"
    groups: dict[float, list[Result]] = defaultdict(list)
    for result in results:
        # One task that another track shares does not make a curve.
        if len(tasks_of(result).keys() & set(sweep.shapes)) >= min(2, len(sweep.shapes)):
            groups[budget_of(largest_state(result, sweep))].append(result)
    sizes = {
        budget: max(largest_state(result, sweep) or 0 for result in group)
        for budget, group in sorted(groups.items())
    }
    if sum(map(len, groups.values())) <= MAX_CURVES:
        members = {result.label for group in groups.values() for result in group}
        yield _decay(name, title, [r for r in results if r.label in members], sweep, [*sizes.values()])
        return
    for budget, size in sizes.items():
        stem = f"{name}-{'unbounded' if budget == math.inf else budget}"
        yield _decay(stem, f"{title}: {division_name(budget)}", groups[budget], sweep, [size])


def _decay(name: str, title: str, results: Sequence[Result], sweep: Sweep, sizes: Sequence[int]) -> Chart:
    def recall(metric: str, heading: str, levels: Mapping[str, float]) -> Panel:
        ceilings = _ceilings(sweep, metric, filter(None, sizes)) if len(sweep.shapes) > 1 else []
        binding = [curve for curve in ceilings if curve.points[-1].value < 1]
        return replace(_along(results, sweep, metric, heading, levels), limits=binding)

    guess = 1 / sweep.shapes[0].vocabulary
    # Over L the chance of a whole sequence is no one level.
    whole = {"chance": guess ** sweep.shapes[0].length} if sweep.axis == "N" else {}
    return Chart(
        name,
        title,
        "Recognition picks the stored sequence from nine candidates; recall produces it from the key alone. "
        "A memory without recall is missing from those panels. A dashed grey line is the ceiling for a state "
        f"of that many bits. {_BANDS}",
        [
            _along(results, sweep, "acc9", "Recognition", _ONE_OF_NINE),
            recall("recall_exact", "Recall of the whole sequence", whole),
            recall("recall_token", "Recall of tokens", {"chance": guess}),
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
            if (bits := limits.state_bits(result, tasks_of(result).get(shape, "")))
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
            *(bracket(sweep.curve(result, m), p) for m, p in cells),
        ]
        for sweep in every
        for result in results
        if len(tasks_of(result).keys() & set(sweep.shapes)) > 1
    ]
    caption = (
        "The last N or L before the metric first drops below the level, and the grid point where it does. "
        "Not monotone: the curve regains the level, or rises between neighbours by more than their intervals."
    )
    columns = ["Model", "Over", *(f"{metric} ≥ {level:.0%}" for metric, level in cells)]
    return Table("capacity", "Where each curve drops", caption, columns, rows)


def _sizes(results: Sequence[Result], shapes: Sequence[Shape]) -> Table:
    def cell(result: Result, shape: Shape) -> int | str:
        bits = limits.state_bits(result, tasks_of(result).get(shape, ""))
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


def bracket(curve: Sequence[Point], level: float) -> str:
    """The grid points between which the curve first drops below the level."""
    if len(curve) < 2:
        return "–"
    drop = next((i for i, point in enumerate(curve) if point.value < level), None)
    if drop is None:
        text, marks = f"≥ {curve[-1].x}", ["never drops"]
    else:
        text, marks = f"{curve[drop - 1].x} to {curve[drop].x}" if drop else f"< {curve[0].x}", []
    returns = drop is not None and any(point.value >= level for point in curve[drop:])
    # A flat curve wobbles, so a rise counts only where the intervals are apart.
    rises = any(a.interval and b.interval and b.interval[0] > a.interval[1] for a, b in pairwise(curve))
    marks += ["not monotone"] if returns or rises else []
    return f"{text} ({', '.join(marks)})" if marks else text
