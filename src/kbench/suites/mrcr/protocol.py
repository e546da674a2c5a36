"""MRCR's part of a protocol: each task names a file, or says what to generate."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kbench.core.documents import between, record
from kbench.core.errors import KbenchError, choices
from kbench.core.protocol import Protocol
from kbench.suites.mrcr.items import MAX_ROWS
from kbench.suites.mrcr.prompts import ORDINALS, STYLES

MAX_TOKENS = 2**24
METRICS = ("strict", "lenient")
_GENERATED = ("transcripts", "groups", "questions")


SETTINGS_SCHEMA = record({"max_tokens": between(1, 2**20)}, {"style": {"enum": list(STYLES)}})
TASK_SCHEMA = {
    "properties": {
        "needles": between(1, len(ORDINALS)),
        "tokens": {"type": "array", "items": between(0, MAX_TOKENS), "minItems": 2, "maxItems": 2},
        "source": {"type": "string"},
        "transcripts": between(1, 1000),
        "groups": between(1, 1000),
        "questions": between(1, len(ORDINALS)),
    }
}


def validate(protocol: Protocol) -> None:
    for i, task in enumerate(protocol.tasks.values()):
        if problem := _problem(protocol, task):
            raise KbenchError(f"tasks[{i}] ({task['name']}): {problem}")
    used = {"pool", "tokenizer", *(task.get("source") for task in protocol.tasks.values())}
    if generates(protocol) and (unused := [name for name in protocol.sources if name not in used]):
        raise KbenchError(f"sources: nothing uses {unused[0]!r}. {choices(unused[0], ['pool', 'tokenizer'])}")


def generates(protocol: Protocol) -> bool:
    return any("source" not in task for task in protocol.tasks.values())


def for_file(path: Path) -> dict[str, Any]:
    """A protocol whose one task is this file."""
    task: dict[str, Any] = {"name": "file", "source": "file"}
    if named := re.search(r"_([1-8])needle_in_\((\d{1,7}),(\d{1,7})\)", path.name):  # As DeepMind's are.
        task |= {"needles": int(named[1]), "tokens": [int(named[2]), int(named[3])]}
    return {
        "format_version": 1,
        "name": "mrcr-file",
        "version": 1,
        "suite": "mrcr",
        "seed": 0,
        "settings": {"max_tokens": 512},
        "sources": {"file": {"path": path.name}},
        "metrics": [
            {"name": name, "interval": "bootstrap", "unit": "needle group", "direction": "higher"}
            for name in METRICS
        ],
        "tasks": [task],
    }


def _problem(protocol: Protocol, task: Mapping[str, Any]) -> str | None:
    if "tokens" in task and task["tokens"][0] >= task["tokens"][1]:
        return "`tokens` is the least length and then the greatest."
    if "source" in task:
        if task["source"] not in protocol.sources:
            return f"there is no source {task['source']!r}. {choices(task['source'], protocol.sources)}"
        extra = [key for key in _GENERATED if key in task]
        return f"`{extra[0]}` is for generated tasks, which have no `source`." if extra else None
    if missing := [key for key in ("needles", "tokens", *_GENERATED) if key not in task]:
        return f"give a `source`, or else {', '.join(f'`{key}`' for key in missing)} too."
    if task["questions"] > task["needles"]:
        return f"a group of {task['needles']} needles cannot have {task['questions']} questions."
    if (count := task["transcripts"] * task["groups"] * task["questions"]) > MAX_ROWS:
        return f"{count:,} questions are past the limit of {MAX_ROWS:,}."
    return None
