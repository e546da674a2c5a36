"""What a model offers, and asking it for log-likelihoods."""

import typing
from collections.abc import Sequence

import pyarrow as pa

from kbench.core.suite import Job, Plan
from kbench.models.client import Client
from kbench.suites.schema.items import Question, Style


class LanguageModel(typing.Protocol):
    """With `count_tokens(text)` and `context_length` as well, over-long tasks are refused before any work."""

    def loglikelihood(self, pairs: list[tuple[str, str]]) -> Sequence[float]:
        """For each (context, continuation), the summed log-probability of the continuation."""


def preflight(plans: Sequence[tuple[Job, Plan]], client: Client) -> None:
    def longest(job: Job, plan: Plan) -> int:
        style = Style(**job.settings)
        pairs = (pair for unit in plan.units for question in unit.items for pair in question.pairs(style))
        return max(client.count_pair(pair) or 0 for pair in pairs)

    if client.context_length:
        client.check_lengths({job.task: longest(job, plan) for job, plan in plans})


def ask(job: Job, asked: Sequence[Question], client: Client) -> pa.Table:
    style, rows = Style(**job.settings), [question.row for question in asked]
    scores = client.loglikelihood(job, [question.pairs(style) for question in asked], rows)
    return pa.table({"row": rows, "loglikelihoods": scores})
