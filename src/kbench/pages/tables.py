"""A page's tables, and each as CSV, Markdown or LaTeX. In all of these a user's text stays text."""

import csv
import io
import re
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from kbench.core.figures import Matrix, Table, Tile
from kbench.core.headline import Headline, Place
from kbench.core.summary import Metric
from kbench.leaderboard.standings import Rank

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
    "√": r"$\surd$",
    "≈": r"$\approx$",
}
_LATEX_WIDTH = 397  # Points across 5.5 inches.
_LATEX_LINES = 52  # Down a page, under a caption.


@dataclass(frozen=True)
class _Type:
    """One way to set a table in LaTeX."""

    size: str
    points: float  # The width of a digit, or of an average letter.
    paragraph: int  # The most characters on a line of text.
    seeds_across: int
    margin: int  # The least points on each side of a column.


_ROOMY, _TIGHT = _Type("footnotesize", 4.3, 26, 4, 3), _Type("scriptsize", 4.0, 14, 3, 2)


@dataclass(frozen=True)
class Score:
    metric: Metric | Headline
    rank: Rank | None = None
    better: str | None = None  # Of a difference: the side that it favours, or "" if neither.
    note: str = ""  # What the number measures, where its column does not say.

    @property
    def value(self) -> str:
        return self.metric.text if isinstance(self.metric, Headline) else self._number(self.metric.value)

    @property
    def interval(self) -> str:
        if isinstance(self.metric, Headline):
            return self.metric.interval_text
        return "[{}, {}]".format(*map(self._number, self.metric.interval))

    @property
    def censored(self) -> bool:
        return isinstance(self.metric, Headline) and self.metric.censored is not None

    @property
    def seeds(self) -> list[str]:
        """The value of each replicate of a group's headline. Facts, which have no interval, need none."""
        each = self.metric.replicates if isinstance(self.metric, Headline) and self.metric.interval else ()
        return [own.text for own in each]

    @property
    def facts(self) -> list[str]:
        """The interval, and what a headline says beside it."""
        edge = learned = ""
        if isinstance(own := self.metric, Headline):
            learned = own.learned_text
            # Equal bounds are ranked by the curve there, so it is shown even beside an interval.
            edge = f"({own.edge.value:.3f} there)" if own.edge and self.interval.startswith("[") else ""
        return [*filter(None, [self.interval, edge, learned])]

    def lines(self, seeds_across: int = 100) -> list[str]:
        """What stands under the value, in small type."""
        words = ["seeds:", *(f"{seed};" for seed in self.seeds)] if self.seeds else []
        seeds = (
            " ".join(words[i : i + seeds_across]).rstrip(";") for i in range(0, len(words), seeds_across)
        )
        return [*self.facts, *seeds, *filter(None, [self.note])]

    @property
    def number(self) -> float:
        """What a column is sorted by."""
        if not isinstance(self.metric, Headline) or not self.metric.censored:
            return self.metric.value
        side, height = self.metric.rank_key
        return self.metric.value + height if side > 0 else 0

    @property
    def groups(self) -> str:
        return ",".join(self.rank.groups) if self.rank else self.better or ""

    @property
    def leads(self) -> bool:
        return bool(self.better or (self.rank and self.rank.leads))

    def _number(self, value: float) -> str:
        return f"{value:.4f}" if self.better is None else f"{value:+.4f}"


@dataclass(frozen=True)
class Link:
    text: str
    href: str
    note: str = ""


@dataclass(frozen=True)
class Code:
    text: str


Cell = str | int | float | Score | Place | Link | Code | None
Lines = Iterator[tuple[int | None, str]]  # A file's text in pieces, each with the row that it holds, if any.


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
    key: str = ""  # What its letters and bold type mean.
    terms: Mapping[str, str] = field(default_factory=dict)  # What its words mean.
    slotted: bool = False  # Its formats leave places, letters and bold type to the page's script.

    def slot(self, row: int, column: int) -> str:
        """The name under which the page's script finds a cell's marks. Empty if they are written out."""
        cell = self.rows[row][column]
        ranked = isinstance(cell, Place) or (isinstance(cell, Score) and cell.rank)
        return f"{row},{column}" if self.slotted and ranked else ""

    @classmethod
    def of(cls, table: Table | Matrix) -> "PageTable":
        if isinstance(table, Matrix):
            columns = ["Model", *(column.replace("\n", ": ") for column in table.columns)]
            rows = [[name, *map(_tile_text, tiles)] for name, tiles in table.rows]
            return cls(table.name, table.title, table.caption, columns, rows)
        return cls(table.name, table.title, table.caption, table.columns, table.rows)


