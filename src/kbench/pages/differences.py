"""What `kbench diff` found, for the terminal and as JSON."""

import itertools
import re
from dataclasses import asdict
from typing import Any

from kbench.core.summary import Metric
from kbench.leaderboard.eligibility import listed
from kbench.models.options import format_value
from kbench.pages.terminal import print_table, with_interval
from kbench.pages.verdicts import counted, say
from kbench.runs.diff import Diff, Paired

MOST_CHANGES = 15  # Shown for one area.


def print_diff(found: Diff) -> None:
    for letter, side in (("A", found.a), ("B", found.b)):
        facts = ", ".join([side.summary.protocol, *side.summary.deviations.labels()])
        say(f"{letter}: {side.summary.model.id} on {facts} ({side.name})")
    if found.paired:
        say("")
        print_table(
            ["task", "metric", "A", "B", "B - A [95% interval]", "differ", ""], map(_row, found.paired)
        )
        say(
            f"\n* {found.excluding_zero} of {counted(len(found.paired), 'interval')} exclude zero. If "
            f"the two were equally good, up to about {found.expected_by_chance:g} would by chance."
        )
    _print_unpaired(found)
    _print_changes(found)


def _print_unpaired(found: Diff) -> None:
    tasks_a, tasks_b = found.a.summary.tasks, found.b.summary.tasks
    shared = set(tasks_a) & set(tasks_b)
    if rows := [[*u.key, _alone(u.a), _alone(u.b), u.reason] for u in found.unpaired if u.key[0] in shared]:
        say("")
        print_table(["task", "metric", "A", "B", "why"], rows, "Not paired")
    for letter, tasks in (("A", tasks_a), ("B", tasks_b)):
        if alone := [task for task in tasks if task not in shared]:
            say(f"\nOnly {letter} ran {listed(alone)}.")


def _print_changes(found: Diff) -> None:
    say("")
    if not found.changes:
        say("Provenance is the same: protocol, data, model, code, packages and machine.")
        return
    rows, areas = [], {change.area for change in found.changes}
    for area, group in itertools.groupby(found.changes, lambda change: change.area):
        changes = list(group)
        rows += [[area, change.key, _brief(change.a), _brief(change.b)] for change in changes[:MOST_CHANGES]]
        if len(changes) > MOST_CHANGES:
            rows.append([area, f"and {len(changes) - MOST_CHANGES} more: see --json", "", ""])
    print_table(["area", "what", "A", "B"], rows, "What differs in provenance")
    if same := [area for area in ("protocol", "data", "model", "code", "packages") if area not in areas]:
        say(f"\nThe same in both: {', '.join(same)}.")


def _row(row: Paired) -> list[str]:
    gap = row.difference
    return [
        row.a.task,
        row.a.name,
        f"{row.a.value:.4f}",
        f"{row.b.value:.4f}",
        f"{gap.value:+.4f} [{gap.interval[0]:+.4f}, {gap.interval[1]:+.4f}]",
        f"{gap.discordant}/{gap.n}",
        f"* {row.better} better" if row.better else "*" if gap.sign else "",
    ]


def _alone(metric: Metric | None) -> str:
    return with_interval(metric.value, metric.interval) if metric else ""


def _brief(value: Any) -> str:
    text = "-" if value is None else format_value(value)
    return re.sub(r"\b([0-9a-f]{12})[0-9a-f]{28,52}\b", r"\1", text)


def diff_json(found: Diff) -> dict[str, Any]:
    def numbers(metric: Metric | None) -> dict[str, Any] | None:
        return {"value": metric.value, "interval": metric.interval} if metric else None

    return {
        "format_version": 1,
        **{
            letter: {"run": side.name, "protocol": side.summary.protocol, "model": side.summary.model.id}
            for letter, side in (("a", found.a), ("b", found.b))
        },
        "metrics": [
            {
                "task": row.a.task,
                "name": row.a.name,
                "a": row.a.value,
                "b": row.b.value,
                "difference": row.difference.value,
                **{key: value for key, value in asdict(row.difference).items() if key != "value"},
                "excludes_zero": row.difference.sign != 0,
                "better": row.better and row.better.lower(),
            }
            for row in found.paired
        ],
        "excluding_zero": found.excluding_zero,
        "expected_by_chance": found.expected_by_chance,
        "unpaired": [
            {"task": u.key[0], "name": u.key[1], "a": numbers(u.a), "b": numbers(u.b), "reason": u.reason}
            for u in found.unpaired
        ],
        "provenance": [asdict(change) for change in found.changes],
    }
