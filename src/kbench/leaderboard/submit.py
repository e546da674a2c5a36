"""From a finished run to an entry."""

import logging
import shutil
import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import pyarrow as pa

from kbench.core.display import Tabular
from kbench.core.documents import json_bytes
from kbench.core.errors import KbenchError
from kbench.core.files import PARTIAL, sha256, write_atomic
from kbench.core.protocol import Protocol
from kbench.core.redaction import redacted
from kbench.core.summary import Metric, Summary
from kbench.leaderboard.check import unpack
from kbench.leaderboard.entry import (
    ENTRY,
    MAX_BYTES,
    OUTCOMES,
    PROTOCOL,
    Entry,
    board_protocol,
    check_name,
    objections,
    parse_entry,
    run_document,
)
from kbench.leaderboard.reproduce import command_of
from kbench.leaderboard.scrubbing import public_details, public_json, public_model, public_text
from kbench.runs.finished import FinishedRun
from kbench.runs.folder import SUMMARY
from kbench.runs.scoring import encode, read_table

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Submission:
    name: str
    reference: Path
    who: str = ""
    notes: str = ""
    disclosures: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, repr=False)
class Submitted(Tabular):
    summary: Summary  # As it will be public.
    folder: Path | None  # The new entry's.
    model_card: str | None

    @property
    def caption(self) -> str:
        return self.summary.title + (f", entered as {self.folder}" if self.folder else "")

    def rows(self) -> list[dict[str, Any]]:
        return [metric.row() for metric in self.summary.metrics]


def check_submission(run: FinishedRun, submission: Submission | None) -> None:
    """Refuse all that can be refused before the run is verified, which takes time."""
    protocol = run.protocol
    if submission:
        check_name(name := submission.name)
        protocol = board_protocol(board := submission.reference / protocol.id) or protocol
        # Some file systems ignore case.
        if taken := [path for path in board.glob("*") if path.name.casefold() == name.casefold()]:
            raise KbenchError(f"The name {name!r} is taken by {taken[0]}. Choose another --name.")
    for cause in objections(run.summary, protocol):
        raise KbenchError(f"{run.folder.path / SUMMARY}: {cause}")


def public_summary(run: FinishedRun) -> Summary:
    summary = replace(run.summary, model=public_model(run.summary.model))
    provenance = {
        **{key: value for key, value in summary.provenance.items() if key != "protocol_file"},
        "command": command_of(summary, run.protocol),
        "model": public_json(summary.provenance.get("model", {})),
    }
    return replace(summary, provenance=provenance, details=public_details(summary.details))


def write_entry(run: FinishedRun, submission: Submission) -> Path:
    """Write the entry of a verified run, whole or not at all."""
    check_submission(run, submission)
    folder = submission.reference / run.protocol.id / submission.name
    packed = _packed(run)
    disclosures = redacted(dict(submission.disclosures))
    entry = Entry(
        folder,
        public_summary(run),
        datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        public_text(submission.who),
        public_text(submission.notes),
        {key: public_text(value) if isinstance(value, str) else value for key, value in disclosures.items()},
        run.audit,
        outcomes_sha256=sha256(packed),
    )
    document = run_document(entry)
    content = json_bytes(document)
    if (size := len(content) + len(packed)) > MAX_BYTES:
        raise KbenchError(
            f"The entry would take {size:,} bytes, past the limit of {MAX_BYTES:,}. Submit each track apart."
        )
    # What `check` would refuse must not be written.
    parse_entry(document, folder)
    unpack(packed, folder / OUTCOMES)
    files = {f"{folder.name}/{OUTCOMES}": packed, f"{folder.name}/{ENTRY}": content}
    if board_protocol(folder.parent) is None:
        files[PROTOCOL] = _public_protocol(run.protocol)
    _add_files(folder, files)
    if entry.summary.model != run.summary.model:
        log.info(
            "Paths and private text were cut. The entry's command: %s", entry.summary.provenance["command"]
        )
    return folder


def _add_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """Write the files, named from the entry's leaderboard, or else leave no trace."""
    board, new = folder.parent, [parent for parent in folder.parents if not parent.exists()]
    scratch = board / f".{uuid.uuid4().hex}{PARTIAL}"
    try:
        for name, content in files.items():
            write_atomic(scratch / name, content)
        (scratch / folder.name).rename(folder)
        if PROTOCOL in files:
            (scratch / PROTOCOL).replace(board / PROTOCOL)
    except OSError as error:
        raise KbenchError(f"{folder}: cannot write: {error.strerror}.") from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        for parent in new:
            with suppress(OSError):  # It holds the entry.
                parent.rmdir()


def _packed(run: FinishedRun) -> bytes:
    tables = [read_table(run.folder.outcomes_file(task)) for task in run.summary.tasks]
    return encode(pa.concat_tables(tables).unify_dictionaries().combine_chunks(), level=15)


def _public_protocol(protocol: Protocol) -> bytes:
    # Its hash is its identity, so it cannot be scrubbed as the rest is.
    for name, source in protocol.sources.items():
        for key in ("path", "url"):
            if key in source and public_text(source[key]) != source[key]:
                raise KbenchError(
                    f"{protocol.origin}: sources.{name}.{key} holds a private folder or a secret, which "
                    "would become public. Use a relative path and --data-dir, then freeze and run again."
                )
    return json_bytes(protocol.document)


def model_card(summary: Summary, protocol: Protocol, name: str | None = None) -> str:
    """The results as the `model-index` front matter of a Hugging Face model card."""
    import yaml

    def result(task: str) -> dict[str, Any]:
        dataset = {"type": protocol.id, "name": f"kbench {protocol.id} {task}", "config": task}
        return {
            "task": {"type": f"kbench-{protocol.document['suite']}"},
            "dataset": {**dataset, "split": "test", "revision": protocol.sha256},
            "metrics": [entry(metric) for metric in summary.metrics if metric.task == task],
        }

    def entry(metric: Metric) -> dict[str, Any]:
        ends = [round(end, 6) for end in metric.interval]
        args = {"interval_95": ends, "interval_method": metric.method, "n": metric.n}
        return {
            "type": metric.name,
            "value": round(metric.value, 6),
            "args": {**args, **summary.model.disclosures},
        }

    card = {"model-index": [{"name": name or summary.model.id, "results": [*map(result, summary.tasks)]}]}
    return f"---\n{yaml.safe_dump(card, sort_keys=False)}---"
