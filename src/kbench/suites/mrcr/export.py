"""Writing a task as a CSV file in DeepMind's format."""

import logging
import math
import shutil
from pathlib import Path
from typing import BinaryIO

from kbench.core.files import file_sha256, replacing
from kbench.core.suite import Job
from kbench.suites.mrcr import items
from kbench.suites.mrcr.generator import Generator
from kbench.suites.mrcr.prompts import BYTES_PER_TOKEN

COLUMNS = (
    "queries",
    "answer",
    "context_len",
    "answer_token_count",
    "view_ops",
    "num_relevant",
    "answer_context_position",
    "index_positions_of_seeds",
    "relevant_context_positions",
)
log = logging.getLogger(__name__)


def export(job: Job, output: Path) -> Path:
    """A task that comes from a file is that file, in its own format."""
    source = items.Source(job)
    target = output / f"{job.task}.{source.table.format if source.table else 'csv'}"
    with replacing(target) as scratch:
        if source.table:
            shutil.copyfile(source.table.path, scratch)
            digest = file_sha256(scratch)
        else:
            with scratch.open("wb") as file:
                digest = source.digest(_write(job, file))
        job.check_digest(digest, job.params.get("data_sha256"))
    return target


def _write(job: Job, file: BinaryIO) -> list[items.Question]:
    rows = math.prod(job.params[key] for key in ("transcripts", "groups", "questions"))
    log.info(
        "Writing %s: up to %s MB.", job.task, f"{rows * job.params['tokens'][1] * BYTES_PER_TOKEN / 1e6:,.0f}"
    )
    generator, questions = Generator(job), []
    file.write(f"{','.join(COLUMNS)}\n".encode())
    held, escaped = "", b""
    for question, transcript, group, ordinal in items.generate(generator):
        if transcript is not held:  # Escaped once for all its questions.
            held, escaped = transcript, _escaped(transcript)
        lengths = generator.measure(group.texts)
        spans = [(int(end) - math.ceil(n), int(end)) for end, n in zip(group.ends, lengths, strict=True)]
        cells = (question.answer, question.tokens, math.ceil(lengths[ordinal]), question.ending)
        places = (len(group.texts), spans[ordinal], list(group.turns), spans)
        rest = (b"%d" % c if isinstance(c, int) else b'"%s"' % _escaped(str(c)) for c in (*cells, *places))
        file.writelines([b'"', escaped, _escaped(question.ending), b'",', b",".join(rest), b"\n"])
        questions.append(question)
    return questions


def _escaped(text: str) -> bytes:
    return text.encode().replace(b'"', b'""')
