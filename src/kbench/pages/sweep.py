"""A sweep's runs together: each metric against one axis, as charts, tables and JSON."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from kbench.core.errors import KbenchError, choices
from kbench.core.figures import Chart, Exhibit, Panel, Series, Table
from kbench.core.redaction import redacted
from kbench.core.summary import Metric
from kbench.models.options import format_value
from kbench.pages.terminal import console, print_table, with_interval
from kbench.runs.sweep import Finished

FORMAT_VERSION = 1
MODEL = "model"
_LOG_SPAN = 16  # An axis whose ends differ by this factor is logarithmic.


def axis_named(x: str | None, varying: Sequence[str]) -> str:
    """The last part of a setting's path is name enough. Any other name is sought in the runs' details."""
    if x is None:
        return varying[0] if varying else MODEL
    matches = [name for name in varying if name.endswith(f".{x}")]
    return matches[0] if len(matches) == 1 and x not in varying else x


def exhibits(runs: Sequence[Finished], varying: Sequence[str], x: str) -> Iterator[Exhibit]:
    _check_axis(runs, varying, x)
    for name in _metric_names(runs):
        panels = [panel for task in _tasks(runs) if (panel := _panel(runs, varying, x, task, name))]
        caption = "Each point is a run, with its 95% interval."
        if any(panel.levels for panel in panels):
            caption += f" A level line is a run that has no {x}."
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
    columns = [MODEL, *varying, "task", "metric", *measured, "value", "low", "high", "n"]
    yield Table("sweep", "All values", "With the ends of their 95% intervals.", columns, rows)


def print_sweep(runs: Sequence[Finished], varying: Sequence[str], x: str) -> None:
    names, measured = _metric_names(runs), [] if x in (MODEL, *varying) else [x]
    # As many metrics side by side as the terminal has room for.
    used = max(len(run.point.label(varying)) for run in runs) + 16 * len(measured)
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
                console().print()


def as_json(runs: Sequence[Finished], output: Path) -> dict[str, Any]:
    points = [
        {
            "model": run.summary.model.id,
            "options": redacted(dict(run.point.request.options)),
            "settings": redacted(dict(run.point.settings)),
            "protocol": run.summary.protocol,
            "protocol_sha256": run.summary.protocol_sha256,
            "deviations": run.summary.deviations.labels(),
            "run": run.folder.relative_to(output).as_posix(),
            "metrics": [asdict(metric) for metric in run.summary.metrics],
        }
        for run in runs
    ]
    return {"format_version": FORMAT_VERSION, "points": points}


def _panel(runs: Sequence[Finished], varying: Sequence[str], x: str, task: str, name: str) -> Panel | None:
    found = [(run, metric, _place(run, task, x)) for run in runs if (metric := _metric(run, task, name))]
    places = [place for _, _, place in found if place is not None]
    if not places:
        return None
    numeric = all(map(_is_number, places))
    curves, levels = defaultdict(list), {}
    for run, metric, place in found:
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


def _place(run: Finished, task: str, x: str) -> Any:
    """Where a run lies along the axis, or None if it is not on it."""
    if x in (coordinates := run.point.coordinates):
        return "null" if coordinates[x] is None else coordinates[x]
    if x == MODEL:
        return redacted(run.point.model)
    detail = run.summary.details.get(task, {}).get(x)
    return detail if _is_number(detail) else None


def _others(run: Finished, varying: Sequence[str], x: str) -> list[str]:
    """What tells curves apart. Against a measured quantity, a curve follows the model's first option."""
    own = [name for name in (*run.point.request.options, *run.point.settings) if name in varying]
    return [name for name in own if name != x] if x in (MODEL, *varying) else own[1:]


def _check_axis(runs: Sequence[Finished], varying: Sequence[str], x: str) -> None:
    if all(_place(run, task, x) is None for run in runs for task in run.summary.tasks):
        details = (detail for run in runs for detail in run.summary.details.values())
        measured = dict.fromkeys(key for detail in details for key in detail if _is_number(detail[key]))
        hint = choices(x, [*varying, MODEL, *measured])
        raise KbenchError(f"--x: no run has {x!r}. {hint} The runs are kept, so another try costs nothing.")


def _metric(run: Finished, task: str, name: str) -> Metric | None:
    return run.summary.by_key.get((task, name))


def _tasks(runs: Sequence[Finished]) -> list[str]:
    return list(dict.fromkeys(task for run in runs for task in run.summary.tasks))


def _metric_names(runs: Sequence[Finished]) -> list[str]:
    return list(dict.fromkeys(metric.name for run in runs for metric in run.summary.metrics))


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _cell(value: Any) -> str | int | float:
    return value if _is_number(value) else format_value(value)
