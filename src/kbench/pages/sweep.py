"""A sweep's runs together: each metric against one axis, as charts, tables and JSON."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kbench.core.display import Tabular
from kbench.core.documents import write_json
from kbench.core.errors import KbenchError, choices, counted, listed
from kbench.core.figures import Chart, Exhibit, Panel, Series, Table
from kbench.core.redaction import redacted
from kbench.core.summary import Metric
from kbench.models.options import format_value
from kbench.pages.report import Report
from kbench.pages.sections import Section, blocks_of
from kbench.pages.tables import Cell, PageTable, Score, deviation_note
from kbench.pages.terminal import console, print_headlines, print_table, say, with_interval
from kbench.runs.runner import Forecast
from kbench.runs.sweep import Failure, Point, Sweep, SweptRun
from kbench.suites.base import headlines_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT_VERSION = 1
MODEL = "model"
_LOG_SPAN = 16  # An axis whose ends differ by this factor is logarithmic.


@dataclass(frozen=True, repr=False)
class SweepReport(Tabular):
    """What a sweep did. Any verb that takes a path takes one of its `runs` too."""

    sweep: Sweep
    x: str | None = None
    forecasts: Sequence[tuple[Point, Forecast]] = ()  # What was left of each point beforehand.
    runs: Sequence[SweptRun] = ()
    failures: Sequence[Failure] = ()

    @property
    def page(self) -> Path:
        return self.sweep.output / "sweep.html"

    @property
    def axis(self) -> str:
        """The last part of a setting's path is name enough. Any other name is sought in the runs' details."""
        varying = self.sweep.varying
        if self.x is None:
            return varying[0] if varying else MODEL
        matches = [name for name in varying if name.endswith(f".{self.x}")]
        return matches[0] if len(matches) == 1 and self.x not in varying else self.x

    def label(self, point: Point) -> str:
        return point.label(self.sweep.varying)

    def figures(self) -> dict[str, Figure]:
        """Each chart as a matplotlib object, by name."""
        return self.report.figures()

    @functools.cached_property
    def report(self) -> Report:
        base, rows = self.sweep.base, [[self.label(f.point), f.cause] for f in self.failures]
        failed = PageTable(
            "failed", "Failed points", "They have no values.", ["Run", "Cause"], rows, prose=True
        )
        shown = blocks_of(exhibits(self.runs, self.sweep.varying, self.axis, self.failures))
        blocks = [*(table for table in (failed, _headlines(self.runs)) if table.rows), *shown]
        section = Section("Figures and tables", blocks, deviations=base.deviations.labels())
        return Report(", ".join([f"Sweep of {base.protocol.id}", *base.deviations.labels()]), [section])

    def write(self) -> None:
        report = self.report  # A mistaken axis is refused before anything is replaced.
        write_json(self.sweep.output / "sweep.json", self.to_json())
        report.write(self.page)

    @property
    def caption(self) -> str:
        points = counted(len(self.forecasts), "point")
        if self.failures:
            labels = listed(f"({self.label(failure.point)})" for failure in self.failures)
            return f"{len(self.failures)} of {points} failed: {labels}."
        base = self.sweep.base
        return f"{points} on {base.protocol.id}. {deviation_note(base.deviations.labels())}".rstrip()

    def rows(self) -> list[dict[str, Any]]:
        if not self.runs and not self.failures:
            return [{"run": self.label(point), "work": str(left)} for point, left in self.forecasts]
        places = {name: [run.point.coordinates.get(name) for run in self.runs] for name in self.sweep.varying}
        for name, values in places.items():  # A column has one type.
            if not all(value is None or _is_number(value) for value in values):
                places[name] = [value if value is None else format_value(value) for value in values]
        taken = (MODEL, "task", "name", "value", "low", "high", "n")
        return [
            {
                MODEL: redacted(run.point.model),
                **{f"{name}=" if name in taken else name: values[i] for name, values in places.items()},
                **metric.row(),
            }
            for i, run in enumerate(self.runs)
            for metric in run.summary.metrics
        ]

    def to_json(self) -> dict[str, Any]:
        def place(point: Point) -> dict[str, Any]:
            return {
                "options": redacted(dict(point.request.options)),
                "settings": redacted(dict(point.settings)),
            }

        points = [
            {
                "model": run.summary.model.id,
                **place(run.point),
                "protocol": run.summary.protocol,
                "protocol_sha256": run.summary.protocol_sha256,
                "deviations": run.summary.deviations.labels(),
                "run": run.folder.relative_to(self.sweep.output).as_posix(),
                "headlines": [headline.to_json() for headline in headlines_of(run.result)],
                "metrics": [asdict(metric) for metric in run.summary.metrics],
            }
            for run in self.runs
        ]
        failed = [
            {"model": redacted(f.point.model), **place(f.point), "cause": f.cause} for f in self.failures
        ]
        return {"format_version": FORMAT_VERSION, "points": points, "failed": failed}


def _headlines(runs: Sequence[SweptRun]) -> PageTable:
    cells: dict[tuple[str, str], dict[str, Cell]] = {}
    for run in runs:
        for headline in headlines_of(run.result):
            cells.setdefault((run.result.label, headline.track), {})[headline.title] = Score(headline)
    titles = list(dict.fromkeys(t for own in sorted(cells.values(), key=len, reverse=True) for t in own))
    rows: list[list[Cell]] = [[*key, *map(own.get, titles)] for key, own in cells.items()]
    return PageTable("headline", "Headline", "Values with 95% intervals.", ["Run", "Track", *titles], rows)


def exhibits(
    runs: Sequence[SweptRun], varying: Sequence[str], x: str, failures: Sequence[Failure] = ()
) -> Iterator[Exhibit]:
    if not failures:  # Otherwise the axis may be that of the points that failed.
        _check_axis(runs, varying, x)
    for name in _metric_names(runs):
        panels = [panel for task in _tasks(runs) if (panel := _panel(runs, varying, x, task, name))]
        caption = "Each point is a run, with its 95% interval."
        if any(panel.levels for panel in panels):
            caption += f" A level line is a run that has no {x}."
        if failures:
            caption += f" Failed, and so not drawn: {'; '.join(f.point.label(varying) for f in failures)}."
        yield Chart(f"sweep-{name}", f"{name} against {x}", caption, panels)
    measured = [] if x in (MODEL, *varying) else [x]
    rows = [
        [
            redacted(run.point.model),
            *(_cell(run.point.coordinates.get(name, "")) for name in varying),
            *(metric.task, metric.name),
            *(_cell(run.summary.details.get(metric.task, {}).get(name, "")) for name in measured),
            *(metric.value, *metric.interval, metric.n),
        ]
        for run in runs
        for metric in run.summary.metrics
    ]
    for point in (failure.point for failure in failures):
        places = [_cell(point.coordinates.get(name, "")) for name in varying]
        rows.append([redacted(point.model), *places, "", "FAILED", *[""] * (len(measured) + 4)])
    columns = [MODEL, *varying, "task", "metric", *measured, "value", "low", "high", "n"]
    yield Table("sweep", "All values", "With the ends of their 95% intervals.", columns, rows)


def print_sweep(swept: SweepReport) -> None:
    runs, varying, x = swept.runs, swept.sweep.varying, swept.axis
    print_headlines([run.result for run in runs])
    names, measured = _metric_names(runs), [] if x in (MODEL, *varying) else [x]
    # As many metrics side by side as the terminal has room for.
    used = max((len(run.point.label(varying)) for run in runs), default=0) + 16 * len(measured)
    across = max(1, (console().width - used) // 25)
    for task in _tasks(runs):
        for start in range(0, len(names), across):
            shown = [
                name for name in names[start : start + across] if any(_metric(r, task, name) for r in runs)
            ]
            rows = [
                [
                    run.point.label(varying),
                    *(_cell(run.summary.details.get(task, {}).get(name, "")) for name in measured),
                    *(
                        with_interval(m.value, m.interval) if (m := _metric(run, task, n)) else ""
                        for n in shown
                    ),
                ]
                for run in runs
            ]
            if shown:
                print_table(
                    ["run", *measured, *shown], rows, "" if start else f"{task}: value [95% interval]"
                )
                say()
    for failure in swept.failures:
        say(f"FAILED: {swept.label(failure.point)}: {failure.cause}")
    if note := deviation_note(swept.sweep.base.deviations.labels()):
        say(note)
    say(f"Report: {swept.page}")


def _panel(runs: Sequence[SweptRun], varying: Sequence[str], x: str, task: str, name: str) -> Panel | None:
    placed = [(run, metric, _place(run, task, x)) for run in runs if (metric := _metric(run, task, name))]
    places = [place for _, _, place in placed if place is not None]
    if not places:
        return None
    numeric = all(map(_is_number, places))
    curves, levels = defaultdict(list), {}
    for run, metric, place in placed:
        if place is None:
            levels[run.point.label(varying)] = metric.value
        else:
            label = name if x == MODEL and not varying else run.point.label(_others(run, varying, x))
            curves[label].append(metric.point(place if numeric else format_value(place)))
    series = [Series(label, sorted(c, key=lambda p: p.x) if numeric else c) for label, c in curves.items()]
    log_x = numeric and 0 < _LOG_SPAN * min(places) <= max(places)
    return Panel(
        task, x.rpartition(".")[2], name, series, "line" if numeric else "dots", log_x, levels=levels
    )


def _place(run: SweptRun, task: str, x: str) -> Any:
    """Where a run lies along the axis, or None if it is not on it."""
    if x in (coordinates := run.point.coordinates):
        return "null" if coordinates[x] is None else coordinates[x]
    if x == MODEL:
        return redacted(run.point.model)
    detail = run.summary.details.get(task, {}).get(x)
    return detail if _is_number(detail) else None


def _others(run: SweptRun, varying: Sequence[str], x: str) -> list[str]:
    """What tells curves apart. Against a measured quantity, a curve follows the model's first option."""
    own = [name for name in (*run.point.request.options, *run.point.settings) if name in varying]
    return [name for name in own if name != x] if x in (MODEL, *varying) else own[1:]


def _check_axis(runs: Sequence[SweptRun], varying: Sequence[str], x: str) -> None:
    if all(_place(run, task, x) is None for run in runs for task in run.summary.tasks):
        details = (detail for run in runs for detail in run.summary.details.values())
        measured = dict.fromkeys(key for detail in details for key in detail if _is_number(detail[key]))
        hint = choices(x, [*varying, MODEL, *measured])
        raise KbenchError(f"--x: no run has {x!r}. {hint} The runs are kept, so another try costs nothing.")


def _metric(run: SweptRun, task: str, name: str) -> Metric | None:
    return run.summary.by_key.get((task, name))


def _tasks(runs: Sequence[SweptRun]) -> list[str]:
    return list(dict.fromkeys(task for run in runs for task in run.summary.tasks))


def _metric_names(runs: Sequence[SweptRun]) -> list[str]:
    return list(dict.fromkeys(metric.name for run in runs for metric in run.summary.metrics))


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _cell(value: Any) -> str | int | float:
    return value if _is_number(value) else format_value(value)
