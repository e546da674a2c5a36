"""Writing sections of figures and tables as one self-contained page, with each as files beside it."""

import base64
import functools
import hashlib
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2
from markupsafe import Markup
from matplotlib.figure import Figure

import kbench
from kbench.core.figures import Gallery
from kbench.core.files import write_atomic
from kbench.pages import formats, galleries
from kbench.pages.charts import Drawing
from kbench.pages.sections import Block, Section
from kbench.pages.sheets import Code, Link, Score, Sheet, clean, number_of, text_of
from kbench.pages.styles import Palette, drawing, saved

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


def write_html(
    output: Path,
    title: str,
    sections: Sequence[Section],
    intro: Sequence[str] = (),
    home: Link | None = None,
    labels: Sequence[str] = (),
) -> Path:
    """Write the page, and give the folder of its files. `labels` get their colours first, in order."""
    files, palette = _Files(output.with_name(f"{output.stem}-files")), Palette()
    for label in labels:
        palette.look(label)
    with drawing():
        shown = [
            {
                "section": section,
                "blocks": [_prepare(block, files, palette) for block in section.blocks],
                "links": section.data
                and files.save(section.data.name, {"csv": formats.as_csv(section.data)})[1],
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
        version=kbench.__version__,
    )
    write_atomic(output, page)
    return files.folder


def _prepare(block: Block, files: _Files, palette: Palette) -> dict[str, Any]:
    if isinstance(block, Sheet):
        texts = {"csv": formats.as_csv, "md": formats.as_markdown, "tex": formats.as_latex}
        stem, links = files.save(block.name, {end: write(block) for end, write in texts.items()})
        return {"kind": "sheet", "it": block, "id": stem, "links": links}
    if isinstance(block, Gallery):
        stem, links = files.save(block.name, _pictures(galleries.gallery_figure(block)))
        return {"kind": "gallery", "it": block, "id": stem, "links": links}
    drawn = Drawing(block, palette)
    stem, links = files.save(block.name, _pictures(drawn.figure()))
    panels = [(width, Markup(svg)) for width, svg in drawn.inline(stem)]
    return {"kind": "chart", "it": block, "id": stem, "links": links, "drawn": drawn, "panels": panels}


def _pictures(figure: Figure) -> dict[str, bytes | str]:
    return {kind: saved(figure, kind) for kind in ("svg", "pdf")}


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
        squares=galleries.squares,
        shape=galleries.shape,
        WRONG=galleries.WRONG,
    )
    tests: dict[str, Any] = {
        "score": lambda cell: isinstance(cell, Score),
        "link": lambda cell: isinstance(cell, Link),
        "code": lambda cell: isinstance(cell, Code),
        "numeric": lambda cell: number_of(cell) is not None,
    }
    environment.tests.update(tests)
    return environment.from_string(_asset("page.html"))
