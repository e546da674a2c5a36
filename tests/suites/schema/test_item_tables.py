"""Items in a CSV or Parquet file run as those in JSON Lines do."""

import csv
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import kbench


@pytest.fixture
def rows(root):
    lines = (root / "examples/schema_items.jsonl").read_text(encoding="utf-8").splitlines()
    odd = {"context_options": ['He said "it\'s [a], b"', "He said\nno\\n"], "continuation": "12", "gold": 1}
    rows = [*map(json.loads, lines), odd]
    Path("items.jsonl").write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
    return rows


def save(rows, name="items.csv", listed=json.dumps, **dialect):
    with Path(name).open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file, **dialect)
        writer.writerow(["", "Context Options", "continuation", "gold", "answer"])
        writer.writerows(
            [i, listed(row["context_options"]), row["continuation"], float(row["gold"]), "x"]
            for i, row in enumerate(rows)
        )
    return name


@pytest.mark.parametrize("listed", [json.dumps, repr, lambda texts: str(np.array(texts))])
@pytest.mark.parametrize(("name", "delimiter"), [("items.csv", ","), ("items.CSV", ";"), ("items.tsv", "\t")])
def test_items_in_a_csv_file_simply_run(rows, listed, name, delimiter):
    got, expected = (
        kbench.run(save(rows, name, listed, delimiter=delimiter)),
        kbench.run("items.jsonl", output="a"),
    )
    assert (got["data_sha256"], got["metrics"]) == (expected["data_sha256"], expected["metrics"])


def test_items_in_a_parquet_file_simply_run(rows):
    pq.write_table(pa.Table.from_pylist(rows), "items.parquet")
    assert kbench.run("items.parquet")["data_sha256"] == kbench.run("items.jsonl", output="a")["data_sha256"]


def test_options_that_are_no_list_are_named_with_their_row(cli, rows):
    error = cli("run", "--protocol", save(rows, listed="|".join), status=2).stderr
    assert 'items.csv: row 2: context_options should be a list of strings, as in ["a", "b"]' in error


def test_a_table_of_neither_suite_is_told_both_sets_of_columns(cli):
    Path("other.csv").write_text("prompt,reply\na,b\n", encoding="utf-8")
    error = cli("run", "--protocol", "other.csv", status=2).stderr
    assert "It has: prompt, reply." in error and "MRCR's need queries and answer" in error
