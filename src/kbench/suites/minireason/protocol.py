"""The suite's part of a protocol: its schema, its checks, and the items that it describes."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from kbench.core.documents import between, record
from kbench.core.errors import KbenchError, choices
from kbench.core.protocol import Protocol
from kbench.core.sources import source_path
from kbench.core.suite import Job
from kbench.suites.minireason import items
from kbench.suites.minireason.functions import PLUS, TWELVE
from kbench.suites.minireason.registers import Form, Function, Layout, Register, flat_template, form

# A protocol can name these and no other code.
FUNCTIONS: Mapping[str, Function] = {function.__name__: function for function in (*TWELVE, *PLUS)}

_WORDS = {"type": "string", "maxLength": 10_000}
_PLACEHOLDERS = {"question": ("{examples}", "{input}"), "example": ("{input}", "{output}")}
SETTINGS_SCHEMA = record(
    {
        "train_pairs": between(0, items.MAX_PAIRS),
        "test_pairs": between(1, items.MAX_PAIRS),
        "prompt": record(
            {
                "question": _WORDS,
                "example": _WORDS,
                "spare_tokens": between(0, 1_000_000),
            }
        ),
    }
)
_FORM = {"shape": {"type": "array", "items": {"type": "integer"}}, "categories": {"type": "integer"}}
TASK_SCHEMA = {
    "properties": {
        "function": {"type": "string"},
        "source": {"type": "string"},
        "input": record(_FORM, {"template": {"type": "array"}}),
        "output": record(_FORM),
    },
    "required": ["input", "output"],
}


def layout_of(task: Mapping[str, Any]) -> Layout:
    given, output = (form(task[side]["shape"], task[side]["categories"]) for side in ("input", "output"))
    return Layout(given, output, flat_template(task["input"].get("template"), given))


def layout_json(layout: Layout) -> dict[str, Any]:
    def side(of: Form) -> dict[str, Any]:
        return {"shape": list(of.shape), "categories": of.categories}

    document = {"input": side(layout.input), "output": side(layout.output)}
    if layout.template:
        document["input"]["template"] = np.array(layout.template, object).reshape(layout.input.shape).tolist()
    return document


def validate(protocol: Protocol) -> None:
    for part, placeholders in _PLACEHOLDERS.items():
        for placeholder in placeholders:
            if protocol.settings["prompt"][part].count(placeholder) != 1:
                raise KbenchError(f"settings.prompt.{part}: must hold {placeholder} exactly once.")
    for i, (name, task) in enumerate(protocol.tasks.items()):
        try:
            _check_origin(protocol, task)
            layout = layout_of(task)
            items.check_sizes(name, layout, *_sizes(protocol))
            if "function" in task:
                items.check_supply(name, layout, protocol.seed, *_sizes(protocol))
        except KbenchError as error:
            raise KbenchError(f"tasks[{i}]: {error}") from None


def items_of(job: Job) -> items.Items:
    layout, sizes = layout_of(job.params), _sizes(job.protocol)
    if "source" in job.params:
        return items.read(source_path(job.protocol, job.params["source"], job.data_dir), layout, *sizes)
    return items.generate(job.task, functools.partial(_built_in, job), layout, job.seed, *sizes)


def _sizes(protocol: Protocol) -> tuple[int, int]:
    return protocol.settings["train_pairs"], protocol.settings["test_pairs"]


def _check_origin(protocol: Protocol, task: Mapping[str, Any]) -> None:
    if ("function" in task) == ("source" in task):
        raise KbenchError('give either "function", a built-in one, or "source", a file of pairs.')
    if "source" in task and (name := task["source"]) not in protocol.sources:
        raise KbenchError(f"source: {name!r:.80} is not among the sources. {choices(name, protocol.sources)}")
    if "function" in task and (name := task["function"]) not in FUNCTIONS:
        raise KbenchError(
            f"function: {name!r:.80} is not built in. {choices(name, FUNCTIONS)} "
            "Your own functions enter a protocol through TaskCollection.freeze."
        )


def _built_in(job: Job, register: Register) -> Any:
    try:
        return FUNCTIONS[job.params["function"]](register)
    except (TypeError, ValueError, IndexError):
        raise KbenchError(
            f"{job.protocol.origin}: task {job.task}: the function {job.params['function']} "
            f"cannot take an input of shape {job.params['input']['shape']}."
        ) from None
