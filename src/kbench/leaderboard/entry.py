"""An entry: entry.json, and unless it was published elsewhere, the outcomes behind its numbers."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from kbench.core.documents import (
    DIGEST,
    NAME,
    canonical_sha256,
    check_format,
    check_schema,
    read_json,
    record,
)
from kbench.core.errors import KbenchError
from kbench.core.summary import AuditVerdict, Summary, parse_summary

FORMAT_VERSION = 1
ENTRY, OUTCOMES = "entry.json", "outcomes.parquet"
TABLES, PROTOCOL = "README.md", "protocol.json"  # Beside a protocol's entries.
MAX_BYTES = 999_999  # Both files together.
MAX_NOTES = 2000

_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)  # No file name on Windows.
_LINE = {"type": "string", "maxLength": 200}
_COMMON = {
    "format_version": {"const": FORMAT_VERSION},
    "kind": {"enum": ["run", "published"]},
    "submitted": {
        "type": "string",
        "pattern": r"^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ$",
        "description": "a time in UTC, like 2026-01-31T12:00:00Z",
    },
    "summary": {"type": "object"},
}
_OPTIONAL = {
    "who": _LINE,
    "notes": {"type": "string", "maxLength": MAX_NOTES},
    "disclosures": {
        "type": "object",
        "maxProperties": 30,
        "propertyNames": NAME,
        "additionalProperties": {"type": ["string", "number", "boolean"], "maxLength": 200},
    },
}
_AUDIT = record(
    {
        "passed": {"type": "boolean"},
        "fresh_seed": {"type": ["integer", "null"]},
        "checks": {"type": "integer", "minimum": 0},
        "failed": {"type": "array", "items": _LINE},
    }
)
_URL = {"type": "string", "pattern": r"^https?://[\w.~:/?#@!$&*+,;=%-]{1,500}$(?!\n)", "description": "a URL"}
_CITATION = record({"text": {"type": "string", "minLength": 1, "maxLength": MAX_NOTES}}, {"url": _URL})
_RUN = record({**_COMMON, "outcomes_sha256": DIGEST, "seal": DIGEST}, {**_OPTIONAL, "audit": _AUDIT})
_PUBLISHED = record({**_COMMON, "citation": _CITATION}, _OPTIONAL)


@dataclass(frozen=True)
class Entry:
    folder: Path
    summary: Summary
    submitted: str
    who: str = ""
    notes: str = ""
    disclosures: Mapping[str, Any] = field(default_factory=dict)  # The submitter's. They divide nothing.
    audit: AuditVerdict | None = None
    citation: Mapping[str, str] | None = None
    outcomes_sha256: str | None = None

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def file(self) -> Path:
        return self.folder / ENTRY

    @property
    def published(self) -> bool:
        return self.citation is not None

    @property
    def seniority(self) -> tuple[bool, str, str]:
        """Sorts published entries first, and then the oldest."""
        return not self.published, self.submitted, self.name


def check_name(name: str) -> None:
    if not re.search(NAME["pattern"], name):
        raise KbenchError(f"{name!r:.120} cannot name an entry. Use {NAME['description']}.")
    if _DEVICE.match(name) or name.casefold() in (TABLES.casefold(), PROTOCOL):
        raise KbenchError(f"{name!r} cannot name an entry: it is reserved. Choose another.")


def run_document(entry: Entry) -> dict[str, Any]:
    """The entry.json of a run."""
    document: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "kind": "run",
        "submitted": entry.submitted,
        "who": entry.who,
        "notes": entry.notes,
        "disclosures": dict(entry.disclosures),
        **({"audit": {**asdict(entry.audit), "failed": [*entry.audit.failed]}} if entry.audit else {}),
        "outcomes_sha256": entry.outcomes_sha256,
    }
    summary = entry.summary.to_json()
    return {**document, "seal": seal_of({**document, "summary": summary}), "summary": summary}


def seal_of(document: Mapping[str, Any]) -> str:
    """A digest of the parts that only `submit` writes. It shows a stray edit, not a forgery."""
    parts = [document.get(key) for key in ("summary", "audit", "outcomes_sha256")]
    # RFC 8785 has no integers past 2⁵³, but a model's seed may be one.
    return canonical_sha256(json.loads(json.dumps(parts), parse_int=float))


def read_document(folder: Path) -> dict[str, Any]:
    if (path := folder / ENTRY).is_symlink():
        raise KbenchError(f"{path}: a link. An entry holds plain files.")
    return read_json(path, MAX_BYTES)


def parse_entry(document: Any, folder: Path) -> Entry:
    path = folder / ENTRY
    check_format(document, FORMAT_VERSION, path)
    published = isinstance(document, dict) and document.get("kind") == "published"
    check_schema(document, _PUBLISHED if published else _RUN, path)
    audit = document.get("audit")
    return Entry(
        folder,
        parse_summary(document["summary"], f"{path}: summary"),
        document["submitted"],
        document.get("who", ""),
        document.get("notes", ""),
        document.get("disclosures", {}),
        AuditVerdict(**{**audit, "failed": tuple(audit["failed"])}) if audit else None,
        document.get("citation"),
        document.get("outcomes_sha256"),
    )


def read_entry(folder: Path) -> Entry:
    return parse_entry(read_document(folder), folder)
