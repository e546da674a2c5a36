"""Progress on stderr: a bar on a terminal, and otherwise a line now and then."""

from __future__ import annotations

import logging
import sys
import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    import rich.progress

LINE_SECONDS = 15
log = logging.getLogger(__name__)


@dataclass
class Progress:
    label: str
    unit: str = "items"
    total: int | None = None
    done: int = 0
    shown: bool = True
    _bar: rich.progress.Progress | None = field(default=None, init=False)

    def __enter__(self) -> Self:
        self._last = time.monotonic()
        if self.shown and sys.stderr.isatty():
            from rich import console, progress

            count = progress.DownloadColumn() if self.unit == "bytes" else progress.MofNCompleteColumn()
            columns = (*progress.Progress.get_default_columns(), count)
            self._bar = progress.Progress(*columns, console=console.Console(stderr=True), transient=True)
            self._row = self._bar.add_task(self.label, total=self.total, completed=self.done)
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()

    def advance(self, amount: int, label: str | None = None) -> None:
        self.done, self.label = self.done + amount, label or self.label
        if self._bar:
            self._bar.update(self._row, description=self.label, total=self.total, completed=self.done)
        elif self.shown and time.monotonic() - self._last >= LINE_SECONDS:
            self._last = time.monotonic()
            sized = self.unit == "bytes"
            amounts = (
                f"{n / 1e6:,.1f}" if sized else f"{n:,}" for n in (self.done, self.total) if n is not None
            )
            log.info(
                "%s: %s %s",
                self.label,
                " of ".join(amounts),
                "MB downloaded" if sized else f"{self.unit} done",
            )
