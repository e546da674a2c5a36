"""How far an entry can be trusted, and the command that gives its numbers."""

import re
from enum import StrEnum
from pathlib import Path

from kbench.core import shipped
from kbench.core.protocol import Protocol
from kbench.core.summary import Summary
from kbench.leaderboard.eligibility import complete_tracks
from kbench.leaderboard.entry import Entry
from kbench.runs.runner import Request
from kbench.suites.base import suite_of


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
    # A number or a bare word cannot name code, or a file that the reader lacks.
    plain = all(
        isinstance(value, int | float | None) or (isinstance(value, str) and re.fullmatch(r"[\w+-]*", value))
        for option in model.options.values()
        for value in (option if isinstance(option, list) else [option])
    )
    builtin = suite_of(protocol).models.get(model.spec) if model.kind == "builtin" else None
    rerunnable = builtin is not None and getattr(builtin, "reproducible", True)
    return Trust.REPRODUCIBLE if rerunnable and plain else Trust.SELF_REPORTED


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
