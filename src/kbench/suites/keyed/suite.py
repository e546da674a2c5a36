"""The keyed suite's steps. A unit is a block of a chunk, which its worker draws for itself."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from kbench.core.suite import Cache, Check, Job, Plan, Scores, Suite, Unit
from kbench.models.options import context_length
from kbench.suites.keyed import baselines, loading, matrices, protocols, tokens
from kbench.suites.keyed.memory import task_of
from kbench.suites.keyed.shapes import SPLITS, Block, Shape, blocks, chunks

if TYPE_CHECKING:
    import pyarrow as pa

    from kbench.core.figures import Exhibit
    from kbench.core.protocol import Protocol
    from kbench.core.summary import Result


class KeyedSuite(Suite):
    api_version = 1
    settings_schema = protocols.SETTINGS_SCHEMA
    task_schema = protocols.TASK_SCHEMA
    metrics = ("acc9", "pairwise_edit", "pairwise_other", "pairwise_fresh", "recall_exact", "recall_token")
    methods = ("write", "score")
    models: ClassVar = {
        "window": baselines.Window,
        "exact": baselines.Exact,
        "constant": baselines.Constant,
        "checksum": baselines.Checksum,
        "keyblind": baselines.Keyblind,
        "bloom": baselines.Bloom,
        "hebbian": matrices.Hebbian,
        "delta": matrices.Delta,
    }
    default_model = "window"
    splits = ("test", "validation")
    export_splits = SPLITS
    independent_units = True

    def plan(self, job: Job) -> Plan:
        protocols.pins(job)  # Refuses pins of other sizes before any work.
        loading.check_files(job)
        return Plan([Unit(block.stop - block.start, block, group=block.chunk.index) for block in blocks(job)])

    def fill(self, job: Job, unit: Unit) -> Unit:
        return replace(unit, items=loading.filled(job, unit.items))

    def ask(self, job: Job, unit: Unit, model: Any, cache: Cache) -> pa.Table:
        from kbench.suites.keyed import asking

        block: Block = unit.items
        batch = job.batch_size or asking.batch_size(model, block.chunk.shape)
        samples, _ = loading.samples_of(job, block)
        return asking.ask(model, job.task, block.chunk, samples, batch, block.start)

    def mark(self, job: Job, unit: Unit, outputs: pa.Table) -> pa.Table:
        from kbench.suites.keyed import scoring

        samples, digest = loading.samples_of(job, unit.items, release=True)
        return scoring.mark(samples, outputs, digest)

    def score(self, job: Job, marks: pa.Table) -> Scores:
        from kbench.suites.keyed import scoring

        shape, whole = Shape.of(job.protocol, job.task), chunks(job)
        digests = scoring.chunk_digests(marks, (c.first_row for c in whole if c.first_row < len(marks)))
        digests += protocols.pins(job)[len(digests) :]  # Those that a limit left undrawn.
        digest = protocols.split_sha256(digests)
        return Scores(scoring.outcomes(shape, marks), scoring.details(shape, marks), data_sha256=digest)

    def validate(self, protocol: Protocol) -> None:
        protocols.validate(protocol)

    def reseedable(self, protocol: Protocol) -> bool:
        return True

    def freeze(self, protocol: Protocol, target: Path, data_dir: Path | None) -> dict[str, Any]:
        return protocols.frozen(protocol, loading.digests_to_pin(protocol, data_dir))

    def lifetime(self, model: Any) -> Literal["run", "task", "curriculum"]:
        return "curriculum" if getattr(model, "curriculum", False) else "task"

    def learns(self, model: Any) -> bool:
        # The built-ins' `prepare` only reads the task's dimensions.
        return callable(getattr(model, "prepare", None)) and type(model) not in self.models.values()

    def prepare(self, job: Job, model: Any) -> None:
        if callable(getattr(model, "prepare", None)):
            model.prepare(task_of(job))

    def preflight(self, jobs: Sequence[Job], model: Any) -> None:
        loading.tell_if_drawn(jobs)
        tokens.check_context(jobs, context_length(model))

    def exhibits(self, results: Sequence[Result]) -> Iterable[Exhibit]:
        from kbench.suites.keyed import figures

        return figures.exhibits(results)

    def controls(self, job: Job, build: Callable[[], Any]) -> Iterable[Check]:
        from kbench.suites.keyed import controls

        return controls.run(job, build)

    def export(self, jobs: Sequence[Job], output: Path) -> Iterable[Path]:
        from kbench.suites.keyed import exporting

        return exporting.export(jobs, output)
