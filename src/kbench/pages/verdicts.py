"""What compare, verify and check found, for the terminal and as JSON."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from kbench.leaderboard.compare import CAVEAT, Comparison, Standing
from kbench.leaderboard.eligibility import listed
from kbench.pages.terminal import console, plain, print_table, with_interval


def say(text: str) -> None:
    console().print(plain(text), soft_wrap=True)


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def print_faults(faults: Sequence[str]) -> None:
    for fault in faults:
        say(fault)
    say(f"FAILED: {counted(len(faults), 'fault')}.")


def print_comparison(found: Comparison) -> None:
    rows = [
        [
            row.run.task,
            row.run.name,
            f"{row.run.value:.4f}",
            with_interval(row.reference.value, row.reference.interval),
            "pass" if row.passed else "OUTSIDE",
        ]
        for row in found.checked
    ]
    rows += [[m.task, m.name, f"{m.value:.4f}", "", "not checked"] for m in found.unchecked]
    entry = f"the {'published ' * found.entry.published}entry {found.entry.name}"
    title = f"{found.summary.model.id} on {found.summary.protocol}, against {entry}"
    print_table(["task", "metric", "run", "reference [95% interval]", "verdict"], rows, title)
    say(f"\n{CAVEAT}")
    if found.unchecked:
        tasks = listed(dict.fromkeys(metric.task for metric in found.unchecked))
        say(f"Not checked, since the entry lacks them: {counted(len(found.unchecked), 'metric')} of {tasks}.")
    if outside := [f"{row.run.name} of {row.run.task}" for row in found.checked if not row.passed]:
        count = f"{len(outside)} of {len(found.checked)}"
        say(f"FAILED: {count} outside the entry's intervals: {listed(outside, 6)}.")
    else:
        say(f"PASSED: {len(found.checked)} of {len(found.checked)} inside the entry's intervals.")


def print_standing(found: Standing) -> None:
    rows = [
        [
            place.run.task,
            place.run.name,
            with_interval(place.run.value, place.run.interval),
            f"{place.place} of {place.of}" if place.place else "not ranked",
            *(f"{near[0]} {near[1]:.4f}" if near else "" for near in (place.ahead, place.behind)),
        ]
        for place in found.places
    ]
    if rows:
        title = f"Where {found.summary.model.id} would stand on {found.summary.protocol}, by value alone"
        print_table(
            ["task", "metric", "run [95% interval]", "place", "next better", "next after"], rows, title
        )


def comparison_json(found: Comparison | Standing) -> dict[str, Any]:
    head = {"format_version": 1, "protocol": found.summary.protocol, "model": found.summary.model.id}
    if isinstance(found, Standing):
        places = [
            {"task": p.run.task, "name": p.run.name, "value": p.run.value, "place": p.place, "of": p.of}
            for p in found.places
        ]
        return {**head, "entry": None, "passed": None, "standing": places}
    metrics = [
        {
            **asdict(row.run),
            "reference": {"value": row.reference.value, "interval": row.reference.interval},
            "passed": row.passed,
        }
        for row in found.checked
    ]
    return {
        **head,
        "entry": found.entry.name,
        "published": found.entry.published,
        "passed": found.passed,
        "metrics": metrics,
        "unchecked": [asdict(metric) for metric in found.unchecked],
        "note": CAVEAT,
    }
