"""What `kbench list` prints."""

import inspect
import textwrap
from typing import Any

from kbench.core.protocol import Protocol
from kbench.models import backends
from kbench.models.options import REQUIRED, defaults, format_value
from kbench.models.spec import backend_defaults
from kbench.pages.terminal import console, plain
from kbench.suites.base import suite_of


def print_protocol(protocol: Protocol) -> None:
    console().print(protocol.id, style="bold")
    _line(protocol.document.get("description", ""))
    _line("tasks: " + ", ".join(protocol.tasks))
    _line("tracks: " + ", ".join(f"{name} ({len(tasks)})" for name, tasks in protocol.tracks.items()))
    _line("metrics: " + ", ".join(protocol.metrics))
    _line("built-in models:")
    suite = suite_of(protocol)
    for name, factory in suite.models.items():
        _model(name + (" (default)" if name == suite.default_model else ""), factory, defaults(factory))
    console().print()


def print_backends() -> None:
    console().print("Back ends", style="bold")
    for name in backends.names():
        _model(f"{name}:ID", backends.named(name), backend_defaults(backends.named(name)))


def _model(name: str, factory: object, takes: dict[str, Any]) -> None:
    about = (inspect.getdoc(getattr(factory, "func", factory)) or "").partition("\n")[0]
    options = [k if v is REQUIRED else f"{k}={format_value(v)}" for k, v in takes.items()]
    _line(f"{name}: {about}" + (f" Options: {', '.join(options)}" if options else ""), indent=4)


def _line(text: str, indent: int = 2) -> None:
    out, margin = console(), " " * indent
    for line in textwrap.wrap(
        plain(text),
        min(out.width, 110),
        initial_indent=margin,
        subsequent_indent=margin + "    ",
        break_on_hyphens=False,
    ):
        out.print(line)
