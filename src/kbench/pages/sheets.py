"""Tables ready to be shown: a suite's own, and those of every metric of some results."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from kbench.core.figures import Table
from kbench.core.summary import Metric, Result
from kbench.leaderboard.standings import Division, Rank

_DIRECTIONS = {"higher": "Higher is better.", "lower": "Lower is better.", "none": "Neither way is better."}
TIES = (
    "Results that share a letter in a column are tied: their paired difference does not exclude zero. "
    "Bold marks those that no other beats. Results without outcomes are not ranked."
)


@dataclass(frozen=True)
class Score:
    metric: Metric
    rank: Rank | None = None

    @property
    def value(self) -> str:
        return f"{self.metric.value:.4f}"

    @property
    def interval(self) -> str:
        return "[{:.4f}, {:.4f}]".format(*self.metric.interval)

    @property
    def groups(self) -> str:
        return ",".join(self.rank.groups) if self.rank else ""

    @property
    def leads(self) -> bool:
        return bool(self.rank and self.rank.leads)


@dataclass(frozen=True)
class Link:
    text: str
    href: str


@dataclass(frozen=True)
class Code:
    text: str


Cell = str | int | float | Score | Link | Code | None


@dataclass(frozen=True)
class Sheet:
    name: str
    title: str
    caption: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    lowest_first: Sequence[str] = ()  # Columns of numbers in which less is better.
    prose: bool = False  # Long text, which a narrow screen shows row by row.

    @classmethod
    def of(cls, table: Table) -> "Sheet":
        return cls(table.name, table.title, table.caption, table.columns, table.rows)


def clean(text: object) -> str:
    """Text without what no format can hold, or what would reorder the text around it."""
    return re.sub(
        r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]",
        "?",
        str(text),
    )


def text_of(cell: Cell) -> str:
    if isinstance(cell, Score):
        return f"{cell.value} {cell.interval}"
    if isinstance(cell, Link | Code):
        return clean(cell.text)
    if isinstance(cell, float):
        return f"{cell:.4f}" if 1e-3 <= abs(cell) < 1e4 or not cell else f"{cell:.4g}"
    return "–" if cell is None else clean(cell)


def number_of(cell: Cell) -> float | None:
    return cell.metric.value if isinstance(cell, Score) else cell if isinstance(cell, int | float) else None


@dataclass(frozen=True)
class Scoreboard:
    """The tables of one division."""

    division: Division
    prefix: str = ""  # Of the files' names.
    trust: Mapping[str, str] = field(default_factory=dict)  # By label. Only entries have it.

    @property
    def tasks(self) -> list[str]:
        found = {task for result in self.division.results for task in result.summary.tasks}
        return [task for task in self.division.protocol.tasks if task in found]

    @property
    def metrics(self) -> list[str]:
        found = {name for result in self.division.results for _, name in result.summary.by_key}
        return [name for name in self.division.protocol.metrics if name in found]

    def sheets(self) -> Iterator[Sheet]:
        """As few tables as will hold every number, with the rivals of a number in its column."""
        results, tasks, metrics = self.division.results, self.tasks, self.metrics
        if len(results) == 1 and not self.trust:
            rows = [[task, *(self._score(results[0], task, name) for name in metrics)] for task in tasks]
            yield self._sheet("results", results[0].label, metrics, ["Task", *metrics], rows)
        elif len(tasks) < len(metrics):
            for task in tasks:
                yield self._rivals(task, {name: (task, name) for name in metrics})
        else:
            for name in metrics:
                yield self._rivals(name, {task: (task, name) for task in tasks})

    def _rivals(self, title: str, keys: Mapping[str, tuple[str, str]]) -> Sheet:
        results = [r for r in self.division.results if any(key in r.summary.by_key for key in keys.values())]
        keys = {column: key for column, key in keys.items() if any(key in r.summary.by_key for r in results)}
        rows = [
            [
                r.label,
                *([self.trust[r.label]] if self.trust else []),
                *(self._score(r, *k) for k in keys.values()),
            ]
            for r in results
        ]
        columns = [*(["Entry", "Trust"] if self.trust else ["Run"]), *keys]
        return self._sheet(title, title, list(dict.fromkeys(n for _, n in keys.values())), columns, rows)

    def _sheet(
        self, name: str, title: str, metrics: list[str], columns: list[str], rows: Sequence[Sequence[Cell]]
    ) -> Sheet:
        protocol = self.division.protocol
        ways = {metric: protocol.metrics[metric]["direction"] for metric in metrics}
        lower = [metric for metric in metrics if ways[metric] == "lower"]
        if len(set(ways.values())) == 1:
            caption, lowest_first = _DIRECTIONS[ways[metrics[0]]], columns if lower else []
        else:
            others = (
                f"{metric}: {_DIRECTIONS[way].lower()}" for metric, way in ways.items() if way != "higher"
            )
            caption, lowest_first = " ".join(others), lower
        where = ", ".join(filter(None, [protocol.id, self.division.label]))
        caption = f"{where}: values with 95% intervals. {caption}"
        return Sheet(self.prefix + name, title, caption, columns, rows, lowest_first)

    def _score(self, result: Result, task: str, name: str) -> Score | None:
        metric = result.summary.by_key.get((task, name))
        return Score(metric, self.division.ranks.get((result.label, (task, name)))) if metric else None


def every_number(divisions: Sequence[Division]) -> Sheet:
    """One row for each value, for a user's own analysis."""
    columns = [
        "label",
        "model",
        "protocol",
        "division",
        "task",
        "metric",
        "value",
        "low",
        "high",
        "method",
        "n",
    ]
    rows: list[list[Cell]] = [
        [
            r.label,
            r.summary.model.id,
            r.protocol.id,
            d.label,
            m.task,
            m.name,
            m.value,
            *m.interval,
            m.method,
            m.n,
        ]
        for d in divisions
        for r in d.results
        for m in r.summary.metrics
    ]
    return Sheet("every-number", "", "", columns, rows)
