"""Every release's studies open and resume with their released numbers."""

import json
import shutil
from pathlib import Path

import pytest

import kbench

STORED = Path(__file__).parents[1] / "stored"
STUDIES_WITH_ENTRIES = ("0.2.0/sweep-skills", "0.2.0/sweep-arch")


@pytest.fixture
def study(request):
    folder = STORED / request.param
    shutil.copytree(folder.parent / "inputs", Path.cwd(), dirs_exist_ok=True)
    return folder


def numbers(metrics):
    return {(row["task"], row["name"]): (row["value"], *row["interval"]) for row in metrics}


def released(study):
    [group] = json.loads((study / "sweep.json").read_text(encoding="utf-8"))["groups"]
    return group


@pytest.mark.parametrize("study", STUDIES_WITH_ENTRIES, indirect=True)
def test_a_group_has_its_released_numbers_and_pairs_with_its_entry(study, cli):
    [file] = (study / "groups").iterdir()
    [entry] = study.parent.glob(f"reference/*/{file.name.removesuffix('.group.json')}")
    rows = [{**row, "interval": (row["low"], row["high"])} for row in kbench.load(file).table.to_pylist()]
    assert numbers(rows) == numbers(released(study)["metrics"])
    assert {
        row["difference"] for row in json.loads(cli("diff", file, entry, "--json").stdout)["metrics"]
    } == {0}


@pytest.mark.real
@pytest.mark.parametrize("study", ["c3e9322/sweep-gdn2", *STUDIES_WITH_ENTRIES], indirect=True)
def test_a_study_resumes_with_every_training_done(study, cli):
    def weights():
        files = Path("sweep").rglob("*.safetensors")
        return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in files}

    shutil.copytree(study, "sweep")
    before, stored = weights(), released(study)
    command = json.loads((study.parent / "commands.json").read_text(encoding="utf-8"))[study.name]
    flags = ["--output", "sweep", "--no-cache", "--workers", 1, "--json"]
    [group] = json.loads(cli(*command, *flags).stdout)["groups"]
    assert before and weights() == before
    assert (group["runs"], group["options"]) == (stored["runs"], stored["options"])
    assert numbers(group["metrics"]) == numbers(stored["metrics"])
