"""Putting one question to a model, and marking what it said."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from kbench.core.errors import KbenchError
from kbench.core.intervals import Outcomes
from kbench.core.outputs import checked_texts
from kbench.core.suite import Cache, Job, Scores
from kbench.models.client import final_answer
from kbench.models.options import whole
from kbench.suites.mrcr import prompts, scoring
from kbench.suites.mrcr.predictions import Predictions
from kbench.suites.mrcr.protocols import flag
from kbench.suites.mrcr.questions import Posed, Question

# Arrow's strings cannot hold a lone surrogate, and a paid answer must be kept whatever it holds.
OUTPUTS = pa.schema([("index", pa.int64()), ("prediction", pa.binary()), ("strip_reasoning", pa.bool_())])
_ANY_TEXT = "surrogatepass"


def budget(model: Any, default: int) -> int:
    """The most tokens of one answer."""
    own = getattr(model, "max_tokens", None)
    return default if own is None else whole("The model's max_tokens", own)


def ask(job: Job, posed: Posed, max_tokens: int, model: Any, cache: Cache) -> pa.Table:
    question, strip = posed.question, flag(model, "strip_reasoning")

    def compute(_: list[Any]) -> Iterator[bytes]:
        method, given = _call(model, posed.prompt)
        returned = getattr(model, method)([given], max_tokens)
        yield checked_texts(returned, 1, f"{job.task}: {method}", question.index)[0].encode(errors=_ANY_TEXT)

    [raw] = cache.fetch("mrcr", [[question.sha256, max_tokens]], compute)
    return pa.table([[question.index], [raw], [strip]], schema=OUTPUTS)


def mark(question: Question, outputs: pa.Table) -> pa.Table:
    if not outputs.schema.equals(OUTPUTS) or outputs["index"].to_pylist() != [question.index]:
        raise KbenchError(f"The stored output is not the answer to question {question.index}.")
    [stored] = outputs.to_pylist()
    text = stored["prediction"].decode(errors=_ANY_TEXT)
    text = final_answer(text) if stored["strip_reasoning"] else text
    marks = {
        "index": question.index,
        "marker": scoring.marker_of(question.answer),
        "tokens": question.tokens,
        "strict": scoring.strict(question.answer, text),
        "lenient": scoring.lenient(question.answer, text),
    }
    return pa.Table.from_pylist([marks])


def score(marks: pa.Table) -> Scores:
    columns = marks.sort_by("index").to_pydict()
    groups: dict[str, int] = {}
    clusters = np.array([groups.setdefault(marker, len(groups)) for marker in columns["marker"]])
    outcomes = {name: Outcomes(np.array(columns[name]), clusters) for name in ("strict", "lenient")}
    return Scores(
        outcomes, {"questions": len(marks), "mean_tokens": round(sum(columns["tokens"]) / len(marks))}
    )


def _call(model: Any, prompt: str) -> tuple[str, str | prompts.Messages]:
    if isinstance(model, Predictions):
        return "generate", prompt
    if callable(getattr(model, "chat", None)) and (messages := prompts.messages_of(prompt)):
        return "chat", messages
    return "generate", prompts.as_text(prompt)
