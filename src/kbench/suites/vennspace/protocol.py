"""VennSpace's part of a protocol."""

from collections.abc import Mapping
from typing import Any

from kbench.core.documents import record
from kbench.core.errors import KbenchError, choices
from kbench.core.protocol import Protocol
from kbench.suites.vennspace.corpus import MAX_LABELS

# The least, the default and the most. Under 19 permutations, p could never reach 0.05.
_SIZES = {
    "references_per_label": (1, 20, 100),
    "queries_per_label": (1, 20, 100),
    "small_sets": (1, 2000, 100_000),
    "large_sets": (1, 200, 10_000),
    "shift_trials": (1, 64, 1000),
    "permutations": (19, 199, 999),
}
_NAME = {"type": "string", "minLength": 1, "maxLength": 1000}
_LABELS = {"type": "array", "items": _NAME, "maxItems": MAX_LABELS, "uniqueItems": True}

SETTINGS_SCHEMA = record(
    {},
    {
        name: {"type": "integer", "minimum": least, "default": default, "maximum": most}
        for name, (least, default, most) in _SIZES.items()
    },
)
TASK_SCHEMA = record(
    {"train": _NAME, "test": _NAME},
    {
        "format": {"enum": ["csv", "jsonl", "parquet", "clinc"]},
        "text_column": _NAME,
        "label_column": _NAME,
        "labels": _LABELS,
        "drop_labels": _LABELS,
        "trials": _NAME,
    },
)


def sizes_of(settings: Mapping[str, Any]) -> dict[str, int]:
    return {name: settings.get(name, default) for name, (_, default, _) in _SIZES.items()}


def validate(protocol: Protocol) -> None:
    for i, task in enumerate(protocol.tasks.values()):
        for key in ("train", "test"):
            if task[key] not in protocol.sources:
                hint = choices(task[key], protocol.sources)
                raise KbenchError(f'tasks[{i}].{key}: {task[key]!r} is not a key of "sources". {hint}')
        if task["train"] == task["test"] and task.get("format") != "clinc":
            raise KbenchError(f"tasks[{i}]: train and test name one source. Give each split its own file.")
        if task.get("text_column", "text").casefold() == task.get("label_column", "label").casefold():
            raise KbenchError(f"tasks[{i}]: text_column and label_column name one column.")
