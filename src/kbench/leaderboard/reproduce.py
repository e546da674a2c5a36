"""How far an entry can be trusted, the command that gives its numbers, and running that again."""

import fnmatch
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Literal

from kbench.core import shipped
from kbench.core.errors import KbenchError, choices
from kbench.core.protocol import Protocol
from kbench.core.summary import Summary
from kbench.leaderboard.check import CheckedEntry, check_entry, protocol_of
from kbench.leaderboard.compare import Checked
from kbench.leaderboard.entry import Entry, complete_tracks, subfolders
from kbench.models.files import with_paths
from kbench.runs.mismatches import has_plain_options, json_mismatches, metric_mismatches, outcome_mismatches
from kbench.runs.runner import Execution, Request, Runner
from kbench.suites.base import suite_of

_RERUN = "the rerun's outputs"


class Trust(StrEnum):
    PUBLISHED = "published elsewhere"
    SELF_REPORTED = "self-reported"
    REPRODUCIBLE = "reproducible"


MEANINGS = {
    Trust.REPRODUCIBLE: "A built-in model. The command shown gives these numbers.",
    Trust.SELF_REPORTED: "Every value and interval was recomputed from the submitted outcomes. "
    "The outcomes themselves could be forged.",
    Trust.PUBLISHED: "Copied from the cited source. It has no outcomes, so nothing was recomputed.",
}


def trust_of(entry: Entry, protocol: Protocol) -> Trust:
    if entry.published:
        return Trust.PUBLISHED
    model = entry.summary.model
    builtin = suite_of(protocol).models.get(model.spec) if model.kind == "builtin" else None
    rerunnable = builtin is not None and getattr(builtin, "reproducible", True)
    return Trust.REPRODUCIBLE if rerunnable and has_plain_options(model) else Trust.SELF_REPORTED


def command_of(summary: Summary, protocol: Protocol) -> str:
    """Built afresh and quoted, so that no entry can put a shell command of its own on the page."""
    tasks = summary.tasks
    tracks = complete_tracks(protocol, tasks)
    covered = {task for track in tracks for task in protocol.tracks[track]}
    patterns = [*tracks, *(task for task in tasks if task not in covered)]
    if set(tasks) == set(protocol.tasks):
        patterns = []
    elif set(tracks) & set(protocol.tasks):  # --task would take such a track for the task.
        patterns = tasks
    released = protocol.origin.resolve().parent == shipped.BENCHMARKS
    named = protocol if released else Protocol(protocol.document, Path(f"{protocol.id}.json"))
    return Request(named, tasks=patterns, deviations=summary.deviations).command(summary.model)


@dataclass(frozen=True)
class Choice:
    protocols: Sequence[str] = ()  # Globs, as are the entries.
    entries: Sequence[str] = ()
    download: bool = True
    data_dir: Path | None = None
    workers: int | None = None


@dataclass(frozen=True)
class Attempt:
    folder: Path
    verdict: Literal["reproduced", "skipped", "FAILED", "not done"]
    remarks: Sequence[str]


def reproduce(reference: Path, choice: Choice) -> Iterator[Attempt]:
    boards = _matching(subfolders(reference), choice.protocols, "leaderboard")
    folders = _matching([folder for board in boards for folder in subfolders(board)], choice.entries, "entry")
    for folder in folders:
        faults: list[str] = []
        try:
            protocol = protocol_of(folder.parent)
            if (member := check_entry(folder, protocol, faults)) is None:
                yield Attempt(folder, "FAILED", faults)
            elif reason := _reason_to_skip(member.entry, protocol, choice):
                yield Attempt(folder, "skipped", [reason])
            else:
                yield _rerun(member, protocol, choice)
        except KbenchError as error:
            yield Attempt(folder, "not done", [str(error)])


def _matching(folders: list[Path], patterns: Sequence[str], noun: str) -> list[Path]:
    names = sorted({folder.name for folder in folders})
    chosen = {pattern: [name for name in names if fnmatch.fnmatchcase(name, pattern)] for pattern in patterns}
    for pattern in (pattern for pattern, matches in chosen.items() if not matches):
        raise KbenchError(f"No {noun} matches {pattern!r}. {choices(pattern, names)}")
    return [f for f in folders if not patterns or any(f.name in matches for matches in chosen.values())]


def _downloaded(entry: Entry, protocol: Protocol) -> bool:
    return getattr(suite_of(protocol).models[entry.summary.model.spec], "downloads", False)


def _reason_to_skip(entry: Entry, protocol: Protocol, choice: Choice) -> str | None:
    if (trust := trust_of(entry, protocol)) != Trust.REPRODUCIBLE:
        return trust
    fetches = _downloaded(entry, protocol) or any("url" in source for source in protocol.sources.values())
    return "needs a download" if fetches and not choice.download else None


def _rerun(member: CheckedEntry, protocol: Protocol, choice: Choice) -> Attempt:
    entry, claimed = member.entry, member.entry.summary
    with_paths(dict(claimed.model.options), _refuse)
    with tempfile.TemporaryDirectory() as scratch:
        request = Request(protocol, claimed.model.spec, claimed.model.options, claimed.tasks)
        run = Runner(request, Execution(choice.workers, data_dir=choice.data_dir, cache=False), Path(scratch))
        summary = run.execute()
        outcomes = run.folder.read_outcomes(summary.tasks)
    claims = list(json_mismatches(_claims(claimed), _claims(summary), "summary", _RERUN))
    if claimed.model.disclosures.keys() != summary.model.disclosures.keys():
        claims.append(f"the model's disclosures are {dict(summary.model.disclosures)}, unlike the entry's.")
    numbers = [
        *metric_mismatches(claimed.metrics, summary.metrics, _RERUN),
        *json_mismatches(claimed.details, summary.details, "details", _RERUN),
    ] or list(outcome_mismatches(member.result.outcomes, outcomes))
    if not claims and not numbers:
        return Attempt(entry.folder, "reproduced", [f"all {len(summary.metrics)} metrics are the same"])
    # A neural model's last digits depend on the hardware, and can flip a close sample.
    if not claims and _downloaded(entry, protocol) and claimed.by_key.keys() == summary.by_key.keys():
        rows = [Checked(metric, claimed.by_key[key]) for key, metric in summary.by_key.items()]
        if all(row.passed for row in rows):
            most = max(abs(row.run.value - row.reference.value) for row in rows)
            return Attempt(entry.folder, "reproduced", [f"inside its intervals, and at most {most:.4f} away"])
    return Attempt(entry.folder, "FAILED", [f"{entry.file}: {cause}" for cause in claims + numbers])


def _claims(summary: Summary) -> dict[str, object]:
    model = {"id": summary.model.id, "disclosures": summary.model.disclosures}
    return {"model": model, "data_sha256": summary.data_sha256}


def _refuse(path: Path, option: str) -> None:
    raise KbenchError(f"{option}: its value, {path.name!r}, names a file here. Work from another folder.")
