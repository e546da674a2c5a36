"""Digit span: a model is shown a row of digits, and gives it back reversed."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import ClassVar

import numpy as np
import pyarrow as pa

from kbench.core import seeds
from kbench.core.figures import Chart, Panel, Series
from kbench.core.intervals import Outcomes
from kbench.core.outputs import checked_array
from kbench.core.protocol import Protocol
from kbench.core.suite import Job, Plan, Scores, Unit
from kbench.core.summary import Result
from kbench.suites.base import Client, Illustrates, Suite

ROWS_A_UNIT = 100
COUNT = {"type": "integer", "minimum": 1, "maximum": 1000}


class Recent:
    """Remembers the last `span` digits, and says 0 for the rest."""

    fingerprint = "1"

    def __init__(self, span: int = 7) -> None:
        self.span = span

    def reverse(self, digits: np.ndarray) -> np.ndarray:
        return digits[:, ::-1] * (np.arange(digits.shape[1]) < self.span)


def draw(job: Job) -> np.ndarray:
    """uint8[rows, length]."""
    shape = (job.params["rows"], job.params["length"])
    return seeds.below(seeds.stream(job.seed, job.task), 10, shape).astype(np.uint8)


class SpanSuite(Suite, Illustrates):
    task_schema: ClassVar = {"properties": {"length": COUNT, "rows": COUNT}, "required": ["length", "rows"]}
    metrics = ("exact", "digits")
    methods = ("reverse",)
    models: ClassVar = {"recent": Recent}
    default_model = "recent"

    def plan(self, job: Job) -> Plan:
        digits = draw(job)
        asked = digits[: job.limit]
        blocks = [(first, asked[first : first + ROWS_A_UNIT]) for first in range(0, len(asked), ROWS_A_UNIT)]
        units = [Unit(size=len(rows), items=(first, rows)) for first, rows in blocks]
        return Plan(units, hashlib.sha256(digits.tobytes()).hexdigest())

    def ask(self, job: Job, unit: Unit, client: Client) -> pa.Table:
        first, rows = unit.items
        answers = checked_array(client.model.reverse(rows.copy()), rows.shape, f"{job.task}: reverse", first)
        return pa.table({"answer": answers.astype(np.float64).tolist()})

    def score(self, job: Job, marks: pa.Table) -> Scores:
        right = np.array(marks["answer"].to_pylist()) == draw(job)[: job.limit, ::-1]
        return Scores({"exact": Outcomes(right.all(axis=1)), "digits": Outcomes(right.mean(axis=1))})

    def reseedable(self, protocol: Protocol) -> bool:
        return True

    def exhibits(self, results: Sequence[Result]) -> Iterator[Chart]:
        series = []
        for result in results:
            digits = [metric for metric in result.summary.metrics if metric.name == "digits"]
            points = [metric.point(result.protocol.tasks[metric.task]["length"]) for metric in digits]
            series.append(Series(result.label, points))
        panel = Panel("", "digits shown", "share right", series, log_x=True, levels={"chance": 0.1})
        yield Chart("span", "Digit span", "Digits given back in the right place.", [panel])
