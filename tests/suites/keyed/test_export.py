import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import kbench
from kbench.suites.keyed import Task

TEST = Path("data/N8_L4_V16/test-00000-of-00001.parquet")


@pytest.fixture
def exported(cli, small):
    cli("export", "--protocol", small, "--output", "data")


@pytest.fixture
def run(cli, small):
    return lambda *flags, **more: cli(
        "run", "--protocol", small, "--workers", 1, "--data-dir", "data", *flags, **more
    )


def edit(change):
    rows = pq.read_table(TEST).to_pylist()
    change(rows[7])
    pq.write_table(pa.Table.from_pylist(rows), TEST)


def test_the_layout_and_types(exported):
    splits = sorted(path.name for path in TEST.parent.iterdir())
    assert splits == [f"{split}-00000-of-00001.parquet" for split in ("test", "train", "validation")]
    sequences = pa.list_(pa.list_(pa.uint8(), 4), 8)
    eight = pa.list_(pa.uint16(), 8)
    assert pq.read_schema(TEST).types == [eight, sequences, pa.uint16(), sequences, eight]
    assert pq.read_schema(TEST.with_name(splits[1])).names == ["keys", "sequences", "query"]
    assert pq.read_metadata(TEST).row_group(0).column(0).compression == "ZSTD"


def test_files_give_the_scores_of_drawn_samples(exported, run, cli, small, summary_of):
    table = pa.Table.from_pylist(pq.read_table(TEST).to_pylist())  # Plain lists of int64.
    TEST.unlink()
    pq.write_table(table[:70], TEST.with_name("test-00000-of-00002.parquet"), row_group_size=16)
    pq.write_table(table[70:], TEST.with_name("test-00001-of-00002.parquet"))
    assert run("--output", "read").stderr.count("matches the protocol's digest") == 3
    drawn = kbench.run(small, workers=1)
    assert all(summary_of("read")[key] == drawn[key] for key in ("metrics", "data_sha256", "details"))
    cli("verify", "read", "--data-dir", "data")


def test_training_reads_the_files_too(exported, small):
    drawn, read = (Task.load(small, "N8_L4_V16", folder).batches(10, 0) for folder in (None, "data"))
    assert (drawn[0].negatives == read[0].negatives).all()
    TEST.with_name("train-00000-of-00001.parquet").unlink()
    with pytest.raises(kbench.KbenchError, match="no train-00000"):
        Task.load(small, "N8_L4_V16", "data").batches(10, 0)[0]


@pytest.mark.parametrize(
    "change, cause",
    [
        (lambda row: row.update(keys=[1] * 8), "a key is stored twice"),
        (lambda row: row.update(query=8), "8 is not from 0 to 7"),
        (lambda row: row.update(query=None), "a value is missing"),
        (lambda row: row["sequences"][0].__setitem__(0, 256), "256 is not from 0 to 15"),
        (lambda row: row["sequences"][3].pop(), "a list has 3 entries, where 4 are expected"),
        (lambda row: row["num_changed"].__setitem__(0, 0), "num_changed does not count"),
    ],
)
def test_a_broken_invariant_is_named_with_its_row(exported, run, change, cause):
    edit(change)
    message = run(status=2).stderr
    assert str(TEST) in message and "row 7" in message and cause in message


def test_other_samples_are_refused_until_a_variant_pins_them(exported, run, cli, small):
    edit(lambda row: row["keys"].reverse())
    assert "does not match the protocol's" in run(status=2).stderr
    cli("protocol", "freeze", small, "--output", "own.json", "--set", "name=own", "--data-dir", "data")
    cli("run", "--protocol", "own.json", "--data-dir", "data", "--workers", 2)


def test_a_cut_or_missing_file_is_never_replaced_by_drawn_samples(exported, run):
    TEST.write_bytes(TEST.read_bytes()[:500])
    assert f"{TEST}: not a readable Parquet file" in run(status=2).stderr
    shutil.rmtree(TEST.parent)
    assert "holds part of the keyed data set" in run(status=2).stderr


def test_a_folder_of_other_suites_data_is_passed_over_with_a_word(run):
    Path("data/banking77").mkdir(parents=True)
    assert "holds no keyed data set" in run().stderr


def test_an_export_never_overwrites_anothers_files(exported, cli, small, files_of):
    edit(lambda row: None)
    before = files_of("data")
    assert "not from an export" in cli("export", "--protocol", small, "--output", "data", status=2).stderr
    assert "README.md" in cli("export", "--protocol", "keyed-v1", "--output", "data", status=2).stderr
    assert files_of("data") == before


@pytest.mark.slow
def test_a_killed_export_resumes(cli, files_of):
    flags = ["export", "--protocol", "keyed-v1", "--task", "N16_L8_V16", "--output"]
    with subprocess.Popen([sys.executable, "-m", "kbench", *flags, "cut"], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        time.sleep(0.02)
        process.kill()
    written = {path: path.stat().st_mtime_ns for path in Path("cut").glob("*/*.parquet")}
    assert 0 < len(written) < 12
    cli(*flags, "cut")
    cli(*flags, "whole")
    assert files_of("cut") == files_of("whole")
    assert all(path.stat().st_mtime_ns == when for path, when in written.items())


@pytest.mark.real
def test_datasets_opens_it(exported, small):
    import datasets

    loaded = datasets.load_dataset("data", "N8_L4_V16", cache_dir="cache")
    assert loaded.num_rows == json.loads(small.read_text(encoding="utf-8"))["settings"]["sizes"]
    assert loaded["test"][7] == pq.read_table(TEST).to_pylist()[7]
    assert loaded["train"][0]["candidates"] is None and len(loaded["train"][0]["keys"]) == 8
