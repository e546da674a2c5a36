"""Results that are also a table: for Arrow, for pandas and for a notebook."""

from __future__ import annotations

import html
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pyarrow as pa

MOST_SHOWN = 250


class Tabular(ABC):
    @property
    @abstractmethod
    def caption(self) -> str:
        """One line that says what this is, or gives the verdict."""

    @abstractmethod
    def rows(self) -> list[dict[str, Any]]:
        """Plain values, under the same keys in every row."""

    @property
    def table(self) -> pa.Table:
        """The rows as an Arrow table. `.to_pandas()` makes a data frame of it."""
        import pyarrow as pa

        return pa.Table.from_pylist(self.rows())

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self.caption}>"

    def _repr_html_(self) -> str:
        return html_table(self.caption, self.rows())


def html_table(caption: str, rows: list[dict[str, Any]]) -> str:
    def line(tag: str, cells: Any) -> str:
        texts = (f"{c:.4f}" if isinstance(c, float) else "" if c is None else str(c) for c in cells)
        return "<tr>" + "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts) + "</tr>"

    head = line("th", rows[0]) if rows else ""
    body = "".join(line("td", row.values()) for row in rows[:MOST_SHOWN])
    more = f"<p>And {len(rows) - MOST_SHOWN:,} more rows: see .table</p>" if len(rows) > MOST_SHOWN else ""
    return f"<p>{html.escape(caption)}</p><table><thead>{head}</thead><tbody>{body}</tbody></table>{more}"
