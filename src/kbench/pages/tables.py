"""A page's tables, and each as CSV, Markdown or LaTeX. In all of these a user's text stays text."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kbench.core.figures import Table
from kbench.core.headline import Headline
from kbench.core.summary import Metric
from kbench.leaderboard.standings import Rank

TIES = (
    "Results that share a letter in a column are tied: their paired difference does not exclude zero. "
    "Bold marks those that no other beats. Results without outcomes are not ranked."
)
_LATEX = {
    **{sign: f"\\{sign}" for sign in "#$%&_{}"},
    **{sign: f"{{{sign}}}" for sign in "[]*"},  # After \\ these would be read as its arguments.
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    '"': r'\texttt{"}',
    "−": "$-$",
    "≥": r"$\geq$",
    "≤": r"$\leq$",
    "≈": r"$\approx$",
}
_LATEX_LINE = 98  # Characters of \small type across a page.
_LATEX_PARAGRAPH = 26
_LATEX_ROWS = 22


@dataclass(frozen=True)
class Score:
    metric: Metric | Headline
    rank: Rank | None = None

    @property
    def value(self) -> str:
        return self.metric.text if isinstance(self.metric, Headline) else f"{self.metric.value:.4f}"

    @property
    def interval(self) -> str:
        if isinstance(self.metric, Headline):
            return self.metric.interval_text
        return "[{:.4f}, {:.4f}]".format(*self.metric.interval)

    @property
    def number(self) -> float:
        """What a column is sorted by."""
        if not isinstance(self.metric, Headline) or not self.metric.censored:
            return self.metric.value
        side, height = self.metric.rank_key
        return self.metric.value + height if side > 0 else 0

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
class PageTable:
    name: str
    title: str
    caption: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    lowest_first: Sequence[str] = ()  # Columns of numbers in which less is better.
    prose: bool = False  # Long text, which a narrow screen shows row by row.
    deviations: Sequence[str] = ()  # Of all its numbers. Every format names them.

    @classmethod
    def of(cls, table: Table) -> "PageTable":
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
        return f"{cell.value} {cell.interval}".rstrip()
    if isinstance(cell, Link | Code):
        return clean(cell.text)
    if isinstance(cell, float):
        return f"{cell:.4f}" if 1e-3 <= abs(cell) < 1e4 or not cell else f"{cell:.4g}"
    return "–" if cell is None else clean(cell)


def number_of(cell: Cell) -> float | None:
    return cell.number if isinstance(cell, Score) else cell if isinstance(cell, int | float) else None


def as_csv(table: PageTable) -> str:
    """Full precision, with columns of their own for an interval's ends and the letters of ties."""
    parts = [_csv_parts([row[i] for row in table.rows]) for i in range(len(table.columns))]
    deviations = [", ".join(table.deviations)] if table.deviations else []
    out = io.StringIO()
    writer = csv.writer(out, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    head = [_inert(column + end) for column, ends in zip(table.columns, parts, strict=True) for end in ends]
    writer.writerow(head + ["deviations"] * len(deviations))
    for row in table.rows:
        values = (
            _csv_values(cell).get(end, "") for cell, ends in zip(row, parts, strict=True) for end in ends
        )
        writer.writerow([*values, *deviations])
    return out.getvalue()


def _csv_parts(cells: Sequence[Cell]) -> list[str]:
    """What follows a column's name in the names of its CSV columns."""
    return list(dict.fromkeys(["", *(end for cell in cells for end in _csv_values(cell))]))


def _csv_values(cell: Cell) -> dict[str, str | float]:
    if not isinstance(cell, Score):
        return {
            "": cell if isinstance(cell, int | float) else "" if cell is None else _inert(_with_address(cell))
        }
    values: dict[str, str | float] = {"": cell.metric.value}
    if ends := cell.metric.interval:
        values |= {" low": ends[0], " high": ends[1], " ties": cell.groups}
    if isinstance(cell.metric, Headline) and cell.metric.grid:
        values[" censored"] = cell.metric.censored or ""
    return values


def deviation_note(deviations: Sequence[str]) -> str:
    return f"Deviates from the protocol: {', '.join(deviations)}." if deviations else ""


def _inert(text: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, quoted or not."""
    return "'" + text if re.match(r"\s*[=+\-@＝＋－＠]|[\t\r]", text) else text


def _with_address(cell: Cell) -> str:
    outside = isinstance(cell, Link) and "://" in cell.href
    return f"{text_of(cell)} {cell.href}" if outside and isinstance(cell, Link) else text_of(cell)


def markdown_text(text: str) -> str:
    # An underscore between letters or digits is never emphasis.
    special = r"[\\`*\[\]<>|&~$#@]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])|^[-+=]|:(?=\S)"
    escaped = re.sub(special, r"\\\g<0>", " ".join(clean(text).split()))
    return re.sub(r"^(\d+)([.)](?: |$))", r"\1\\\2", escaped)  # It would start a list.


def as_markdown(table: PageTable) -> str:
    rule = ["---:" if _numeric(table, i) else "---" for i in range(len(table.columns))]
    rows = [list(map(markdown_text, table.columns)), rule, *(map(_markdown_cell, row) for row in table.rows)]
    note = f"\n{markdown_text(deviation_note(table.deviations))}\n" if table.deviations else ""
    return "".join(f"| {' | '.join(row)} |\n" for row in rows) + note


def _markdown_cell(cell: Cell) -> str:
    if isinstance(cell, Score):
        value = f"**{cell.value}**" if cell.leads else cell.value
        return (
            f"{value}{f'<sup>{cell.groups}</sup>' if cell.groups else ''} {cell.interval}".rstrip().replace(
                "< ", "\\< "
            )
        )
    if isinstance(cell, Link):
        return f"[{markdown_text(cell.text)}]({cell.href})"
    if isinstance(cell, Code) and not re.search(r"[`|\n\r]", cell.text):
        return f"`{clean(cell.text)}`"
    return markdown_text(text_of(cell))


def latex_text(text: str) -> str:
    escaped = "".join(_LATEX.get(character, character) for character in " ".join(clean(text).split()))
    return re.sub(r"-(?=-)", "-{}", escaped)


def as_latex(table: PageTable) -> str:
    """Floats that each fit a page. A wide table is cut into several, which each name the rows."""
    widths = [
        max(
            [
                len(clean(column)),
                *(14 if isinstance(row[i], Score) else len(_with_address(row[i])) for row in table.rows),
            ]
        )
        for i, column in enumerate(table.columns)
    ]
    ranked = any(
        isinstance(c, Score) and c.rank and isinstance(c.metric, Metric) for row in table.rows for c in row
    )
    note = deviation_note(table.deviations)
    caption = " ".join(
        filter(None, [table.title and f"{table.title}.", table.caption, note, TIES if ranked else ""])
    )
    lines = [r"% Needs \usepackage{booktabs}."]
    for shown in _column_blocks(table, [min(width, _LATEX_PARAGRAPH) + 2 for width in widths]):
        wrapped = r"p{4cm}"
        kinds = (
            "r" if _numeric(table, i) else wrapped if widths[i] > _LATEX_PARAGRAPH else "l" for i in shown
        )
        head = [rf"\begin{{tabular}}{{{''.join(kinds)}}}", r"\toprule"]
        head += [" & ".join(latex_text(table.columns[i]) for i in shown) + r" \\", r"\midrule"]
        for start in range(0, max(len(table.rows), 1), _LATEX_ROWS):
            rows = table.rows[start : start + _LATEX_ROWS]
            lines += [r"\begin{table}[htbp]", r"\centering\small\setlength{\tabcolsep}{4pt}"]
            lines += [rf"\caption{{{latex_text(caption)}}}", *head]
            lines += [" & ".join(_latex_cell(row[i]) for i in shown) + r" \\" for row in rows]
            lines += [r"\bottomrule", r"\end{tabular}", r"\end{table}"]
            caption = f"{table.title}, continued. {note}".rstrip()
    return "\n".join(lines) + "\n"


def _column_blocks(table: PageTable, widths: Sequence[int]) -> Iterator[list[int]]:
    names = [text_of(row[0]) for row in table.rows]
    keys = [0] if len(set(names)) == len(names) or len(widths) < 2 else [0, 1]
    block = [*keys]
    for i in range(len(keys), len(widths)):
        if block != keys and sum(widths[j] for j in [*block, i]) > _LATEX_LINE:
            yield block
            block = [*keys]
        block.append(i)
    yield block


def _latex_cell(cell: Cell) -> str:
    if not isinstance(cell, Score):
        return latex_text(_with_address(cell))
    value = rf"\textbf{{{latex_text(cell.value)}}}" if cell.leads else latex_text(cell.value)
    interval = cell.interval.replace("<", _LATEX["<"]).replace("≥", _LATEX["≥"])
    letters = rf"\textsuperscript{{{cell.groups}}}" if cell.groups else ""
    lines = rf"{value}{letters}\\[-2pt]{{\scriptsize{interval}}}"
    return r"\begin{tabular}[t]{@{}r@{}}" + lines + r"\end{tabular}"


def _numeric(table: PageTable, column: int) -> bool:
    cells = [row[column] for row in table.rows if row[column] is not None]
    return bool(cells) and all(number_of(cell) is not None for cell in cells)
