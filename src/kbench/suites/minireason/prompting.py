"""A language model as the solver: its prompts, its budget, and reading its answers."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from kbench.core.errors import KbenchError
from kbench.core.outputs import checked_texts
from kbench.core.suite import Cache, Job
from kbench.models.options import context_length
from kbench.suites.minireason.items import Items
from kbench.suites.minireason.registers import Form

BATCH = 8
OUTPUTS = pa.schema([("answer", pa.string()), ("strip_reasoning", pa.bool_())])

# An answer must begin with the register. One found further on might be the input, said again.
_LEAD = re.compile(r"\s*(?:```[a-z]*\s*)?(?:output:\s*)?(?:```[a-z]*\s*|`)?", re.IGNORECASE | re.ASCII)
_LIST = re.compile(r"\[[\[\]0-9, \t\r\n]*")


def as_text(cells: np.ndarray, of: Form) -> str:
    return json.dumps(cells.reshape(of.shape).tolist(), separators=(",", ":"))


def parse_answer(answer: str, due: Form) -> np.ndarray | None:
    """The cells of the register that the answer begins with, if it has the form that is due."""
    lead = _LEAD.match(answer)
    if not (found := _LIST.match(answer, lead.end() if lead else 0)):
        return None
    try:
        cells = np.array(json.JSONDecoder().raw_decode(found[0])[0])
    except (ValueError, RecursionError):
        return None
    fits = cells.shape == due.shape and cells.dtype.kind == "i" and cells.max() < due.categories
    return cells.ravel() if fits else None


def prompts(prompt: Mapping[str, Any], items: Items, rows: slice = slice(None)) -> Iterator[str]:
    given, due = items.layout.input, items.layout.output
    examples = "".join(
        _filled(prompt["example"], input=as_text(x, given), output=as_text(y, due))
        for x, y in zip(items.train.inputs, items.train.outputs, strict=True)
    )
    for cells in items.test.inputs[rows]:
        yield _filled(prompt["question"], examples=examples, input=as_text(cells, given))


def budget(prompt: Mapping[str, Any], due: Form, model: Any) -> int:
    """A token for each character of the longest output, which is enough under any tokenizer."""
    longest = len(as_text(np.full(due.cells, due.categories - 1), due))
    return getattr(model, "max_tokens", None) or longest + prompt["spare_tokens"]


def preflight(tasks: Sequence[tuple[Job, Items]], model: Any) -> None:
    room, count = context_length(model), getattr(model, "count_tokens", None)
    if room is None:
        return
    needs = {}
    for job, items in tasks:
        texts = prompts(job.settings["prompt"], items, slice(job.limit))
        # Without a tokenizer, bytes are the only safe bound.
        longest = max(count(text) if callable(count) else len(text.encode()) for text in texts)
        needs[job.task] = longest + budget(job.settings["prompt"], items.layout.output, model)
    if over := [f"{task} ({need:,})" for task, need in needs.items() if need > room]:
        fit = [task for task, need in needs.items() if need <= room]
        cure = f"These tasks fit: {', '.join(fit)}. Choose them with --task." if fit else "No task fits."
        guess = "" if callable(count) else " It has no count_tokens, so a byte counts as a token."
        raise KbenchError(
            f"The model holds {room:,} tokens, too few for the prompt and answer of {', '.join(over)}."
            f"{guess} {cure}"
        )


def ask(job: Job, model: Any, items: Items, cache: Cache) -> pa.Table:
    max_tokens = budget(job.settings["prompt"], items.layout.output, model)
    batch = job.batch_size or getattr(model, "concurrency", None) or BATCH
    answers: list[bytes] = []

    def compute(missing: list[Any]) -> Any:
        texts, where = [text for text, _ in missing], f"{job.task}: generate"
        if hasattr(model, "as_completed"):  # Each paid answer is kept as it arrives.
            arriving = model.as_completed("generate", texts, max_tokens)
            return ((i, _encoded(*checked_texts([text], 1, where, len(answers) + i))) for i, text in arriving)
        return [
            *map(_encoded, checked_texts(model.generate(texts, max_tokens), len(texts), where, len(answers)))
        ]

    for start in range(0, len(items.test), batch):
        texts = prompts(job.settings["prompt"], items, slice(start, start + batch))
        answers += cache.fetch("minireason.generate", [[text, max_tokens] for text in texts], compute)
    strip = bool(getattr(model, "strip_reasoning", False))
    return pa.table([[answer.decode() for answer in answers], [strip] * len(answers)], schema=OUTPUTS)


def _encoded(answer: str) -> bytes:
    return answer.encode(errors="backslashreplace")  # Parquet cannot hold a lone surrogate.


def _filled(text: str, **values: str) -> str:
    # Not str.format, which would let a protocol reach into attributes.
    return re.sub(r"\{(\w+)\}", lambda found: values.get(found[1], found[0]), text)
