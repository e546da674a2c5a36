"""A group: runs that differ only in a replicate, such as the training seed, taken as one result."""

import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from kbench.core.errors import KbenchError
from kbench.core.replicates import METHOD, Spread
from kbench.core.summary import AuditVerdict, GroupMetric, Metric, ModelRecord, Result, Summary


def grouped(label: str, results: Sequence[Result]) -> Result:
    """A group of one is that run."""
    if len(results) == 1:
        return replace(results[0], label=label)
    audit = _audit([result.audit for result in results if result.audit])
    summary = group_summary(label, [result.summary for result in results])
    return Result(label, results[0].protocol, summary, bool(audit and audit.passed), {}, audit, results)


def group_summary(label: object, summaries: Sequence[Summary]) -> Summary:
    first = summaries[0]
    for other in summaries:
        if other.by_key.keys() != first.by_key.keys():
            raise KbenchError(f"{label}: {first.model.id} and {other.model.id} have other tasks or metrics.")
        if (other.deviations, other.model.disclosures) != (first.deviations, first.model.disclosures):
            raise KbenchError(f"{label}: ({first.title}) and ({other.title}) are not run alike.")
    details = {task: _common([s.details.get(task, {}) for s in summaries]) for task in first.details}
    costs = {
        name: round(statistics.fmean(s.training[name] for s in summaries))
        for name in ("tokens", "seconds")
        if all(s.training.get(name) is not None for s in summaries)
    }
    return replace(
        first,
        model=_model([summary.model for summary in summaries]),
        metrics=tuple(_metric([summary.by_key[key] for summary in summaries]) for key in first.by_key),
        provenance={key: value for key, value in first.provenance.items() if key != "command"},
        outputs_sha256={},
        details={task: own for task, own in details.items() if own},
        usage={},
        training={**first.training, **costs},
    )


def _metric(metrics: Sequence[Metric]) -> GroupMetric:
    first, spread = metrics[0], Spread.of([(metric.value, metric.interval) for metric in metrics])
    low, high = spread.interval
    interval = max(low, 0.0), min(high, 1.0)
    return GroupMetric(first.task, first.name, spread.mean, interval, METHOD, first.n, tuple(spread.values))


def _model(models: Sequence[ModelRecord]) -> ModelRecord:
    """With the options that all have, in its id too."""
    named = [re.split(r", (?=\w+=)", model.id.partition("(")[2].removesuffix(")")) for model in models]
    shared = ", ".join(part for part in named[0] if all(part in other for other in named))
    name = models[0].id.partition("(")[0] + (f"({shared})" if shared else "")
    return replace(models[0], id=name, fingerprint=None, options=_common([m.options for m in models]))


def _common(mappings: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    return {k: v for k, v in mappings[0].items() if all(k in other and other[k] == v for other in mappings)}


def _audit(verdicts: Sequence[AuditVerdict]) -> AuditVerdict | None:
    """Replicates share their code, so one audit speaks for all, unless another failed."""
    return min(verdicts, key=lambda verdict: verdict.passed, default=None)
