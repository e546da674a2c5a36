"""The leaderboards, as Markdown beside their entries and as a static site."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from kbench.leaderboard.check import Board, Inspection
from kbench.leaderboard.entry import TABLES, Entry, complete_tracks
from kbench.leaderboard.reproduce import MEANINGS, command_of, trust_of
from kbench.models.options import format_value
from kbench.pages.sections import (
    Section,
    audit_text,
    figure_sections,
    headline_sections,
    result_sections,
    with_disclosures,
)
from kbench.pages.tables import Cell, Code, Link, PageTable, as_markdown, markdown_text

TITLE = "kbench leaderboards"
INTRO = (
    "Every value has its 95% interval, and there is no composite score. Entries are ranked together only on "
    "the same data and with the same disclosures."
)
_GENERATED = "<!-- Written by `kbench leaderboard build`. Do not edit. -->"


def markdown_tables(reference: Path, inspection: Inspection) -> dict[Path, str]:
    """What each README.md must hold. One that rests on a faulty entry is left out."""
    tables = {b.folder / TABLES: _markdown(b.protocol.id, _intro(b), _sections(b)) for b in inspection.boards}
    if not inspection.faults:
        tables[reference / TABLES] = _markdown(TITLE, [INTRO], _index(inspection.boards, f"/{TABLES}"))
    return tables


def stale_tables(reference: Path, inspection: Inspection) -> Iterator[str]:
    for path, text in markdown_tables(reference, inspection).items():
        if not path.is_file():
            yield f"{path}: missing. Run `kbench leaderboard build`."
            continue
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            if file.read(len(text) + 1) != text:
                yield f"{path}: stale: it is not what the entries give. Run `kbench leaderboard build`."


def write_site(output: Path, boards: Sequence[Board]) -> Path:
    from kbench.pages.html import write_html

    home = Link("All leaderboards", "index.html")
    for board in boards:
        # The oldest first, so that a new entry leaves the others their colours.
        members = sorted(board.members, key=lambda member: (member.entry.submitted, member.entry.name))
        labels = [result.label for result in with_disclosures([member.result for member in members])]
        page = output / f"{board.protocol.id}.html"
        write_html(page, board.protocol.id, _sections(board), _intro(board), home, labels)
    write_html(output / home.href, TITLE, _index(boards, ".html"), [INTRO])
    return output / home.href


def _intro(board: Board) -> list[str]:
    document = board.protocol.document
    paragraphs = [document.get("description"), document.get("credit"), f"SHA-256 {board.protocol.sha256}"]
    return [paragraph for paragraph in paragraphs if paragraph]


def _sections(board: Board) -> list[Section]:
    trust = {member.entry.name: trust_of(member.entry, board.protocol) for member in board.members}
    meanings = [
        f"{level.capitalize()}: {text}" for level, text in MEANINGS.items() if level in trust.values()
    ]
    failed = [m.entry.name for m in board.members if m.entry.audit and not m.entry.audit.passed]
    shown = {
        name: f"{level}, audit FAILED" if name in failed else str(level) for name, level in trust.items()
    }
    rows = [_entry_row(member.entry, board) for member in board.members]
    columns = ["Entry", "Model", "Trust", "Audit", "Tracks", "Submitted", "Notes", "Command or source"]
    headlines = list(headline_sections(board.divisions, shown))
    figures = list(figure_sections(with_disclosures([member.result for member in board.members])))
    results = list(result_sections(board.divisions, shown))
    return [
        *(headlines + figures + results if headlines else results + figures),
        Section("Entries", [PageTable("entries", "", "", columns, rows, prose=True)], meanings),
    ]


def _entry_row(entry: Entry, board: Board) -> list[Cell]:
    summary, citation = entry.summary, entry.citation or {}
    source: Cell
    if "url" in citation:
        source = Link(citation["text"], citation["url"])
    elif citation:
        source = citation["text"]
    elif summary.model.kind == "live":
        source = "An object passed to kbench.run, from Python."
    else:
        source = Code(command_of(summary, board.protocol))
    # A submitter's own disclosure must not pass for the suite's.
    facts = {**entry.disclosures, **summary.model.disclosures}
    disclosed = ", ".join(f"{key}={format_value(value)}" for key, value in facts.items())
    return [
        entry.name,
        summary.model.id,
        str(trust_of(entry, board.protocol)),
        audit_text(entry.audit),
        ", ".join(complete_tracks(board.protocol, summary.tasks)),
        entry.submitted[:10] + (f" by {entry.who}" if entry.who else ""),
        "\n".join(filter(None, [entry.notes, disclosed])) or None,
        source,
    ]


def _index(boards: Sequence[Board], suffix: str) -> list[Section]:
    rows: list[list[Cell]] = [
        [Link(b.protocol.id, b.protocol.id + suffix), len(b.members), b.protocol.document.get("description")]
        for b in boards
    ]
    levels = [[str(level), meaning] for level, meaning in MEANINGS.items()]
    protocols = PageTable("protocols", "", "", ["Protocol", "Entries", "What it measures"], rows, prose=True)
    trust = replace(protocols, name="trust", columns=["Level", "Meaning"], rows=levels)
    return [Section("Protocols", [protocols]), Section("How far an entry can be trusted", [trust])]


def _markdown(title: str, intro: Sequence[str], sections: Sequence[Section]) -> str:
    parts = [_GENERATED, f"# {markdown_text(title)}", *map(markdown_text, intro)]
    for section in sections:
        if not (tables := [block for block in section.blocks if isinstance(block, PageTable)]):
            continue
        heading = "Analyses" if section.heading == "Figures" else section.heading
        parts += [f"## {markdown_text(heading)}", *map(markdown_text, section.notes)]
        for table in tables:
            parts += [table.title and f"### {markdown_text(table.title)}", markdown_text(table.caption)]
            parts.append(as_markdown(table).rstrip())
    return "\n\n".join(filter(None, parts)) + "\n"
