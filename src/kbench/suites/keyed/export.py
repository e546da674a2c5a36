"""Writing the data set: one Parquet file a chunk, and a card that `datasets` reads."""

import json
import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any

import loky
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from kbench.core.columns import to_arrow
from kbench.core.errors import KbenchError
from kbench.core.files import PARTIAL, replacing, write_atomic
from kbench.core.protocol import Protocol
from kbench.core.suite import Job
from kbench.suites.keyed import dataset, items
from kbench.suites.keyed.dataset import Stored
from kbench.suites.keyed.items import Field, Samples, fields
from kbench.suites.keyed.protocol import SPLITS, Chunk, Shape, chunks, pins

FORMAT_VERSION = 1
_STAMP = b"kbench"
_GROUP_VALUES = 2**21  # Parquet's writer takes tens of bytes for each value of a row group.
_THREAD_BYTES = 768 * 2**20  # For the chunks that all threads hold at once.
_MAX_THREADS = 4
log = logging.getLogger(__name__)


def export(jobs: Sequence[Job], output: Path) -> Iterator[Path]:
    protocol = jobs[0].protocol
    _check_owner(output, protocol)
    work = [(job, chunk, path) for job in jobs for chunk, path in _files(job, output).items()]
    kept = {path for job, chunk, path in work if _is_written(job, chunk, path)}
    if kept:
        log.info("%d of %d files are already written.", len(kept), len(work))
    for task in dict.fromkeys(job.task for job in jobs):
        for leftover in (output / task).glob(f".*{PARTIAL}"):
            leftover.unlink(missing_ok=True)

    def finish(job: Job, chunk: Chunk, path: Path) -> Path:
        if path not in kept:
            # Resuming into the folder that KBENCH_DATA names must not look there for what it lacks.
            own = job.data_dir and job.data_dir.resolve() == output.resolve()
            _write(path, chunk, *(dataset.drawn(job, chunk) if own else dataset.load(job, chunk)))
        return path

    # NumPy and Arrow release the GIL, and threads end with the process when it is killed.
    largest = max(
        c.size * 2 * sum(f.values for f in items.fields(c.shape, c.split).values()) for _, c, _ in work
    )
    pool = ThreadPoolExecutor(max(1, min(_MAX_THREADS, loky.cpu_count(), _THREAD_BYTES // largest)))
    try:
        yield from pool.map(finish, *zip(*work, strict=True))
    finally:
        pool.shutdown(cancel_futures=True)
    yield _write_card(output, protocol)


def _files(job: Job, output: Path) -> dict[Chunk, Path]:
    whole = chunks(job)
    paths = {c: output / job.task / dataset.file_name(job.split, c.index, len(whole)) for c in whole}
    for _, _, path in dataset.Stored.of(job, output).present():
        if path not in paths.values():
            raise _foreign(path, job)
    return paths


def _is_written(job: Job, chunk: Chunk, path: Path) -> bool:
    """A file is whole or absent, so its footer is enough. Anyone else's file is never replaced."""
    if not path.exists():
        return False
    try:
        with dataset.opened(path) as file:
            stamp = (file.metadata.metadata or {}).get(_STAMP, b"")
    except KbenchError as error:
        raise KbenchError(f"{error} Delete it to have it written again.") from None
    pinned = pins(job)
    if stamp != _stamp(chunk, pinned[chunk.index] if pinned else dataset.drawn(job, chunk)[1]):
        raise _foreign(path, job)
    return True


def _foreign(path: Path, job: Job) -> KbenchError:
    return KbenchError(f"{path} is not from an export of {job.protocol.id}. Choose another --output.")


def _stamp(chunk: Chunk, digest: str) -> bytes:
    return json.dumps({"format_version": FORMAT_VERSION, **asdict(chunk), "sha256": digest}).encode()


def _write(path: Path, chunk: Chunk, samples: Samples, digest: str) -> None:
    table = pa.table({name: _nested(array) for name, array in samples.fields().items()})
    rows = max(1, _GROUP_VALUES // sum(array[0].size for array in samples.fields().values()))
    with (
        replacing(path) as scratch,
        pq.ParquetWriter(scratch, table.schema, compression="zstd", write_statistics=False) as writer,
    ):
        for start in range(0, len(table), rows):
            writer.write_table(table.slice(start, rows))
        # In the footer and not the schema, where it would follow the rows into a reader's own files.
        writer.add_key_value_metadata({_STAMP: _stamp(chunk, digest)})


def _nested(array: np.ndarray) -> pa.Array:
    column = to_arrow(array.reshape(-1))
    for width in reversed(array.shape[1:]):
        column = pa.FixedSizeListArray.from_arrays(column, width)
    return column


CARD = "README.md"
_CARD_TEXT = """---
{front_matter}---

# Keyed Recognition Memory: {protocol}

{mark}

A sample stores N sequences of L tokens under N keys, and then asks about one key. Tokens run from 0 to
{last_token}, and keys from 0 to {last_key}. The benchmark is irodkin's (MIT;
`irodkin/recognition-memory-keyed` on the Hugging Face Hub). Each task is a configuration:

```python
datasets.load_dataset("path/to/this/folder", {example})
```

| Column | Type | Content |
|---|---|---|
| `keys` | uint16[N] | Distinct keys, oldest first |
| `sequences` | uint8[N][L] | Their sequences, also distinct |
| `query` | uint16 | The place of the pair that is asked for |
| `candidates` | uint8[8][L] | Wrong answers: 4 edits of the truth, min(4, N−1) other keys', then fresh ones |
| `num_changed` | uint16[8] | How many tokens of each candidate differ from the truth |

The train files lack the last two, which `datasets` gives as None.
Show a model one candidate at a time: the truth is the centre of its edits.

| Task | N | L | Rows |
|---|---|---|---|
{rows}
"""


def _check_owner(output: Path, protocol: Protocol) -> None:
    path = output / CARD
    if path.exists() and not (path.is_file() and _mark(protocol).encode() in path.read_bytes()):
        raise KbenchError(f"{path} is not the card of an export of this protocol. Choose another --output.")


def _write_card(output: Path, protocol: Protocol) -> Path:
    """Lists every whole split in the folder, so that several exports add up."""
    configs, features, rows, sizes = [], [], [], protocol.settings["sizes"]
    held = {task: splits for task in protocol.tasks if (splits := _whole_splits(output, protocol, task))}
    for task, splits in held.items():
        files = [{"split": split, "path": f"{task}/{split}-*.parquet"} for split in splits]
        configs.append({"config_name": task, "data_files": files})
        # Without this, `datasets` takes train's columns for all splits, and refuses the others.
        columns = fields(Shape.of(protocol, task), "test")
        described = [{"name": name, **_feature(field, field.dimensions)} for name, field in columns.items()]
        features.append({"config_name": task, "features": described})
        params, counts = protocol.tasks[task], ", ".join(f"{sizes[split]:,} {split}" for split in splits)
        rows.append(f"| `{task}` | {params['n_items']} | {params['length']} | {counts} |")
    title = f"Keyed Recognition Memory ({protocol.id})"
    front_matter = {"license": "mit", "pretty_name": title, "configs": configs, "dataset_info": features}
    text = _CARD_TEXT.format(
        front_matter=yaml.safe_dump(front_matter, sort_keys=False),
        protocol=protocol.id,
        mark=_mark(protocol),
        last_token=protocol.settings["vocabulary"] - 1,
        last_key=protocol.settings["key_space"] - 1,
        example=json.dumps(next(iter(held))),
        rows="\n".join(rows),
    )
    write_atomic(output / CARD, text)
    return output / CARD


def _feature(field: Field, dimensions: tuple[int, ...]) -> dict[str, Any]:
    if not dimensions:
        return {"dtype": field.dtype.__name__}
    return {"list": _feature(field, dimensions[1:]), "length": dimensions[0]}


def _mark(protocol: Protocol) -> str:
    return f"Written by `kbench export` from the protocol with SHA-256 `{protocol.sha256}`."


def _whole_splits(output: Path, protocol: Protocol, task: str) -> list[str]:
    jobs = (Job(protocol, task, protocol.seed, split) for split in SPLITS)
    return [job.split for job in jobs if len(Stored.of(job, output).present()) == len(chunks(job))]