def _tile_text(tile: Tile | None) -> str | None:
    if tile is None:
        return None
    return f"{tile.text} ({', '.join(tile.note.splitlines())})" if tile.note else tile.text


def _blank(mark: str, slot: str, text: str = "") -> str:
    """For templates/ranks.js to fill in. `clean` takes these signs out of a user's text."""
    return f"\x01{mark}\x02{slot}\x02{text}\x03"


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
    if isinstance(cell, int):
        return f"{cell:,}"
    return "–" if cell is None else clean(cell)


def number_of(cell: Cell) -> float | None:
    if isinstance(cell, Place):
        return cell.best
    return cell.number if isinstance(cell, Score) else cell if isinstance(cell, int | float) else None


def csv_lines(table: PageTable) -> Lines:
    """Full precision, with columns of their own for an interval's ends and the letters of ties."""

    def line(cells: Sequence[object]) -> str:
        out = io.StringIO()
        csv.writer(out, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n").writerow(cells)
        return out.getvalue()

    rows = [
        [_csv_values(cell, table.slot(j, i)) for i, cell in enumerate(row)]
        for j, row in enumerate(table.rows)
    ]
    # Each column's place, with what follows its name in each of its CSV columns.
    parts = [
        (i, end)
        for i in range(len(table.columns))
        for end in dict.fromkeys(["", *(end for row in rows for end in row[i])])
    ]
    deviations = [", ".join(table.deviations)] if table.deviations else []
    yield (
        None,
        line([*(_inert(table.columns[i] + end) for i, end in parts), *["deviations"] * len(deviations)]),
    )
    for number, row in enumerate(rows):
        yield number, line([*(row[i].get(end, "") for i, end in parts), *deviations])


def _csv_values(cell: Cell, slot: str) -> dict[str, str | float]:
    if isinstance(cell, Place):
        if slot:
            return {"": _blank("best", slot), " worst": _blank("worst", slot)}
        return {"": cell.best, " worst": cell.worst}
    if not isinstance(cell, Score):
        return {
            "": cell if isinstance(cell, int | float) else "" if cell is None else _inert(_with_address(cell))
        }
    values: dict[str, str | float] = {"": cell.metric.value}
    if ends := cell.metric.interval:
        values |= {
            " low": ends[0],
            " high": ends[1],
            " ties" if cell.better is None else " better": _blank("letters", slot) if slot else cell.groups,
        }
    if isinstance(cell.metric, Headline) and cell.metric.grid:
        values[" censored"] = cell.metric.censored or ""
    if isinstance(cell.metric, Metric):
        values |= {f" replicate {i}": value for i, value in enumerate(cell.metric.point(0).values, 1)}
    elif cell.seeds:
        values |= {} if cell.metric.seeds_learned is None else {" learned": cell.metric.seeds_learned}
        for i, own in enumerate(cell.metric.replicates, 1):
            values[f" replicate {i}"] = own.value
            values |= {f" replicate {i} censored": own.censored or ""} if own.grid else {}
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


def markdown_lines(table: PageTable) -> Lines:
    """The table, and under it all that is needed to read it."""
    yield from markdown_rows(table)
    terms = (f"{term}: {meaning}" for term, meaning in table.terms.items())
    yield None, "".join(f"\n{markdown_text(text)}\n" for text in (_caption(table), *terms))


def markdown_rows(table: PageTable) -> Lines:
    rule = ["---:" if numeric(table, i) else "---" for i in range(len(table.columns))]
    yield None, f"| {' | '.join(map(markdown_text, table.columns))} |\n| {' | '.join(rule)} |\n"
    for number, row in enumerate(table.rows):
        cells = (_markdown_cell(cell, table.slot(number, i)) for i, cell in enumerate(row))
        yield number, f"| {' | '.join(cells)} |\n"


def _caption(table: PageTable) -> str:
    parts = f"{table.title or table.name}.", table.caption, deviation_note(table.deviations), table.key
    return " ".join(filter(None, parts))


def _markdown_cell(cell: Cell, slot: str) -> str:
    if isinstance(cell, Place):
        return _blank("place", slot) if slot else str(cell)
    if isinstance(cell, Score):
        value = f"**{cell.value}**" if cell.leads else cell.value
        value += f"<sup>{cell.groups}</sup>" if cell.groups else ""
        value = _blank("md", slot, cell.value) if slot else value
        lines = [markdown_text(line) if line == cell.note else line for line in cell.lines()]
        return " ".join([value, *lines]).replace("< ", "\\< ")
    if isinstance(cell, Link):
        return f"[{markdown_text(cell.text)}]({cell.href})" + (
            f" ({markdown_text(cell.note)})" if cell.note else ""
        )
    if isinstance(cell, Code) and not re.search(r"[`|\n\r]", cell.text):
        return f"`{clean(cell.text)}`"
    return markdown_text(text_of(cell))


def latex_text(text: str) -> str:
    escaped = "".join(_LATEX.get(character, character) for character in " ".join(clean(text).split()))
    return re.sub(r"-(?=-)", "-{}", escaped)


def latex_lines(table: PageTable) -> Lines:
    """One caption and one label. Smaller type keeps the columns in one block, if it can.

    Otherwise the columns are shared evenly among further blocks, which each name the rows.
    A float cannot be longer than a page, so such a table stands in the text.
    """
    layouts = {type_: _column_blocks(table, type_) for type_ in (_ROOMY, _TIGHT)}
    type_, blocks = min(layouts.items(), key=lambda layout: len(layout[1]) > 1)
    tallest = max((_latex_height(cell, type_) for row in table.rows for cell in row), default=1)
    spare = (
        (_LATEX_WIDTH - sum(_latex_width(table, i, type_) for i in shown)) / (2 * len(shown))
        for shown in blocks
    )
    margin = max(type_.margin, min(4, *spare) - 0.1)
    floats = len(blocks) * (tallest * len(table.rows) + 3) <= _LATEX_LINES
    yield None, "% Needs \\usepackage{booktabs}.\n"
    opening = r"\begin{center}\expandafter\def\csname @captype\endcsname{table}"
    yield None, (r"\begin{table}[htbp]\centering" if floats else opening) + "\n"
    label = re.sub(r"[^A-Za-z0-9]+", "-", table.name).strip("-")
    yield None, f"\\caption{{{latex_text(_caption(table))}}}\\label{{tab:{label}}}\\nopagebreak\n"
    yield None, f"\\{type_.size}\\setlength{{\\tabcolsep}}{{{margin:.1f}pt}}\n"
    most = max(1, (_LATEX_LINES - 3) // tallest)
    for shown in blocks:
        kinds = ("r" if numeric(table, i) else "l" for i in shown)
        head = " & ".join(_latex_heading(table, i, type_) for i in shown)
        head = f"\\smallskip\\begin{{tabular}}{{{''.join(kinds)}}}\n\\toprule\n{head} \\\\\n\\midrule\n"
        for start in range(0, max(len(table.rows), 1), most):
            yield None, head
            for number, row in enumerate(table.rows[start : start + most], start):
                yield (
                    number,
                    " & ".join(_latex_cell(row[i], table.slot(number, i), type_) for i in shown) + " \\\\\n",
                )
            yield None, "\\bottomrule\n\\end{tabular}\\par\n"
    yield None, "\\end{table}\n" if floats else "\\end{center}\n"


def _points(text: str, type_: _Type) -> float:
    """About how wide a text is set."""
    narrow = sum(sign in " .,:;()[]il" for sign in text)
    wide = sum(sign.isupper() or sign in "<≥mw" for sign in text)
    return type_.points * (len(text) - 0.4 * narrow + 0.5 * wide)


def _latex_width(table: PageTable, column: int, type_: _Type) -> float:
    """In points. A heading breaks between its words."""

    def width(cell: Cell) -> float:
        if isinstance(cell, Score):
            value = 1.15 * _points(cell.value, type_) + _points(cell.groups, _TIGHT)
            return max([value, *(_points(line, _TIGHT) for line in cell.lines(type_.seeds_across))])
        text = _with_address(cell)
        return _points(text, type_) if len(text) <= type_.paragraph else type_.points * type_.paragraph

    words = (_points(word, type_) for word in clean(table.columns[column]).split())
    return max([*words, *(width(row[column]) for row in table.rows), type_.points])


def _latex_height(cell: Cell, type_: _Type) -> int:
    if isinstance(cell, Score):
        return 1 + len(cell.lines(type_.seeds_across))
    return 1 + (len(_with_address(cell)) - 1) // type_.paragraph if cell else 1


def _latex_heading(table: PageTable, column: int, type_: _Type) -> str:
    width = max(1, int(_latex_width(table, column, type_) / type_.points) - 1)
    lines = textwrap.wrap(clean(table.columns[column]), width, break_long_words=False)
    return _stacked([*map(latex_text, lines)], "b", "r" if numeric(table, column) else "l")


def _stacked(lines: Sequence[str], base: str, side: str) -> str:
    body = r"\\[-1pt]".join(lines)
    return rf"\begin{{tabular}}[{base}]{{@{{}}{side}@{{}}}}{body}\end{{tabular}}" if lines[1:] else body


def _column_blocks(table: PageTable, type_: _Type) -> list[list[int]]:
    widths = [_latex_width(table, i, type_) + 2 * type_.margin for i in range(len(table.columns))]
    names = [text_of(row[0]) for row in table.rows]
    keys = [0] if len(set(names)) == len(names) or len(widths) < 2 else [0, 1]

    def filled(most: int) -> list[list[int]]:
        blocks = [[*keys]]
        for i in range(len(keys), len(widths)):
            if blocks[-1] != keys and sum(widths[j] for j in [*blocks[-1], i]) > most:
                blocks.append([*keys])
            blocks[-1].append(i)
        return blocks

    count = len(filled(_LATEX_WIDTH))
    return next(
        blocks
        for most in range(_LATEX_WIDTH % 10, _LATEX_WIDTH + 1, 10)
        if len(blocks := filled(most)) == count
    )


def _latex_cell(cell: Cell, slot: str, type_: _Type) -> str:
    if isinstance(cell, Place):
        return _blank("tex-place", slot) if slot else str(cell).replace("–", "--")
    if not isinstance(cell, Score):
        if len(text := _with_address(cell)) <= type_.paragraph:
            return latex_text(text)
        most = type_.paragraph - 3  # A path or a long name may break too, if possible after a sign.
        piece = rf".{{1,{most}}}$|.{{0,{most}}}[/:(_=-]|.{{1,{most}}}"
        words = (re.findall(piece, word) for word in text.split())
        text = " ".join(r"\allowbreak{}".join(map(latex_text, pieces)) for pieces in words)
        return rf"\parbox[t]{{{type_.points * type_.paragraph:.0f}pt}}{{\raggedright {text}\strut}}"
    value = rf"\textbf{{{latex_text(cell.value)}}}" if cell.leads else latex_text(cell.value)
    letters = rf"\textsuperscript{{{cell.groups}}}" if cell.groups else ""
    marked = _blank("tex", slot, latex_text(cell.value)) if slot else value + letters
    small = (
        latex_text(line) if line == cell.note else re.sub("[<≥]", lambda sign: _LATEX[sign[0]], line)
        for line in cell.lines(type_.seeds_across)
    )
    return _stacked([marked, *(rf"{{\scriptsize {line}}}" for line in small)], "t", "r")


def numeric(table: PageTable, column: int) -> bool:
    cells = [row[column] for row in table.rows if row[column] is not None]
    return bool(cells) and all(number_of(cell) is not None for cell in cells)


FORMATS: dict[str, Callable[[PageTable], Lines]] = {
    "csv": csv_lines,
    "md": markdown_lines,
    "tex": latex_lines,
}


def joined(lines: Iterable[tuple[int | None, str]]) -> str:
    return "".join(text for _, text in lines)
