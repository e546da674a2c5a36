"""The records that a suite's steps exchange, and the interface of suites with `api_version = 1`.

A new suite builds on `kbench.suites.base` instead.
"""

from __future__ import annotations

import typing
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from kbench.core.errors import KbenchError
from kbench.core.protocol import Job as Job
from kbench.core.protocol import Protocol, ProtocolRules
from kbench.core.protocol import find_suite as find_suite
from kbench.core.protocol import installed_suites as installed_suites

if TYPE_CHECKING:
    import pyarrow as pa

    from kbench.core.figures import Exhibit
    from kbench.core.intervals import Outcomes
    from kbench.core.summary import Result

API_VERSION = 1
Lifetime = Literal["run", "task", "curriculum"]
Compute = Callable[[list[Any]], Iterable[bytes | tuple[int, bytes]]]


@dataclass(frozen=True)
class Unit:
    """The smallest piece of work that is saved. Its cut depends on the job alone, never on batch size."""

    size: int  # Items, for the progress bar and the forecast.
    items: Any = None  # Picklable: the items, or enough for a worker with no shared disk to rebuild them.
    tokens: int = 0  # About how many tokens a language model is sent.
    # Neighbouring units whose items are made together. For a built-in model, which costs less than
    # making the items twice, one worker takes the whole group.
    group: int | None = None
    # Makes the unit one request, and names what its prompt begins with. A server is sent several such units
    # at once, but the first with each beginning goes ahead, so that the rest hit its prefix cache.
    prefix: str | None = None


@dataclass(frozen=True)
class Plan:
    """A task's units in order, and the digest of all its items, whatever the limit.

    A suite whose items are made only in the workers leaves the digest out. It checks the pin in `ask`
    and gives the digest in `Scores`.
    """

    units: Sequence[Unit]
    data_sha256: str | None = None


@dataclass(frozen=True)
class Scores:
    """A task's outcomes by metric. A metric that does not apply is left out."""

    outcomes: Mapping[str, Outcomes]
    details: Mapping[str, Any] = field(default_factory=dict)  # Small JSON for the summary and figures.
    tables: Mapping[str, pa.Table] = field(default_factory=dict)  # Stored beside the outcomes, by name.
    data_sha256: str | None = None


@dataclass(frozen=True)
class Check:
    """The verdict of one self-check or audit control."""

    task: str
    name: str
    passed: bool
    detail: str = ""


class Cache(typing.Protocol):
    """A model's earlier answers, already keyed by its fingerprint."""

    def fetch(self, kind: str, inputs: Sequence[Any], compute: Compute) -> list[bytes]:
        """One answer for each input (any JSON). `compute` gets the distinct inputs that are missing.

        It gives their checked answers in order, or as (position, answer) in any order. A list is
        committed at once; a generator is committed answer by answer.
        """


class Suite(ProtocolRules):
    """Version 1: every hook in one class, with the model as it was built. `suites.base` describes each."""

    methods: ClassVar[Collection[str]]
    models: ClassVar[Mapping[str, Callable[..., Any]]]
    default_model: ClassVar[str]
    export_splits: ClassVar[Collection[str]] = ("test",)
    independent_units: ClassVar[bool] = False

    @abstractmethod
    def plan(self, job: Job) -> Plan: ...

    @abstractmethod
    def ask(self, job: Job, unit: Unit, model: object, cache: Cache) -> pa.Table: ...

    @abstractmethod
    def score(self, job: Job, marks: pa.Table) -> Scores: ...

    def fill(self, job: Job, unit: Unit) -> Unit:
        return unit

    def mark(self, job: Job, unit: Unit, outputs: pa.Table) -> pa.Table:
        return outputs

    def manifests(self, job: Job) -> Mapping[str, pa.Table]:
        return {}

    def freeze(self, protocol: Protocol, target: Path, data_dir: Path | None) -> dict[str, Any]:
        return with_digests(protocol, self.plan, data_dir)

    def lifetime(self, model: object) -> Lifetime:
        return "run"

    def learns(self, model: object) -> bool:
        return False

    def prepare(self, job: Job, model: object) -> None:
        pass

    def preflight(self, jobs: Sequence[Job], model: object) -> None:
        pass

    def disclosures(self, model: object) -> Mapping[str, Any]:
        return {}

    def exhibits(self, results: Sequence[Result]) -> Iterable[Exhibit]:
        return ()

    def inspect(self, jobs: Sequence[Job]) -> Iterable[Check | Exhibit]:
        return ()

    def controls(self, job: Job, build: Callable[[], Any]) -> Iterable[Check]:
        return ()

    def export(self, jobs: Sequence[Job], output: Path) -> Iterable[Path]:
        raise KbenchError(f"The suite of {jobs[0].protocol.id} has nothing to export.")


def with_digests(protocol: Protocol, plan: Callable[[Job], Plan], data_dir: Path | None) -> dict[str, Any]:
    """The protocol's document, with each task's digest as its plan gives it."""
    document = protocol.unpinned().document
    for task in document["tasks"]:
        task["data_sha256"] = plan(Job(protocol, task["name"], protocol.seed, data_dir=data_dir)).data_sha256
    return document
