"""Users' tables, as CSV, JSON Lines or Parquet: a row at a time, and any row again by its offset.

A cell may run to tens of megabytes. That rules out the csv module, which gives no offsets and takes four
bytes for each character of a cell, and Arrow's CSV reader, which gives no offsets either.
"""

from __future__ import annotations

import codecs
import functools
import itertools
import json
import logging
import mmap
import re
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from kbench.core.documents import distinct_keys
from kbench.core.errors import KbenchError, choices

FORMATS = {".csv": "csv", ".tsv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl", ".parquet": "parquet"}
MAX_ROW_BYTES = 256 * 2**20
MAX_COLUMNS = 1000
_HEADER_ROWS, _HEADER_BYTES = 21, 2**20  # The header is sought within these.
_WINDOW_BYTES = 2**20
_SEPARATORS = (b",", b";", b"\t", b"|")
_ODD_QUOTES = re.compile(b'"(?<!"")(?:"")*(?!")')  # Only such a run closes a cell.
_LINE_END = re.compile(rb"\r*\n|\r|\Z")
_BARE_FEED = re.compile(rb"\n(?<!\r\n)")
log = logging.getLogger(__name__)


class Row(NamedTuple):
    place: str  # For messages: "row 3", as a spreadsheet counts, or "line 3".
    offset: int
    cells: dict[str, Any]  # By the names that were asked for. A CSV file's are all text.


