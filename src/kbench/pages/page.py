"""A report: one page about some runs, some results, or just some exhibits."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from kbench.core.errors import KbenchError
from kbench.core.figures import Exhibit
from kbench.core.summary import Result
from kbench.leaderboard.scrubbing import public_json, public_model
from kbench.leaderboard.standings import Contestant, divisions
from kbench.models.options import format_value
from kbench.pages.sections import (
    Section,
    audit_text,
    blocks_of,
    figure_sections,
    result_sections,
    with_disclosures,
)
from kbench.pages.sheets import Cell, Code, Sheet
from kbench.runs.finished import FinishedRun


def check_output(output: Path) -> None:
    if output.suffix.lower() not in (".html", ".htm") or output.is_dir():
        raise KbenchError(f"{output}: a report is one HTML file. Give --output a name like report.html.")


def write_page(
    output: Path, title: str, results: Sequence[Result] = (), exhibits: Iterable[Exhibit] = ()
) -> Path:
    """Write the exhibits, then the results with their suites' own. Gives the folder of figures and tables."""
    return _write(output, title, [Contestant(result) for result in results], exhibits, [])


def write_report(
    output: Path, runs: Sequence[Path], title: str = "", exhibits: Iterable[Exhibit] = ()
) -> Path:
    """As `write_page`, from run folders. Their outcomes show which results are tied."""
    check_output(output)
    finished = list({run.folder.path.resolve(): run for run in map(FinishedRun.read, runs)}.values())
    labels = _labels(finished)
    contestants = [
        Contestant(
            Result(label, run.protocol, run.summary, bool(run.audit and run.audit.passed)), run.outcomes
        )
        for label, run in zip(labels, finished, strict=True)
    ]
    protocols = list(dict.fromkeys(run.protocol.id for run in finished))
    title = title or f"Results on {', '.join(protocols[:3])}{' and others' * (len(protocols) > 3)}"
    return _write(output, title, contestants, exhibits, [Section("Runs", [_runs_sheet(labels, finished)])])


def _write(
    output: Path,
    title: str,
    contestants: Sequence[Contestant],
    exhibits: Iterable[Exhibit],
    last: list[Section],
) -> Path:
    from kbench.pages.html import write_html

    check_output(output)
    results = with_disclosures([contestant.result for contestant in contestants])
    given = blocks_of(exhibits)
    sections = [
        *([Section("Overview" if results else "Figures and tables", given)] if given else []),
        *figure_sections(results),
        *result_sections(divisions(contestants)),
        *last,
    ]
    return write_html(output, title, sections, labels=[result.label for result in results])


def _labels(runs: Sequence[FinishedRun]) -> list[str]:
    """The model's id and any deviation, with as much more as it takes to tell the runs apart."""
    names = [public_model(run.summary.model).id for run in runs]
    facts = [run.summary.deviations.labels() for run in runs]
    further: list[Callable[[FinishedRun], str]] = [
        lambda run: run.protocol.id,
        lambda run: ", ".join(f"{k}={format_value(v)}" for k, v in run.summary.model.disclosures.items()),
        lambda run: run.folder.path.resolve().name,
        lambda run: f"run {next(i for i, other in enumerate(runs, 1) if other is run)}",
    ]
    for fact in further:
        keys = [(name, *known) for name, known in zip(names, facts, strict=True)]
        told = [fact(run) for run in runs]
        kinds = Counter(key for key, _ in set(zip(keys, told, strict=True)))
        facts = [
            [*known, new] if kinds[key] > 1 and new else known
            for key, known, new in zip(keys, facts, told, strict=True)
        ]
    return [
        f"{name} [{', '.join(known)}]" if known else name for name, known in zip(names, facts, strict=True)
    ]


def _runs_sheet(labels: Sequence[str], runs: Sequence[FinishedRun]) -> Sheet:
    rows: list[list[Cell]] = []
    for label, run in zip(labels, runs, strict=True):
        provenance = run.summary.provenance
        revision = f", {str(provenance['git_revision'])[:10]}" if provenance.get("git_revision") else ""
        revision += " with changes" if provenance.get("git_dirty") else ""
        rows.append(
            [
                label,
                f"{run.protocol.id}, {run.protocol.sha256[:10]}",
                f"{provenance.get('kbench', '')}{revision}",
                str(provenance.get("finished", ""))[:10],
                audit_text(run.audit),
                Code(public_json(str(provenance.get("command", "")))),
            ]
        )
    columns = ["Run", "Protocol", "kbench", "Finished", "Audit", "Command"]
    caption = "All are self-reported: each value was checked against its run's outcomes, and no further."
    return Sheet("runs", "", caption, columns, rows, prose=True)
