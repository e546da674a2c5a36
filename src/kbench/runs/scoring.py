"""From a task's marks to its outcomes and metrics, and outcomes as a stored table. No model is involved."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from kbench.core.columns import repeated_names, to_arrow, to_numpy
from kbench.core.errors import KbenchError
from kbench.core.intervals import Outcomes, draw_resamples, estimate, is_resampled
from kbench.core.protocol import Protocol
from kbench.core.suite import Job, Plan, Scores, Unit
from kbench.core.summary import Metric
from kbench.suites.base import suite_of

_NAMES = pa.dictionary(pa.int32(), pa.string())
OUTCOMES = pa.schema(
    [
        ("task", _NAMES),
        ("metric", _NAMES),
        ("sample", pa.int64()),
        ("cluster", pa.int64()),
        ("value", pa.float64()),
    ]
)
_COUNTERS = {"sample": "DELTA_BINARY_PACKED", "cluster": "DELTA_BINARY_PACKED"}


def checked_plan(job: Job) -> Plan:
    plan = suite_of(job.protocol).plan(job)
    if not plan.units:
        raise KbenchError(f"{job.protocol.origin}: task {job.task} has no items.")
    if plan.data_sha256 and job.split == "test":
        job.check_digest(plan.data_sha256, job.params.get("data_sha256"))
    return plan


def mark_stored(job: Job, unit: Unit, outputs: pa.Table) -> pa.Table:
    suite = suite_of(job.protocol)
    return suite.mark(job, suite.fill(job, unit), outputs)


def score_task(job: Job, plan: Plan, marks: Sequence[pa.Table]) -> Scores:
    """The scores of the protocol's metrics, in its order, with the items' digest filled in."""
    scores = suite_of(job.protocol).score(job, pa.concat_tables(marks, promote_options="default"))
    outcomes = {name: scores.outcomes[name] for name in job.protocol.metrics if name in scores.outcomes}
    if not outcomes:
        raise KbenchError(f"{job.task}: none of the protocol's metrics applies to this task and model.")
    for name, metric in outcomes.items():
        if not len(metric.values) or not np.all((metric.values >= 0) & (metric.values <= 1)):
            raise KbenchError(f"{job.task}: the suite gave {name} no outcomes, or some outside [0, 1].")
    if not (digest := plan.data_sha256 or scores.data_sha256):
        raise KbenchError(f"{job.task}: the suite gave no digest of the items, in its plan or its scores.")
    if job.split == "test" and job.limit is None:
        job.check_digest(digest, job.params.get("data_sha256"))
    details = json.loads(json.dumps(dict(scores.details), allow_nan=False))
    return replace(scores, outcomes=outcomes, details=details, data_sha256=digest)


def prepare_metrics(protocol: Protocol, outcomes: Mapping[str, Outcomes]) -> None:
    """Draw the resamples that `compute_metrics` will need for one task. Tasks of one size share them."""
    for name, own in outcomes.items():
        if is_resampled(own, protocol.metrics[name]["interval"]):
            draw_resamples(len(own.units[0]), protocol.seed)
            return


def compute_metrics(protocol: Protocol, outcomes: Mapping[tuple[str, str], Outcomes]) -> list[Metric]:
    """Values and intervals for outcomes keyed by (task, metric)."""
    pinned = [(own, protocol.metrics[name]["interval"]) for (_, name), own in outcomes.items()]
    estimates = zip(outcomes, estimate(pinned, protocol.seed), strict=True)
    return [Metric(task, name, e.value, e.interval, e.method, e.n) for (task, name), e in estimates]


def encode(table: pa.Table, level: int = 1) -> bytes:
    # Row numbers take almost no space as differences, which keeps an entry under its size limit.
    counters = {"use_dictionary": ["task", "metric", "value"], "column_encoding": _COUNTERS}
    sink = pa.BufferOutputStream()
    pq.write_table(
        table,
        sink,
        compression="zstd",
        compression_level=level,
        write_statistics=False,
        **(counters if table.schema.equals(OUTCOMES) else {}),
    )
    return bytes(sink.getvalue())


def read_table(path: Path) -> pa.Table:
    try:
        with pq.ParquetFile(path) as file:
            return file.read()
    except (OSError, ValueError, pa.ArrowException) as error:
        raise KbenchError(f"{path}: not a readable Parquet file: {error}") from None


def outcomes_table(task: str, outcomes: Mapping[str, Outcomes]) -> pa.Table:
    """A row for each metric and sample, in that order."""
    sizes = [len(metric.values) for metric in outcomes.values()]
    clusters = [np.arange(len(o.values)) if o.clusters is None else o.clusters for o in outcomes.values()]
    columns = [
        repeated_names([task], [sum(sizes)]),
        repeated_names([*outcomes], sizes),
        to_arrow(np.concatenate([np.arange(size) for size in sizes], dtype=np.int64)),
        to_arrow(np.concatenate(clusters, dtype=np.int64)),
        to_arrow(np.concatenate([metric.values for metric in outcomes.values()], dtype=np.float64)),
    ]
    return pa.Table.from_arrays(columns, OUTCOMES.names)


def parse_outcomes(table: pa.Table, origin: object) -> dict[tuple[str, str], Outcomes]:
    """The outcomes by (task, metric), from one task's table or several joined."""
    if not table.schema.equals(OUTCOMES) or not len(table) or any(c.null_count for c in table.columns):
        raise KbenchError(f"{origin}: not a table of outcomes with full columns {', '.join(OUTCOMES.names)}.")
    tasks, metrics, *numbers = (column.chunk(0) for column in table.unify_dictionaries().combine_chunks())
    samples, clusters, values = map(to_numpy, numbers, (np.int64, np.int64, np.float64))
    if (outside := np.flatnonzero(~((values >= 0) & (values <= 1)))).size:
        raise KbenchError(f"{origin}: row {outside[0]}: the outcome {values[outside[0]]} is not in [0, 1].")
    changes = np.diff(to_numpy(tasks.indices, np.int32)) | np.diff(to_numpy(metrics.indices, np.int32))
    starts = [0, *(np.flatnonzero(changes) + 1).tolist()]
    outcomes = {}
    for start, end in zip(starts, [*starts[1:], len(table)], strict=True):
        key, expected = (tasks[start].as_py(), metrics[start].as_py()), np.arange(end - start)
        if key in outcomes or not np.array_equal(samples[start:end], expected):
            raise KbenchError(f"{origin}: the samples of {key[1]} on {key[0]} are missing or out of order.")
        own = np.array_equal(clusters[start:end], expected)
        outcomes[key] = Outcomes(values[start:end], None if own else clusters[start:end])
    return outcomes
