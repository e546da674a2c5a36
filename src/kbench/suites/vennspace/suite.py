"""VennSpace's steps. A unit is a batch of texts; the trials span the units and are scored at the end."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from kbench.core.suite import Cache, Job, Plan, Scores, Suite, Unit
from kbench.models.backends.st import EmbeddingGemma
from kbench.suites.vennspace import protocols, vectors
from kbench.suites.vennspace.baselines import Lexical

if TYPE_CHECKING:
    import pyarrow as pa

    from kbench.core.figures import Exhibit
    from kbench.core.protocol import Protocol
    from kbench.core.summary import Result


class VennSpaceSuite(Suite):
    api_version = 1
    settings_schema = protocols.SETTINGS_SCHEMA
    task_schema = protocols.TASK_SCHEMA
    metrics = (
        "nearest_reference",
        "membership_7plus1",
        "membership_190plus10",
        "null_alarm",
        "shift_detection",
    )
    methods = ("embed",)
    models: ClassVar = {"lexical": Lexical, "embeddinggemma": EmbeddingGemma}
    default_model = "lexical"

    def plan(self, job: Job) -> Plan:
        from kbench.suites.vennspace import items

        loaded = items.load(job)
        return Plan(items.units(loaded, job.limit), loaded.sha256)

    def manifests(self, job: Job) -> Mapping[str, pa.Table]:
        from kbench.suites.vennspace import items

        return items.manifests(job)

    def ask(self, job: Job, unit: Unit, model: Any, cache: Cache) -> pa.Table:
        return vectors.ask(job, unit.items, model, cache)

    def score(self, job: Job, marks: pa.Table) -> Scores:
        from kbench.suites.vennspace import items, scoring

        loaded = items.load(job)
        job.check_digest(loaded.sha256, job.params.get("data_sha256"))
        return scoring.score(job, loaded, marks)

    def validate(self, protocol: Protocol) -> None:
        protocols.validate(protocol)

    def reseedable(self, protocol: Protocol) -> bool:
        return True

    def freeze(self, protocol: Protocol, target: Path, data_dir: Path | None) -> dict[str, Any]:
        from kbench.suites.vennspace import items

        return items.freeze(protocol, target, data_dir)

    def exhibits(self, results: Sequence[Result]) -> Iterable[Exhibit]:
        from kbench.suites.vennspace import figures

        return figures.exhibits(results)
