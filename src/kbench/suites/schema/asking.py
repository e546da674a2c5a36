"""Asking a model for log-likelihoods, and refusing beforehand what it would have to truncate."""

import itertools
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from kbench.core.errors import KbenchError
from kbench.core.outputs import checked_array
from kbench.core.suite import Cache, Job
from kbench.models.options import context_length
from kbench.suites.schema.prompts import Question, Style

_SCORE = struct.Struct("<d")


def ask(job: Job, asked: Sequence[Question], model: Any, cache: Cache) -> pa.Table:
    size = job.batch_size or len(asked)
    scores: list[list[float]] = []
    for first in range(0, len(asked), size):
        scores += _ask_batch(job, asked[first : first + size], model, cache)
    return pa.table({"row": [question.row for question in asked], "loglikelihoods": scores})


def _ask_batch(job: Job, batch: Sequence[Question], model: Any, cache: Cache) -> list[list[float]]:
    where, style = f"{job.task}: loglikelihood", Style(**job.settings)
    pairs = [(pair, question.row) for question in batch for pair in question.pairs(style)]
    row_of = dict(pairs)

    def packed(pair: tuple[str, str], score: Any) -> bytes:
        return _SCORE.pack(checked_array([score], (1,), where, row_of[pair])[0])

    def compute(missing: list[tuple[str, str]]) -> Any:
        if hasattr(model, "as_completed"):  # Each is paid for, so each is kept as it arrives.
            return ((i, packed(missing[i], s)) for i, s in model.as_completed("loglikelihood", missing))
        rows = [row_of[pair] for pair in missing]
        scores = checked_array(model.loglikelihood(list(missing)), (len(rows),), where, rows=rows)
        return [_SCORE.pack(score) for score in scores.tolist()]

    # Equal pairs are asked once, so that they tie whatever the model's rounding.
    answers = dict(zip(row_of, cache.fetch("loglikelihood", [*row_of], compute), strict=True))
    scores = (_SCORE.unpack(answers[pair])[0] for pair, _ in pairs)
    return [list(itertools.islice(scores, len(question.item.options))) for question in batch]


def check_lengths(tasks: Mapping[str, Iterator[tuple[str, str]]], model: Any) -> None:
    """`tasks` gives each task's pairs."""
    limit = context_length(model)
    if limit is None or not (hasattr(model, "count_pair") or hasattr(model, "count_tokens")):
        return
    count = getattr(model, "count_pair", None) or (lambda *pair: model.count_tokens("".join(pair)))
    longest = {task: max(itertools.starmap(count, pairs)) for task, pairs in tasks.items()}
    if long := [f"{task} ({tokens:,})" for task, tokens in longest.items() if tokens > limit]:
        fit = " ".join(f"--task {task}" for task, tokens in longest.items() if tokens <= limit)
        raise KbenchError(
            f"The model reads {limit:,} tokens at most, and there are longer prompts in {', '.join(long)}. "
            f"kbench never truncates. {f'These fit: {fit}' if fit else 'None of the tasks left to do fits.'}"
        )
