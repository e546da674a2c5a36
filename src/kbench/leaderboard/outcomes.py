"""An entry's outcomes file. It comes from a stranger, so its size is checked before it is unpacked."""

from collections.abc import Mapping
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from kbench.core.errors import KbenchError
from kbench.core.intervals import Outcomes
from kbench.runs.finished import FinishedRun
from kbench.runs.mismatches import Key
from kbench.runs.scoring import OUTCOMES, encode, parse_outcomes, read_table

MAX_ROWS = 5_000_000
MAX_UNPACKED_BYTES = 64 * 2**20
MAX_UNITS = 500_000  # Summed over the distinct sizes, since each size draws resamples of its own.


def pack(run: FinishedRun) -> bytes:
    tables = [read_table(run.folder.outcomes_file(task)) for task in run.summary.tasks]
    return encode(pa.concat_tables(tables).unify_dictionaries().combine_chunks(), level=15)


def unpack(content: bytes, origin: Path) -> Mapping[Key, Outcomes]:
    try:
        file = pq.ParquetFile(pa.BufferReader(content), thrift_container_size_limit=10_000)
        _check_size(file, origin)
        table = file.read(use_threads=False)
    except (OSError, ValueError, pa.ArrowException) as error:
        cause = str(error).removeprefix("Could not open Parquet input source '<Buffer>': ").strip()
        raise KbenchError(f"{origin}: not a readable Parquet file, perhaps cut short: {cause}") from None
    outcomes = parse_outcomes(table, origin)
    if (units := sum({len(found.units[0]) for found in outcomes.values()})) > MAX_UNITS:
        raise KbenchError(f"{origin}: {units:,} resampling units are past the limit of {MAX_UNITS:,}.")
    return outcomes


def _check_size(file: pq.ParquetFile, origin: Path) -> None:
    if not file.schema_arrow.equals(OUTCOMES):
        raise KbenchError(f"{origin}: not a table of outcomes with columns {', '.join(OUTCOMES.names)}.")
    groups = [file.metadata.row_group(i) for i in range(file.num_row_groups)]
    chunks = [group.column(i) for group in groups for i in range(group.num_columns)]
    rows = max(file.metadata.num_rows, sum(abs(chunk.num_values) for chunk in chunks) // len(OUTCOMES))
    if rows > MAX_ROWS:
        raise KbenchError(f"{origin}: {rows:,} rows are past the limit of {MAX_ROWS:,}.")
    if (size := sum(abs(chunk.total_uncompressed_size) for chunk in chunks)) > MAX_UNPACKED_BYTES:
        raise KbenchError(f"{origin}: unpacks to {size:,} bytes, past the limit of {MAX_UNPACKED_BYTES:,}.")
