"""From log-likelihoods to credit."""

from collections.abc import Sequence

import pyarrow as pa

from kbench.core.errors import KbenchError
from kbench.core.intervals import Outcomes
from kbench.core.suite import Scores
from kbench.suites.schema.items import Question


def credit(loglikelihoods: Sequence[float], gold: int) -> float:
    """1/t if the right option is among the t best, so that position never breaks a tie."""
    best = max(loglikelihoods)
    return 1 / loglikelihoods.count(best) if loglikelihoods[gold] == best else 0.0


def mark(task: str, asked: Sequence[Question], outputs: pa.Table) -> pa.Table:
    scores = outputs["loglikelihoods"].to_pylist()
    if [len(row or ()) for row in scores] != [len(question.item.options) for question in asked]:
        raise KbenchError(f"{task}: the outputs from row {asked[0].row} on do not hold one value an option.")
    return pa.table(
        {
            "credit": [credit(row, q.item.gold) for q, row in zip(asked, scores, strict=True)],
            "tied": [row.count(max(row)) > 1 for row in scores],
            "options": [len(row) for row in scores],
        }
    )


def score(marks: pa.Table) -> Scores:
    details = {
        "chance": round(float((1 / marks["options"].to_numpy()).mean()), 12),
        "ties": sum(marks["tied"].to_pylist()),
    }
    return Scores({"accuracy": Outcomes(marks["credit"].to_numpy())}, details)