@dataclass
class TableFile:
    """Each of `required` is a column's name, or a choice written as `a|b`. Other columns are ignored.

    Letter case does not matter in a name. In a CSV file, nor do the separator, a title or empty rows.
    """

    path: Path
    required: Sequence[str]
    optional: Sequence[str] = ()
    max_rows: int = 100_000
    max_bytes: int | None = None
    format: str | None = None  # By default, as the name ends.
    hint: str = ""  # Follows the message about a missing column.
    restore_line_ends: bool = False  # Undo the CRLF that saving a CSV file put inside its cells.

    def __post_init__(self) -> None:
        self.format = self.format or FORMATS.get(self.path.suffix.lower())
        self._names = [*"|".join(self.required).split("|"), *self.optional]
        self._cursor: tuple[int, Iterator[Row]] | None = None

    def __iter__(self) -> Iterator[Row]:
        count = 0
        with self._errors_named():
            if self.max_bytes and self.path.stat().st_size > self.max_bytes:
                raise KbenchError(f"larger than the limit of {self.max_bytes:,} bytes.")
            for count, row in enumerate(self._rows(0), 1):
                self._check_count(count)
                yield row
            if not count:
                raise KbenchError("there are no rows.")

    def cells_at(self, offset: int) -> dict[str, Any]:
        """A row's cells, or none if the file has shrunk. Parquet is quick only at rising offsets."""
        with self._errors_named():
            # Parquet cannot seek within a row group, so its reader stays where it is.
            if self.format != "parquet" or not self._cursor or self._cursor[0] >= offset:
                self._cursor = offset, self._rows(offset)
            rows, self._cursor = self._cursor[1], None
            cells = next((row.cells for row in rows if row.offset >= offset), {})
        self._cursor = (offset, rows) if self.format == "parquet" else None
        return cells

    def release(self) -> None:
        """Free what `cells_at` keeps."""
        self._cursor = None

    def has_columns(self) -> bool:
        """Whether the required columns are there. Nothing is read past the first row."""
        try:
            with self._errors_named():
                return bool(self._header if self.format == "csv" else next(self._rows(0), True))
        except KbenchError:
            return False

    @contextmanager
    def _errors_named(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise KbenchError(f"{self.path}: cannot read: {error.strerror or error}.") from None
        except KbenchError as error:
            raise KbenchError(f"{self.path}: {error}") from None

    def _check_count(self, rows: int) -> None:
        if rows > self.max_rows:
            raise KbenchError(f"more rows than the limit of {self.max_rows:,}.")

    def _rows(self, offset: int) -> Iterator[Row]:
        if not self.format:
            raise KbenchError(f"its name ends in none of {', '.join(FORMATS)}. {self.hint}".strip())
        return {"csv": self._csv, "jsonl": self._jsonl, "parquet": self._parquet}[self.format](offset)

    def _columns(self, header: Sequence[str], place: str) -> dict[str, int]:
        """Where each wanted column stands."""
        columns = {}
        for name in self._names:
            places = [i for i, own in enumerate(header) if own == name]
            places = places or [i for i, own in enumerate(header) if _fold(own) == _fold(name)]
            if len(places) > 1:
                raise KbenchError(f"{place}: {len(places)} columns are named {name!r}. Rename all but one.")
            if places:
                columns[name] = places[0]
        for names in (choice.split("|") for choice in self.required):
            if not columns.keys() & set(names):
                others = choices(names[0], [own[:40] for own in header]).replace("Choose from", "It has")
                wanted = " or ".join(map(repr, names))
                raise KbenchError(f"{place}: no column {wanted}. {others} {self.hint}".strip())
        return columns

    def _jsonl(self, offset: int) -> Iterator[Row]:
        # Latin-1 keeps a character for each byte, and finds all three kinds of line end.
        with self.path.open(encoding="latin-1", newline="") as file:
            file.seek(offset)
            for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_BYTES + 1), ""), 1):
                place = f"line {number}"
                if len(line) > MAX_ROW_BYTES:
                    raise KbenchError(f"{place} is past the limit of {MAX_ROW_BYTES:,} bytes.")
                if (text := _decoded(line.encode("latin-1"), place).removeprefix("\ufeff")).strip():
                    row = _json_object(text, place)
                    values, columns = [*row.values()], self._columns([*row], place)
                    yield Row(place, offset, {name: values[i] for name, i in columns.items()})
                offset += len(line)

    def _parquet(self, offset: int) -> Iterator[Row]:
        """The offset counts rows. It starts with the row group that holds that one."""
        import pyarrow as pa
        import pyarrow.parquet as pq

        try:
            with pq.ParquetFile(self.path, buffer_size=_WINDOW_BYTES, pre_buffer=False) as file:
                header, end = file.schema_arrow.names, 0
                columns = {name: header[i] for name, i in self._columns(header, "schema").items()}
                self._check_count(file.metadata.num_rows)
                for group in range(file.num_row_groups):
                    about = file.metadata.row_group(group)
                    start, end = end, end + about.num_rows
                    if end <= max(start, offset):
                        continue
                    # Stored sizes say little of a dictionary's rows, so only short files' come many at once.
                    size = 256 if self.max_bytes else 1
                    batches = file.iter_batches(size, [group], [*columns.values()], use_threads=False)
                    for i, row in enumerate((row for batch in batches for row in batch.to_pylist()), start):
                        yield Row(f"row {i + 1}", i, {name: row[own] for name, own in columns.items()})
        except (pa.ArrowException, UnicodeDecodeError) as error:
            raise KbenchError(f"not a readable Parquet file: {error}") from None

    @functools.cached_property
    def _header(self) -> _Header:
        with self.path.open("rb") as file:
            top = file.read(_HEADER_BYTES)
        if top.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise KbenchError("is UTF-16. Save it as UTF-8.")
        wanted, candidates = {*map(_fold, self._names)}, []
        for separator in _SEPARATORS:
            at = len(top) - len(top.removeprefix(codecs.BOM_UTF8))
            for number in range(1, _HEADER_ROWS + 1):
                try:
                    split = _split(top, at, _Dialect(separator))
                except (ValueError, EOFError):  # A title need not be valid CSV.
                    at = line_end.end() if (line_end := _LINE_END.search(top, at)) else len(top)
                    continue
                names = [cell[:1000].decode(errors="replace").replace('"', "") for cell in split.cells]
                if named := sum(bool(name.strip()) for name in names):
                    rank = len(wanted & {*map(_fold, names)}), min(2, named), -number
                    candidates.append((rank, number, separator, names, split))
                at = split.end
        if not candidates:
            raise KbenchError("is empty, or not a CSV file.")
        _, number, separator, names, split = max(candidates, key=lambda candidate: candidate[0])
        # Where the header has a space after each separator, that space belongs to no text.
        spaced = {name[0] for name in names[1:] if name} == {" "}
        return _Header(number, split, _Dialect(separator, spaced), self._columns(names, f"row {number}"))

    def _csv(self, offset: int) -> Iterator[Row]:
        header = self._header
        columns, width, last = header.columns, len(header.row.cells), max(header.columns.values())
        repeated = {name: header.row.cells[i].strip().lower() for name, i in columns.items()}
        first, size = next(iter(columns)), self.path.stat().st_size
        with closing(_splits(self.path, offset or header.row.end, header)) as splits:
            for place, start, (cells, line_end, end, closed) in splits:
                if all(not cell or cell.isspace() for cell in cells):
                    continue
                cut = len(cells) < width and not line_end
                if cut or len(cells) <= last or b"".join(cells[width:]).strip():
                    cure = f" Put a text that holds {header.dialect.separator.decode()!r} in double quotes."
                    cure = cure if len(cells) > width else " The file seems cut short." * (end == size)
                    raise KbenchError(f"{place} has {len(cells)} cells, but the header has {width}.{cure}")
                raw = {name: cells[i] for name, i in columns.items()}
                if raw[first][:1000].strip().lower() == repeated[first] and all(
                    cell.strip().lower() == repeated[name] for name, cell in raw.items()
                ):
                    continue  # Joined files repeat the header.
                if not closed and len(cells) - 1 == last and not offset:
                    log.warning("%s: %s has no line end. Check that it is not cut short.", self.path, place)
                if self.restore_line_ends:
                    raw = _restored(raw, header.row.line_end)
                yield Row(place, start, {name: _decoded(cell, place) for name, cell in raw.items()})


