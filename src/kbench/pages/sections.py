"""What a page holds, apart from how it is drawn. Nothing here needs matplotlib."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from kbench.core.figures import Chart, Exhibit, Gallery, Panel, Series, Table
from kbench.core.summary import AuditVerdict, Result
from kbench.leaderboard.standings import Division, disclosed
from kbench.pages.sheets import TIES, Scoreboard, Sheet, every_number
from kbench.suites.base import exhibits_of

Block = Chart | Gallery | Sheet


@dataclass(frozen=True)
class Section:
    heading: str
    blocks: Sequence[Block]
    notes: Sequence[str] = ()
    data: Sheet | None = None  # Offered as CSV, and not shown.


def blocks_of(exhibits: Iterable[Exhibit]) -> list[Block]:
    """The exhibits that have something to show."""
    blocks = (Sheet.of(exhibit) if isinstance(exhibit, Table) else exhibit for exhibit in exhibits)
    return [block for block in blocks if (block.panels if isinstance(block, Chart) else block.rows)]


def figure_sections(results: Sequence[Result]) -> Iterator[Section]:
    """Each suite's own exhibits, of all its results at once."""
    suites = list(dict.fromkeys(result.protocol.document["suite"] for result in results))
    for suite in suites:
        own = [result for result in results if result.protocol.document["suite"] == suite]
        blocks = blocks_of(exhibits_of(own))
        if not any(isinstance(block, Chart) for block in blocks):
            blocks.insert(0, _overview(own))
        if len(suites) > 1:
            blocks = [
                replace(block, name=f"{suite}-{block.name.removeprefix(f'{suite}-')}") for block in blocks
            ]
        yield Section(f"Figures: {suite}" if len(suites) > 1 else "Figures", blocks)


def with_disclosures(results: Sequence[Result]) -> list[Result]:
    """Where results that are never ranked together share a figure, their labels must say so."""
    common = set.intersection(*(set(disclosed(result)) for result in results)) if results else set()
    facts = ([f for f in disclosed(r) if f not in common and f not in r.label] for r in results)
    return [
        replace(r, label=f"{r.label} [{', '.join(f)}]") if f else r
        for r, f in zip(results, facts, strict=True)
    ]


def result_sections(
    divisions: Sequence[Division], trust: Mapping[str, str] | None = None
) -> Iterator[Section]:
    hashes = {division.protocol.sha256: division.protocol.id for division in divisions}
    for i, division in enumerate(divisions):
        protocol = division.protocol
        namesakes = list(hashes.values()).count(protocol.id) > 1
        name = f"{protocol.id} {protocol.sha256[:8]}" if namesakes else protocol.id if len(hashes) > 1 else ""
        label = ", ".join(filter(None, [name, division.label]))
        sheets = list(Scoreboard(division, f"{label}-" if len(divisions) > 1 else "", trust or {}).sheets())
        yield Section(
            f"Results: {label}" if label else "Results",
            sheets,
            [TIES] if division.ranks else [],
            None if i else every_number(divisions),
        )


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
