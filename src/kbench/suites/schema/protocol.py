"""The suite's part of a protocol: each task names a file of items, and a number of shots."""

import re
from pathlib import Path
from typing import Any

from kbench.core.documents import between, record
from kbench.core.errors import KbenchError, choices
from kbench.core.protocol import Protocol
from kbench.suites.schema.choice import PLACEHOLDERS
from kbench.suites.schema.items import MAX_SHOTS

_SHORT_TEXT = {"type": "string", "maxLength": 1000}
SETTINGS_SCHEMA = record(
    {},
    {
        "prompt_string": {"type": "string", "maxLength": 100_000},
        "example_delimiter": _SHORT_TEXT,
        "continuation_delimiter": _SHORT_TEXT,
    },
)
CHOICE_SETTINGS_SCHEMA = record({}, {"prompt": _SHORT_TEXT, "max_tokens": between(1, 2**20)})
TASK_SCHEMA = record({"source": {"type": "string"}, "shots": between(0, MAX_SHOTS)})


def validate(protocol: Protocol) -> None:
    for placeholder in PLACEHOLDERS:
        if protocol.settings.get("prompt", placeholder).count(placeholder) != 1:
            raise KbenchError(f"settings.prompt: must hold {placeholder} exactly once.")
    for i, task in enumerate(protocol.tasks.values()):
        if (name := task["source"]) not in protocol.sources:
            hint = choices(name, protocol.sources)
            raise KbenchError(f"tasks[{i}].source: {name!r} is not among the sources. {hint}")


def for_file(path: Path) -> dict[str, Any]:
    """A protocol whose one task is this file, with no shots."""
    name = re.sub(r"[^A-Za-z0-9]+", "_", path.stem)[:80].strip("_") or "items"
    return {
        "format_version": 1,
        "name": f"schema-{name}",
        "version": 1,
        "suite": "schema",
        "seed": 1234,
        "sources": {name: {"path": path.name}},
        "tasks": [{"name": name, "source": name, "shots": 0}],
        "metrics": [{"name": "accuracy", "interval": "wilson", "unit": "item", "direction": "higher"}],
    }
