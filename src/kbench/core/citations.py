"""What to cite for a result. Released protocols never change, so each suite keeps a references.bib."""

import re
from collections.abc import Iterable, Mapping, Sequence
from importlib import resources

from kbench.core.protocol import Protocol

KBENCH = """@misc{kbench,
  author = {{The kbench developers}},
  title = {{kbench}: Benchmarks of memory and in-context recall under frozen protocols},
  year = {2026},
  howpublished = {Software},
}"""


def references(package: str) -> dict[str, str]:
    """The entries of a package's references.bib, by key."""
    text = (resources.files(package) / "references.bib").read_text(encoding="utf-8")
    return {match[1]: match[0] for match in re.finditer(r"^@\w+\{([^,]+),.*?^\}", text, re.M | re.S)}


def sources_of(protocol: Protocol, tasks: Iterable[str]) -> list[Mapping[str, str]]:
    """The data files that these tasks name."""
    named = {value for task in tasks for value in protocol.tasks[task].values() if isinstance(value, str)}
    return [source for name, source in protocol.sources.items() if name in named]


def data_keys(protocol: Protocol, tasks: Iterable[str], by_sha256: Mapping[str, str]) -> list[str]:
    """The keys to cite for the tasks' data. A file is known by its digest, since a variant may rename it."""
    digests = (source.get("sha256", "") for source in sources_of(protocol, tasks))
    return [by_sha256[digest] for digest in digests if digest in by_sha256]


def bibliography(protocol: Protocol, tasks: Sequence[str], entries: Iterable[str]) -> str:
    """A .bib file. The protocol's credits lead it as comments: they state licences, and cover users' data."""
    credits = (part.get("credit") for part in (protocol.document, *sources_of(protocol, tasks)))
    notes = [f"{protocol.id}, SHA-256 {protocol.sha256}", *dict.fromkeys(filter(None, credits))]
    # BibTeX knows no comments: an @ starts an entry wherever it stands.
    comments = "\n".join("% " + " ".join(note.replace("@", " at ").split()) for note in notes)
    return "\n\n".join([comments, *dict.fromkeys(entries), KBENCH]) + "\n"
