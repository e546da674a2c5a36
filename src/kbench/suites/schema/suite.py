"""The schema suite's steps. A unit is a run of consecutive items, with their shots."""

import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any

import pyarrow as pa

from kbench.core.documents import canonical
from kbench.core.figures import Exhibit
from kbench.core.files import replacing
from kbench.core.protocol import Protocol
from kbench.core.sources import pin_sources
from kbench.core.suite import Job, Plan, Scores, Unit
from kbench.core.summary import Result
from kbench.core.tables import FORMATS
from kbench.suites.base import Client, Exports, Illustrates, Suite
from kbench.suites.schema import baselines, figures, model, scoring
from kbench.suites.schema.items import OPTIONS_KEY, Style, questions_of
from kbench.suites.schema.protocol import SETTINGS_SCHEMA, TASK_SCHEMA, for_file, validate

UNIT_ITEMS = 128


class SchemaSuite(Suite, Exports, Illustrates):
    settings_schema, task_schema = SETTINGS_SCHEMA, TASK_SCHEMA
    metrics = ("accuracy",)
    methods = ("loglikelihood",)
    models = MappingProxyType({"ngram": baselines.Ngram, "constant": baselines.Constant})
    default_model = "ngram"

    def plan(self, job: Job) -> Plan:
        style, digest, tokens = Style(**job.settings), hashlib.sha256(), []
        asked = questions_of(job)
        for question in asked:
            pairs = question.pairs(style)
            digest.update(canonical([pairs, question.item.gold]) + b"\n")
            tokens.append(sum(len(text) for pair in pairs for text in pair) // 4)
        asked, tokens = asked[: job.limit], tokens[: job.limit]
        cuts = (slice(first, first + UNIT_ITEMS) for first in range(0, len(asked), UNIT_ITEMS))
        return Plan([Unit(len(asked[cut]), asked[cut], sum(tokens[cut])) for cut in cuts], digest.hexdigest())

    def preflight(self, plans: Sequence[tuple[Job, Plan]], client: Client) -> None:
        model.preflight(plans, client)

    def ask(self, job: Job, unit: Unit, client: Client) -> pa.Table:
        return model.ask(job, unit.items, client)

    def mark(self, job: Job, unit: Unit, outputs: pa.Table) -> pa.Table:
        return scoring.mark(job.task, unit.items, outputs)

    def score(self, job: Job, marks: pa.Table) -> Scores:
        return scoring.score(marks)

    def validate(self, protocol: Protocol) -> None:
        validate(protocol)

    def reseedable(self, protocol: Protocol) -> bool:
        return any(task["shots"] for task in protocol.tasks.values())

    def protocol_for(self, path: Path) -> dict[str, Any] | None:
        return for_file(path) if path.suffix.lower() in FORMATS else None

    def freeze(self, protocol: Protocol, target: Path, data_dir: Path | None) -> dict[str, Any]:
        return super().freeze(pin_sources(protocol, target, data_dir), target, data_dir)

    def exhibits(self, results: Sequence[Result]) -> Iterable[Exhibit]:
        return figures.exhibits(results)

    def export(self, jobs: Sequence[Job], output: Path) -> Iterable[Path]:
        for job in jobs:
            style, path = Style(**job.settings), output / f"{job.task}.jsonl"
            with replacing(path) as scratch, scratch.open("wb") as file:
                for question in questions_of(job)[: job.limit]:
                    contexts, endings = zip(*question.pairs(style), strict=True)
                    row = {OPTIONS_KEY: contexts, "continuation": endings[0], "gold": question.item.gold}
                    file.write(canonical(row) + b"\n")
            yield path
