"""A task's questions, generated or read from a file in DeepMind's format.

Transcripts run to tens of megabytes, so a question is kept without its own, and one is held at a time.
"""

import hashlib
import logging
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from kbench.core.documents import canonical_sha256
from kbench.core.errors import KbenchError
from kbench.core.files import file_sha256, sha256
from kbench.core.sources import source_path
from kbench.core.suite import Job
from kbench.core.tables import FORMATS, Row, TableFile, checked_text
from kbench.suites.mrcr import prompts
from kbench.suites.mrcr.generator import Generator, Group
from kbench.suites.mrcr.prompts import BYTES_PER_TOKEN, MARKER_LENGTH

MAX_ROWS = 100_000
_SLOW_TOKENS = 2**21
_SPREADSHEET_CELL = 32_767
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Question:
    """An item, less its transcript. The prompt is the transcript and then `ending`."""

    index: int  # In the task.
    place: str  # For messages.
    answer: str
    ending: str
    request: str  # The last request, or "" if the prompt ends otherwise.
    sha256: str  # Of the whole prompt.
    transcript_sha256: str
    origin: int  # The number of a generated transcript, or a row's offset in the file.
    size: int  # The prompt's bytes.
    tokens: int
    # What a file's optional columns say.
    view_ops: str | None = None
    context_len: int | None = None
    num_relevant: int | None = None


class Source:
    """Where a task's questions come from."""

    def __init__(self, job: Job) -> None:
        self.job, self.table = job, None
        if "source" in job.params:
            self.table = table_of(source_path(job.protocol, job.params["source"], job.data_dir))
        self._held = ("", "")

    def __iter__(self) -> Iterator[tuple[Question, str]]:
        """All the questions in the task's order, each with its transcript."""
        if self.job.params.get("tokens", [0])[-1] > _SLOW_TOKENS:
            log.info("%s %s.", "Reading" if self.table else "Generating", self.job.task)
        return _read(self.table) if self.table else (made[:2] for made in generate(Generator(self.job)))

    def digest(self, questions: Sequence[Question]) -> str:
        if self.table:
            return file_sha256(self.table.path)
        return canonical_sha256([[question.sha256, question.answer] for question in questions])

    def transcript(self, question: Question) -> str:
        """Made or read again, unless the question before shared it."""
        if self._held[0] != question.transcript_sha256:
            self._held = ("", "")
            if self.table:
                text = str(self.table.cells_at(question.origin).get("queries")).removesuffix(question.ending)
            else:
                text = Generator(self.job).transcript(question.origin).text
            if sha256(text.encode()) != question.transcript_sha256:
                what = f"{self.table.path}: {question.place}" if self.table else "the pool or the tokenizer"
                raise KbenchError(f"{self.job.task}: {what} changed while it was in use.")
            self._held = question.transcript_sha256, text
        return self._held[1]

    def release(self) -> None:
        self._held = ("", "")
        if self.table:
            self.table.release()


def generate(generator: Generator) -> Iterator[tuple[Question, str, Group, int]]:
    """Each question, with its transcript, its needles and the ordinal that it asks for."""
    job, index = generator.job, 0
    low, high = job.params["tokens"]
    for number in range(job.params["transcripts"]):
        transcript = generator.transcript(number)
        size, digest = len(encoded := transcript.text.encode()), hashlib.sha256(encoded)
        del encoded
        for group in transcript.groups:
            for ordinal in group.asked:
                request = prompts.last_request(group.marker, ordinal, group.triplet)
                ending = generator.style.ending(request)
                tokens = math.ceil(transcript.tokens + generator.measure([ending])[0])
                if not low <= tokens <= high:
                    cure = "Lower `groups`" if tokens > high else "Use shorter texts"
                    raise KbenchError(
                        f"{job.protocol.origin}: task {job.task}: a prompt comes to {tokens:,} tokens, "
                        f"outside {low:,} to {high:,}. {cure}, or widen `tokens`."
                    )
                whole = digest.copy()
                whole.update(ending.encode())
                texts = group.marker + group.texts[ordinal], ending, request
                digests, sizes = (
                    (whole.hexdigest(), digest.hexdigest()),
                    (size + len(ending.encode()), tokens),
                )
                question = Question(index, f"question {index}", *texts, *digests, number, *sizes)
                yield question, transcript.text, group, ordinal
                index += 1


def table_of(path: Path, required: Sequence[str] = ("queries", "answer")) -> TableFile:
    optional = ("view_ops", "context_len", "num_relevant") if "answer" in required else ()
    kind = FORMATS.get(path.suffix.lower(), "csv")
    return TableFile(path, required, optional, MAX_ROWS, format=kind, restore_line_ends=True)


def _read(table: TableFile) -> Iterator[tuple[Question, str]]:
    seen: set[str] = set()
    unasked = []
    for index, row in enumerate(table):
        try:
            question, transcript = _question(index, row)
            if question.transcript_sha256 not in seen or not question.request:
                prompts.messages_of(row.cells["queries"])
        except KbenchError as error:
            raise KbenchError(f"{table.path}: {row.place}: {error}") from None
        seen.add(question.transcript_sha256)
        unasked += [] if question.request else [row.place]
        yield question, transcript
    if unasked:
        message = "%s: %d prompts do not end with MRCR's last request, first in %s."
        log.warning(message, table.path, len(unasked), unasked[0])


def _question(index: int, row: Row) -> tuple[Question, str]:
    prompt, answer = (checked_text(row.cells[name], f"`{name}`") for name in ("queries", "answer"))
    if len(answer.strip()) <= MARKER_LENGTH:
        raise KbenchError(
            f"`answer` is {answer!r:.40}, not a marker of {MARKER_LENGTH} characters and then a text."
        )
    last = prompts.parse_last_request(prompt)
    if not last and len(prompt) == _SPREADSHEET_CELL:
        raise KbenchError(
            f"`queries` is cut at {_SPREADSHEET_CELL:,} characters, as a spreadsheet does. Use the original."
        )
    transcript, ending = (prompt[: last.start], prompt[last.start :]) if last else (prompt, "")
    digest = hashlib.sha256(encoded := transcript.encode())
    shared, size = digest.hexdigest(), len(encoded) + len(ending.encode())
    digest.update(ending.encode())
    length, needles = (_count(row.cells.get(name)) for name in ("context_len", "num_relevant"))
    question = Question(
        index,
        row.place,
        answer,
        ending,
        request=last.text if last else "",
        sha256=digest.hexdigest(),
        transcript_sha256=shared,
        origin=row.offset,
        size=size,
        tokens=length or math.ceil(size / BYTES_PER_TOKEN),
        view_ops=str(row.cells.get("view_ops") or ""),
        context_len=length,
        num_relevant=needles,
    )
    return question, transcript


def _count(cell: object) -> int | None:
    """A whole number, also as a spreadsheet shows it: 8053.0 or 8,053. No score depends on one."""
    match = re.fullmatch(r"(\d{1,12}|\d{1,3}(?:[,.'\s]\d{3}){1,3})(?:[.,]0{1,2})?", str(cell).strip())
    return int(re.sub(r"\D", "", match[1])) if match else None
