"""What a page holds, apart from how it is drawn. Nothing here needs matplotlib."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from kbench.core.figures import Chart, Exhibit, Gallery, Panel, Point, Series, Table
from kbench.core.summary import AuditVerdict, Result
from kbench.leaderboard.standings import IMPOSSIBLE, Division, Ranking, disclosed
from kbench.pages.tables import TIES, Cell, PageTable, Score
from kbench.suites.base import exhibits_of, impossible_scores

_DIRECTIONS = {"higher": "Higher is better.", "lower": "Lower is better.", "none": "Neither way is better."}
_HEADLINE_TIES = (
    "Results that share a letter in a column are tied: their intervals overlap. Bold marks those that no "
    "other beats. Places follow the first figure, and then the next."
)
Block = Chart | Gallery | PageTable


@dataclass(frozen=True)
class Section:
    heading: str
    blocks: Sequence[Block]
    notes: Sequence[str] = ()
    data: PageTable | None = None  # Offered as CSV, and not shown.
    deviations: Sequence[str] = ()  # Those that all its results share. A label names any other.


def blocks_of(exhibits: Iterable[Exhibit]) -> list[Block]:
    """The exhibits that have something to show."""
    blocks = (PageTable.of(exhibit) if isinstance(exhibit, Table) else exhibit for exhibit in exhibits)
    return [block for block in blocks if (block.panels if isinstance(block, Chart) else block.rows)]


def figure_sections(results: Sequence[Result]) -> Iterator[Section]:
    """Each suite's own exhibits, of all its results at once."""
    suites = list(dict.fromkeys(result.protocol.document["suite"] for result in results))
    for suite in suites:
        own = [result for result in results if result.protocol.document["suite"] == suite]
        blocks = blocks_of(exhibits_of(own))
        if not any(isinstance(block, Chart) for block in blocks):
            blocks.insert(0, _overview(own))
        blocks += blocks_of(_training_exhibits([result for result in own if result.summary.training]))
        if len(suites) > 1:
            blocks = [
                replace(block, name=f"{suite}-{block.name.removeprefix(f'{suite}-')}") for block in blocks
            ]
        yield Section(
            f"Figures: {suite}" if len(suites) > 1 else "Figures", blocks, deviations=_shared_deviations(own)
        )


def _training_exhibits(results: Sequence[Result]) -> Iterator[Exhibit]:
    curves: dict[str, dict[str, list[Point]]] = {}
    rows = []
    for result in results:
        training = result.summary.training
        for stage in training["stages"]:
            for name, points in stage["curves"].items():
                own = curves.setdefault(name, {}).setdefault(result.label, [])
                own += [Point(tokens / 1e6, value) for _, tokens, value in points]
        tokens = "unknown" if training["tokens"] is None else training["tokens"]
        rows.append(
            [result.label, training["protocol"], training["parameters"], tokens, round(training["seconds"])]
        )
    panels = [
        Panel(
            "Training loss" if name == "loss" else f"Validation: {name}",
            "Tokens read, millions",
            name.partition(" ")[0],
            [Series(label, points) for label, points in curves[name].items()],
            fraction=name != "loss",
        )
        for name in sorted(curves, key=lambda name: name != "loss")
    ]
    caption = "The loss is on the samples of the moment, so it rises when harder ones begin."
    yield Chart("training-curves", "Training", caption, panels)
    columns = ["Model", "Trained under", "Parameters", "Tokens", "Seconds"]
    caption = "Seconds are the wall time of training, on the machine of each run."
    yield Table("training-cost", "The cost of training", caption, columns, rows)


def _shared_deviations(results: Sequence[Result]) -> list[str]:
    labels = [result.summary.deviations.labels() for result in results]
    return [label for label in labels[0] if all(label in own for own in labels)]


def with_disclosures(results: Sequence[Result]) -> list[Result]:
    """Where results that are never ranked together share a figure, their labels must say so."""
    common = set.intersection(*(set(disclosed(result)) for result in results)) if results else set()
    facts = ([f for f in disclosed(r) if f not in common and f not in r.label] for r in results)
    return [
        replace(r, label=f"{r.label} [{', '.join(f)}]") if f else r
        for r, f in zip(results, facts, strict=True)
    ]


def headline_sections(divisions: Sequence[Division], trust: Mapping[str, str]) -> Iterator[Section]:
    for label, division in zip(_labels(divisions), divisions, strict=True):
        prefix = f"{label}-" if len(divisions) > 1 else ""
        if tables := [_ranking_table(r, division, prefix, trust) for r in division.rankings]:
            about = dict.fromkeys(h.about for r in division.rankings for h in r.figures if h.about)
            yield Section(
                f"Headline: {label}" if label else "Headline",
                tables,
                [" ".join(about), _HEADLINE_TIES],
                deviations=_shared_deviations(division.results),
            )


def result_sections(divisions: Sequence[Division], trust: Mapping[str, str]) -> Iterator[Section]:
    for i, (label, division) in enumerate(zip(_labels(divisions), divisions, strict=True)):
        yield Section(
            f"Results: {label}" if label else "Results",
            list(_MetricTables(division, f"{label}-" if len(divisions) > 1 else "", trust).tables()),
            [TIES] if division.ranks else [],
            None if i else _every_number(divisions),
            _shared_deviations(division.results),
        )


