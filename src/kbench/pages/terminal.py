"""Tables for the terminal."""

import re
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from kbench.core.protocol import Protocol
from kbench.core.summary import Summary

_UNBOUNDED = 10_000


def console() -> Console:
    """Users' text stays text, and a table sent to a file or a pipe is not folded."""
    found = Console(markup=False, emoji=False, highlight=False)
    if not found.is_terminal:
        found.width = _UNBOUNDED
    return found


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]], title: str = "") -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    for column in columns:
        table.add_column(plain(column), overflow="fold")  # An ellipsis would hide digits.
    for row in rows:
        table.add_row(*map(plain, row))
    out = console()
    if title:
        out.print(plain(title), style="bold", soft_wrap=True)
    out.print(table)


def plain(value: object) -> str:
    """Text without the control characters that a terminal would obey."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "?", str(value))


def with_interval(value: float, interval: Sequence[float]) -> str:
    return f"{value:.4f} [{interval[0]:.4f}, {interval[1]:.4f}]"


def print_summary(protocol: Protocol, summary: Summary) -> None:
    cells = {key: with_interval(metric.value, metric.interval) for key, metric in summary.by_key.items()}
    names = [name for name in protocol.metrics if any((task, name) in cells for task in summary.tasks)]
    # As many metrics side by side as the terminal has room for.
    room = console().width - max(map(len, summary.tasks))
    across = max(1, room // (2 + max(*map(len, names), *map(len, cells.values()))))
    facts = [*summary.deviations.labels(), *(f"{k}={v}" for k, v in summary.model.disclosures.items())]
    title = ", ".join([f"{summary.model.id} on {summary.protocol}", *facts]) + ": value [95% interval]"
    for start in range(0, len(names), across):
        shown = names[start : start + across]
        rows = [[task, *(cells.get((task, name), "") for name in shown)] for task in summary.tasks]
        print_table(["task", *shown], rows, "" if start else title)
        console().print()
    if summary.usage:
        counts = ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in summary.usage.items())
        console().print(plain(f"Usage: {counts}."), soft_wrap=True)
