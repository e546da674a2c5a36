"""A table as CSV, Markdown or LaTeX. In each, a user's text stays text."""

import csv
import io
import re
from collections.abc import Iterator, Sequence

from kbench.pages.sheets import TIES, Cell, Code, Link, Score, Sheet, clean, number_of, text_of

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


def as_csv(sheet: Sheet) -> str:
    """Full precision, with columns of their own for an interval's ends and the letters of ties."""
    scored = [any(isinstance(row[i], Score) for row in sheet.rows) for i in range(len(sheet.columns))]
    out = io.StringIO()
    writer = csv.writer(out, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    parts = [("", " low", " high", " ties") if wide else ("",) for wide in scored]
    writer.writerow(
        _inert(column + end) for column, ends in zip(sheet.columns, parts, strict=True) for end in ends
    )
    for row in sheet.rows:
        writer.writerow(
            value for cell, wide in zip(row, scored, strict=True) for value in _csv_values(cell, wide)
        )
    return out.getvalue()


def _csv_values(cell: Cell, wide: bool) -> list[str | float]:
    if isinstance(cell, Score):
        return [cell.metric.value, *cell.metric.interval, cell.groups]
    value = cell if isinstance(cell, int | float) else "" if cell is None else _inert(_with_address(cell))
    return [value, "", "", ""] if wide else [value]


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


def as_markdown(sheet: Sheet) -> str:
    rule = ["---:" if _numeric(sheet, i) else "---" for i in range(len(sheet.columns))]
    rows = [list(map(markdown_text, sheet.columns)), rule, *(map(_markdown_cell, row) for row in sheet.rows)]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def _markdown_cell(cell: Cell) -> str:
    if isinstance(cell, Score):
        value = f"**{cell.value}**" if cell.leads else cell.value
        return f"{value}{f'<sup>{cell.groups}</sup>' if cell.groups else ''} {cell.interval}"
    if isinstance(cell, Link):
        return f"[{markdown_text(cell.text)}]({cell.href})"
    if isinstance(cell, Code) and not re.search(r"[`|\n\r]", cell.text):
        return f"`{clean(cell.text)}`"
    return markdown_text(text_of(cell))


def latex_text(text: str) -> str:
    escaped = "".join(_LATEX.get(character, character) for character in " ".join(clean(text).split()))
    return re.sub(r"-(?=-)", "-{}", escaped)


def as_latex(sheet: Sheet) -> str:
    """Floats that each fit a page. A wide table is cut into several, which each name the rows."""
    widths = [
        max(
            [
                len(clean(column)),
                *(14 if isinstance(row[i], Score) else len(_with_address(row[i])) for row in sheet.rows),
            ]
        )
        for i, column in enumerate(sheet.columns)
    ]
    ranked = any(isinstance(cell, Score) and cell.rank for row in sheet.rows for cell in row)
    caption = " ".join(
        filter(None, [sheet.title and f"{sheet.title}.", sheet.caption, TIES if ranked else ""])
    )
    lines = [r"% Needs \usepackage{booktabs}."]
    for shown in _column_blocks(sheet, [min(width, _LATEX_PARAGRAPH) + 2 for width in widths]):
        wrapped = r"p{4cm}"
        kinds = (
            "r" if _numeric(sheet, i) else wrapped if widths[i] > _LATEX_PARAGRAPH else "l" for i in shown
        )
        head = [rf"\begin{{tabular}}{{{''.join(kinds)}}}", r"\toprule"]
        head += [" & ".join(latex_text(sheet.columns[i]) for i in shown) + r" \\", r"\midrule"]
        for start in range(0, max(len(sheet.rows), 1), _LATEX_ROWS):
            rows = sheet.rows[start : start + _LATEX_ROWS]
            lines += [r"\begin{table}[htbp]", r"\centering\small\setlength{\tabcolsep}{4pt}"]
            lines += [rf"\caption{{{latex_text(caption)}}}", *head]
            lines += [" & ".join(_latex_cell(row[i]) for i in shown) + r" \\" for row in rows]
            lines += [r"\bottomrule", r"\end{tabular}", r"\end{table}"]
            caption = f"{sheet.title}, continued."
    return "\n".join(lines) + "\n"


def _column_blocks(sheet: Sheet, widths: Sequence[int]) -> Iterator[list[int]]:
    names = [text_of(row[0]) for row in sheet.rows]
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
    value = rf"\textbf{{{cell.value}}}" if cell.leads else cell.value
    letters = rf"\textsuperscript{{{cell.groups}}}" if cell.groups else ""
    lines = rf"{value}{letters}\\[-2pt]{{\scriptsize{cell.interval}}}"
    return r"\begin{tabular}[t]{@{}r@{}}" + lines + r"\end{tabular}"


def _numeric(sheet: Sheet, column: int) -> bool:
    cells = [row[column] for row in sheet.rows if row[column] is not None]
    return bool(cells) and all(number_of(cell) is not None for cell in cells)
