"""Writing sections of figures and tables as one self-contained page, with each as files beside it."""

import base64
import functools
import hashlib
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from importlib import resources
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2
from markupsafe import Markup

from kbench.core.figures import Gallery
from kbench.core.files import write_atomic
from kbench.core.version import __version__
from kbench.pages import charts, tables
from kbench.pages.charts import ChartLayout, figure_of
from kbench.pages.panels import Palette, drawing, saved
from kbench.pages.sections import Block, Section
from kbench.pages.tables import Code, Link, PageTable, Score, clean, deviation_note, number_of, text_of

_NAMES = {"svg": "SVG", "pdf": "PDF", "csv": "CSV", "md": "Markdown", "tex": "LaTeX"}


@dataclass
class _Files:
    folder: Path
    taken: set[str] = field(default_factory=set)

    def save(self, name: str, contents: dict[str, bytes | str]) -> tuple[str, list[Link]]:
        """Write one exhibit's files under a safe stem of their own, and give the stem and links to them."""
        wanted = re.sub(r"[^A-Za-z0-9_]+", "-", name).strip("-")[:100] or "exhibit"
        stems = itertools.chain([wanted], (f"{wanted}-{i}" for i in itertools.count(2)))
        stem = next(stem for stem in stems if stem.casefold() not in self.taken)
        self.taken.add(stem.casefold())
        for suffix, content in contents.items():
            write_atomic(self.folder / f"{stem}.{suffix}", content)
        return stem, [Link(_NAMES[end], quote(f"{self.folder.name}/{stem}.{end}")) for end in contents]


def files_folder(page: Path) -> Path:
    return page.with_name(f"{page.stem}-files")


def write_html(
    output: Path,
    title: str,
    sections: Sequence[Section],
    intro: Sequence[str] = (),
    home: Link | None = None,
    labels: Sequence[str] = (),
) -> None:
    """Write the page and the folder of its files. `labels` get their colours first, in order."""
    files, palette = _Files(files_folder(output)), Palette.of(labels)
    with drawing():
        shown = [
            {
                "section": section,
                "notes": [*filter(None, [deviation_note(section.deviations), *section.notes])],
                "blocks": [_prepare(block, section.deviations, files, palette) for block in section.blocks],
                "links": section.data
                and files.save(section.data.name, {"csv": tables.as_csv(section.data)})[1],
            }
            for section in sections
        ]
    style, script = (_asset(name) for name in ("page.css", "page.js"))
    page = _template().render(
        title=title,
        intro=intro,
        home=home,
        parts=shown,
        style=Markup(style),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        version=__version__,
    )
    write_atomic(output, page)


def _prepare(block: Block, deviations: Sequence[str], files: _Files, palette: Palette) -> dict[str, Any]:
    if isinstance(block, PageTable):
        texts = {"csv": tables.as_csv, "md": tables.as_markdown, "tex": tables.as_latex}
        noted = replace(block, deviations=deviations)
        stem, links = files.save(block.name, {end: write(noted) for end, write in texts.items()})
        return {"kind": "table", "it": block, "id": stem, "links": links}
    figure = figure_of(block, palette, deviation_note(deviations))
    stem, links = files.save(block.name, {kind: saved(figure, kind) for kind in ("svg", "pdf")})
    if isinstance(block, Gallery):
        return {"kind": "gallery", "it": block, "id": stem, "links": links}
    drawn = ChartLayout(block, palette)
    panels = [(width, Markup(svg)) for width, svg in drawn.inline(stem)]
    return {"kind": "chart", "it": block, "id": stem, "links": links, "drawn": drawn, "panels": panels}


def _asset(name: str) -> str:
    return (resources.files(__package__) / "templates" / name).read_text(encoding="utf-8")


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: (
            clean(value) if isinstance(value, str) and not isinstance(value, Markup) else value
        ),
    )
    environment.globals.update(
        text_of=text_of,
        number_of=number_of,
        squares=charts.squares,
        shape=charts.shape,
        WRONG=charts.WRONG,
    )
    tests: dict[str, Any] = {
        "score": lambda cell: isinstance(cell, Score),
        "link": lambda cell: isinstance(cell, Link),
        "code": lambda cell: isinstance(cell, Code),
        "numeric": lambda cell: number_of(cell) is not None,
    }
    environment.tests.update(tests)
    return environment.from_string(_asset("page.html"))