class _Split(NamedTuple):
    cells: list[bytes]
    line_end: bytes
    end: int
    closed: bool  # A line end or a quote shows that the last cell is whole.


@dataclass(frozen=True)
class _Dialect:
    separator: bytes
    spaced: bool = False

    @functools.cached_property
    def cell(self) -> re.Pattern[bytes]:
        """The quotes that open a cell, or else all of it."""
        return re.compile(b'%s(?:("+)|([^%s\r\n]*))' % (b" *" * self.spaced, re.escape(self.separator)))


@dataclass(frozen=True)
class _Header:
    number: int
    row: _Split
    dialect: _Dialect
    columns: Mapping[str, int]


def _splits(path: Path, offset: int, header: _Header) -> Generator[tuple[str, int, _Split], None, None]:
    """Each row from this offset on, with its place and its own offset."""
    size, places = path.stat().st_size, (f"row {n}" for n in itertools.count(header.number + 1))
    while offset < size:
        # Mapped anew every so often, so that the rows before do not stay in memory.
        base = offset - offset % mmap.ALLOCATIONGRANULARITY
        length = min(size - base, _WINDOW_BYTES + MAX_ROW_BYTES + 1)
        with (
            path.open("rb") as file,
            mmap.mmap(file.fileno(), length, access=mmap.ACCESS_READ, offset=base) as view,
        ):
            while offset < min(size, base + _WINDOW_BYTES):
                place, split = next(places), None
                try:
                    with suppress(EOFError):
                        split = _split(view, offset - base, header.dialect)
                except ValueError as error:
                    raise KbenchError(f"{place}: {error}.") from None
                if base + (split.end if split else length) - offset > MAX_ROW_BYTES:
                    raise KbenchError(f"{place} is past the limit of {MAX_ROW_BYTES:,} bytes.")
                if not split:
                    cause = "The file seems cut short, or a quote is never closed"
                    raise KbenchError(f"{place} ends inside quotes. {cause}.")
                yield place, offset, _Split(split.cells, split.line_end, base + split.end, split.closed)
                offset = base + split.end


def _split(view: mmap.mmap | bytes, at: int, dialect: _Dialect) -> _Split:
    """The row that starts at `at`. EOFError if it ends inside quotes."""
    cells: list[bytes] = []
    while len(cells) < MAX_COLUMNS and (cell := dialect.cell.match(view, at)):
        end, quotes = cell.end(), cell[1]
        if quotes and len(quotes) % 2:
            if not (close := _ODD_QUOTES.search(view, end)):
                raise EOFError
            end = close.end()
        cells.append(view[cell.start(1) + 1 : end - 1].replace(b'""', b'"') if quotes else cell[2])
        if view[end : end + 1] != dialect.separator:
            if not (line_end := _LINE_END.match(view, end)):
                raise ValueError(
                    f"text follows the closing quote of cell {len(cells)}. Double the quotes in it"
                )
            return _Split(cells, line_end[0], line_end.end(), bool(quotes or line_end[0]))
        at = end + 1
    raise ValueError(f"more than the limit of {MAX_COLUMNS:,} columns")


def _restored(cells: dict[str, bytes], line_end: bytes) -> dict[str, bytes]:
    """Where a row has no bare line feed at all, saving the file changed the line ends inside cells too."""
    if line_end == b"\n" or any(map(_BARE_FEED.search, cells.values())):
        return cells
    inner = b"\r" if line_end == b"\r" else b"\r\n"
    return {name: cell.replace(inner, b"\n") for name, cell in cells.items()}


def _decoded(raw: bytes, place: str) -> str:
    try:
        return raw.decode()
    except UnicodeDecodeError:
        raise KbenchError(f"{place}: not UTF-8 text. Save it as UTF-8.") from None


def _json_object(line: str, place: str) -> dict[str, Any]:
    try:
        row = json.loads(line.rstrip(), object_pairs_hook=distinct_keys)
    except json.JSONDecodeError as error:
        cause = f"column {error.colno}: not valid JSON: {error.msg.removesuffix(' at')}"
        raise KbenchError(f"{place}: {cause}. Write one whole object a line.") from None
    except RecursionError:
        raise KbenchError(f"{place}: nested too deeply.") from None
    except ValueError as error:
        raise KbenchError(f"{place}: {error}.") from None
    if not isinstance(row, dict):
        raise KbenchError(f"{place}: not a JSON object. Write one a line, with no list around them.")
    return row


def _fold(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().casefold())


def checked_text(cell: object, name: str) -> str:
    """A cell that must be text, and not blank."""
    if cell is None or (isinstance(cell, str) and (not cell or cell.isspace())):
        raise KbenchError(f"{name} is empty.")
    if not isinstance(cell, str):
        raise KbenchError(f"{name} should be a string, not {cell!r:.60}.")
    try:
        cell.encode()
    except UnicodeEncodeError:
        raise KbenchError(f"{name} holds half of a surrogate pair, which is not text.") from None
    return cell
