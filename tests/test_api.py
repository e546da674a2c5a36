import inspect
import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from matplotlib.figure import Figure

import kbench
from kbench.cli import main
from kbench.pages.report import Report

QUIET = {"workers": 1, "progress": False}


@pytest.fixture(scope="module")
def runs(small, tmp_path_factory):
    root = tmp_path_factory.mktemp("api")
    window = kbench.run(small, "window", options={"bits": 128}, output=root / "window", **QUIET)
    return window, kbench.run(small, "exact", output=root / "exact", **QUIET)


@pytest.mark.parametrize("verb", [name for name in kbench.__all__ if name in main.commands])
def test_the_keywords_are_the_flags(verb):
    flags = {parameter.name for parameter in main.commands[verb].params}
    keywords = set(inspect.signature(getattr(kbench, verb)).parameters)
    assert flags - {"as_json", "every_row", "no_cache"} == keywords - {"progress", "on_file"}


def test_run_gives_a_dict_that_knows_its_folder(small, summary_of):
    summary = kbench.run(small, "constant", tasks="N2*", **QUIET)
    assert summary == json.loads(json.dumps(summary)) == summary_of(summary.folder)
    assert type(stored := pickle.loads(pickle.dumps(summary))) is dict and stored == summary
    assert kbench.run(small, "constant", dry_run=True).items == 400


def test_a_folder_its_summary_and_its_entry_load_alike(runs):
    entry = kbench.submit(runs[0], name="window", reference="boards", workers=1).folder
    run = kbench.load(runs[0])
    assert run.metrics.column_names == ["task", "name", "value", "low", "high", "n"]
    assert run.metrics["value"].to_pylist() == [metric["value"] for metric in runs[0]["metrics"]]
    rows = run.outcomes("N8_L4_V16").to_pylist()
    acc9 = [row["value"] for row in rows if row["metric"] == "acc9"]
    assert sum(acc9) / 200 == pytest.approx(run.summary.by_key["N8_L4_V16", "acc9"].value)
    for path in (runs[0].folder / "summary.json", entry, str(entry / "entry.json")):
        other = kbench.load(path)
        assert other.metrics.equals(run.metrics) and other.headlines == run.headlines
        assert other.outcomes("N8_L4_V16").to_pylist() == rows
    assert kbench.compare(runs[0], reference="boards").passed
    assert kbench.compare(runs[1], reference="boards").passed is None
    assert kbench.compare(runs[1], reference="boards", against=entry).passed is False


def test_a_lone_summary_has_its_metrics_and_says_what_it_lacks(runs, root):
    alone = kbench.load(shutil.copy(runs[0].folder / "summary.json", "summary.json"))
    assert alone.metrics.equals(kbench.load(runs[0]).metrics)
    with pytest.raises(kbench.KbenchError, match="has no outcomes"):
        alone.outcomes("N8_L4_V16")
    entry = json.loads((root / "reference/keyed-v1/exact/entry.json").read_text(encoding="utf-8"))
    Path("released.json").write_text(json.dumps(entry["summary"]), encoding="utf-8")
    assert kbench.load("released.json").headlines["items", "recall_capacity"].text == "≥ 1,024"


def test_checks_give_their_verdicts_as_tables(runs):
    copy = Path(shutil.copytree(runs[0].folder, "copy"))
    assert kbench.verify(copy, workers=1).passed
    audit = kbench.audit(copy, seed=3, progress=False)
    assert audit.passed and set(audit.table["passed"].to_pylist()) == {True}
    (copy / "environment.json").write_text("{}", encoding="utf-8")
    verification = kbench.verify(copy, workers=1)
    assert not verification.passed and "environment.json" in verification._repr_html_()
    with pytest.raises(kbench.CheckFailed, match="does not match SHA256SUMS"):
        kbench.submit(copy, name="broken", reference="boards", workers=1)
    last = kbench.diff(*runs).table.to_pylist()[-1]
    assert last["low"] < last["difference"] == pytest.approx(last["b"] - last["a"]) and last["better"] == "b"


def test_figures_are_matplotlib_objects_and_nothing_is_written_unasked(runs):
    report = kbench.report(runs)
    figure = report.figures()["over-n"]
    assert isinstance(figure, Figure) and not list(Path().iterdir())
    assert [text.get_text() for text in figure.legends[0].texts] == ["window(bits=128)", "exact"]
    figure.savefig("figure.pdf")
    assert b"/Type3" not in Path("figure.pdf").read_bytes()
    assert "Recall capacity" in report._repr_html_()


def test_a_users_text_stays_text_in_a_notebook(small, memory_file):
    summary = kbench.run(small, memory_file(), options={"note": "<script>"}, tasks="N2*", **QUIET)
    assert "&lt;script&gt;" in summary._repr_html_() and "<script>" not in summary._repr_html_()


def test_a_sweep_takes_lists_of_values_and_its_runs_go_to_other_verbs(small, monkeypatch):
    monkeypatch.setattr(Report, "write", lambda *_: None)
    swept = kbench.sweep(small, "bloom", options={"bits": range(8, 17, 8), "hashes": 1}, tasks="N8*", **QUIET)
    assert {(row["bits"], row["task"]) for row in swept.table.to_pylist()} == {
        (8, "N8_L4_V16"),
        (16, "N8_L4_V16"),
    }
    assert kbench.diff(*swept.runs).paired[0].better == "B"


def test_export_returns_its_files(small):
    files = kbench.export(small, output="data", tasks="N2*", splits="test")
    assert set(files) == {path for path in Path("data").rglob("*") if path.is_file()}


def test_the_main_job_loads_no_plotting_or_statistics_library(small):
    script = "import sys, kbench.cli\ntry: kbench.cli.main(sys.argv[1:])\nfinally: print(*sys.modules)"
    command = [sys.executable, "-c", script, "run", "--protocol", small, "--workers", "1"]
    loaded = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert "capacity" in loaded and not {"matplotlib", "scipy", "jinja2", "pandas"} & set(loaded)


@pytest.mark.slow
def test_the_manuals_example_runs(root):
    example = (root / "docs/python.md").read_text(encoding="utf-8").split("```")[1].removeprefix("python")
    exec(example.replace('tasks="items"', 'tasks="items", limit=200, workers=1'), {})
    assert Path("over-n.pdf").read_bytes().startswith(b"%PDF")