def _labels(divisions: Sequence[Division]) -> Iterator[str]:
    hashes = {division.protocol.sha256: division.protocol.id for division in divisions}
    for division in divisions:
        protocol = division.protocol
        namesakes = list(hashes.values()).count(protocol.id) > 1
        name = f"{protocol.id} {protocol.sha256[:8]}" if namesakes else protocol.id if len(hashes) > 1 else ""
        yield ", ".join(filter(None, [name, division.label]))


def _ranking_table(ranking: Ranking, division: Division, prefix: str, trust: Mapping[str, str]) -> PageTable:
    rows: list[dict[str, Cell]] = [
        {
            "Entry" if trust else "Run": row.result.label,
            "Place": row.place,
            **{
                figure.title: Score(own, row.ranks.get(figure.name))
                if (own := row.headlines.get(figure.name))
                else None
                for figure in ranking.figures
            },
            "Trust": trust.get(row.result.label),
            "Remark": row.placement.remark or None,
        }
        for row in ranking.rows
    ]
    columns = [column for column in rows[0] if any(row[column] is not None for row in rows)]
    title = ", ".join(filter(None, [f"Track {ranking.track}", ranking.division]))
    name = f"{prefix}headline-{ranking.track}-{ranking.division.replace(',', '')}"
    caption = f"{division.protocol.id}: values with 95% intervals. Higher is better."
    return PageTable(name, title, caption, columns, [[row[c] for c in columns] for row in rows], ["Place"])


def audit_text(audit: AuditVerdict | None) -> str:
    if audit is None:
        return "none"
    return "passed" if audit.passed else f"FAILED {', '.join(audit.failed)}".strip()


def _overview(results: Sequence[Result]) -> Chart:
    """Every metric by task, for a suite that brings no chart of its own."""
    panels = []
    for name in dict.fromkeys(metric.name for result in results for metric in result.summary.metrics):
        series = [
            Series(result.label, [m.point(m.task) for m in result.summary.metrics if m.name == name])
            for result in results
        ]
        panels.append(Panel(name, "", name, series, "dots"))
    return Chart("by-task", "Results by task", "Bars are 95% intervals.", panels)


@dataclass(frozen=True)
class _MetricTables:
    """Every metric of one division."""

    division: Division
    prefix: str = ""  # Of the files' names.
    trust: Mapping[str, str] = field(default_factory=dict)  # By label. Only entries have it.

    @functools.cached_property
    def impossible(self) -> set[str]:
        return {result.label for result in self.division.results if impossible_scores(result)}

    @property
    def tasks(self) -> list[str]:
        run = {task for result in self.division.results for task in result.summary.tasks}
        return [task for task in self.division.protocol.tasks if task in run]

    @property
    def metrics(self) -> list[str]:
        run = {name for result in self.division.results for _, name in result.summary.by_key}
        return [name for name in self.division.protocol.metrics if name in run]

    def tables(self) -> Iterator[PageTable]:
        """As few tables as will hold every number, with the rivals of a number in its column."""
        results, tasks, metrics = self.division.results, self.tasks, self.metrics
        if len(results) == 1 and not self.trust:
            rows = [[task, *(self._score(results[0], task, name) for name in metrics)] for task in tasks]
            yield self._table("results", results[0].label, metrics, ["Task", *metrics], rows)
        elif len(tasks) < len(metrics):
            for task in tasks:
                yield self._rivals(task, {name: (task, name) for name in metrics})
        else:
            for name in metrics:
                yield self._rivals(name, {task: (task, name) for task in tasks})

    def _rivals(self, title: str, keys: Mapping[str, tuple[str, str]]) -> PageTable:
        results = [r for r in self.division.results if any(key in r.summary.by_key for key in keys.values())]
        keys = {column: key for column, key in keys.items() if any(key in r.summary.by_key for r in results)}
        rows = [
            [
                f"{r.label} [{IMPOSSIBLE}]" if r.label in self.impossible else r.label,
                *([self.trust[r.label]] if self.trust else []),
                *(self._score(r, *k) for k in keys.values()),
            ]
            for r in results
        ]
        columns = [*(["Entry", "Trust"] if self.trust else ["Run"]), *keys]
        return self._table(title, title, list(dict.fromkeys(n for _, n in keys.values())), columns, rows)

    def _table(
        self, name: str, title: str, metrics: list[str], columns: list[str], rows: Sequence[Sequence[Cell]]
    ) -> PageTable:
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
        return PageTable(self.prefix + name, title, caption, columns, rows, lowest_first)

    def _score(self, result: Result, task: str, name: str) -> Score | None:
        metric = result.summary.by_key.get((task, name))
        return Score(metric, self.division.ranks.get((result.label, (task, name)))) if metric else None


def _every_number(divisions: Sequence[Division]) -> PageTable:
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
    return PageTable("every-number", "", "", columns, rows)
