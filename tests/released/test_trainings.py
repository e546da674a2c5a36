"""What c3e9322 trained opens and scores as it did. It is trained again only if its training changed."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import kbench

STORED = Path(__file__).parents[1] / "stored/c3e9322"
COMMANDS = json.loads((STORED / "commands.json").read_text(encoding="utf-8"))
IN_TORCH = ("gla", "gdn2", "mixer", "stages")
RUNS = (*IN_TORCH, "prepared", "borrowing")
# gla has another gate now, and the trainer has mends that a user's mixer may need.
OUTDATED = ("gla", "mixer")
CURRENT = [name for name in RUNS if name not in OUTDATED]


def each(*names):
    cases = [pytest.param(name, marks=[pytest.mark.real] * (name in IN_TORCH)) for name in names]
    return pytest.mark.parametrize("name", cases)


@pytest.fixture(autouse=True)
def _own_inputs(_inputs, monkeypatch):
    shutil.copytree(STORED / "inputs", Path.cwd(), dirs_exist_ok=True)
    monkeypatch.syspath_prepend(Path("lib").resolve())


def scores(run):
    """[samples, candidates], task after task."""
    tables = map(pq.read_table, sorted(Path(run).glob("outputs/*/*.parquet")))
    return np.vstack([np.column_stack([table[f"score_{i}"] for i in range(9)]) for table in tables])


def values(metrics):
    return {(row["task"], row["name"]): row["value"] for row in metrics}


def weights(folder):
    return {p: (p.stat().st_mtime_ns, p.read_bytes()) for p in Path(folder).rglob("weights/*.safetensors")}


def stages(summary):
    """A stage that was trained again would have taken another time."""
    return [(stage["name"], stage["sha256"], stage["seconds"]) for stage in summary["training"]["stages"]]


@each(*CURRENT)
def test_a_finished_training_is_left_as_it_is(name, cli, summary_of):
    before = weights(shutil.copytree(STORED / "runs" / name, "run"))
    assert "Nothing is left" in cli(*COMMANDS[name], "--output", "run", "--no-cache").stderr
    assert weights("run") == before
    assert summary_of("run") == summary_of(STORED / "runs" / name)


@each(*CURRENT)
def test_a_run_stopped_after_its_training_only_scores(name, cli, summary_of):
    later = shutil.ignore_patterns("summary.json", "SHA256SUMS", "outputs", "outcomes")
    shutil.copytree(stored := STORED / "runs" / name, "run", ignore=later)
    cli(*COMMANDS[name], "--output", "run", "--no-cache", "--workers", 1)
    assert stages(summary_of("run")) == stages(summary_of(stored))
    assert scores("run") == pytest.approx(scores(stored), abs=1e-3)
    assert not Path("asked.txt").exists()


@each(*RUNS)
def test_stored_weights_give_the_released_scores(name, cli, summary_of):
    stored = shutil.copytree(STORED / "runs" / name, "stored")
    for source in Path().glob("*.py"):
        source.unlink()
    # The last stage's weights answered the last task.
    flags = ["--model", "trained:stored", "--trust", "--task", "N2*", "--output", "run", "--workers", 1]
    cli(*COMMANDS[name][:3], *flags)
    assert scores("run") == pytest.approx(scores(stored)[40:], abs=1e-3)
    model, last = summary_of(stored)["model"]["id"], stages(summary_of(stored))[-1][1]
    assert summary_of("run")["model"]["id"] == f"trained:{model}@{last[:8]}"


def test_weights_whose_module_was_not_stored_refuse_an_edited_one(cli, monkeypatch):
    monkeypatch.delitem(sys.modules, "borrowed", raising=False)
    Path("lib/borrowed.py").write_text("SIGN = -1\n", encoding="utf-8")
    model = f"trained:{STORED / 'runs/borrowing'}"
    result = cli("run", "--protocol", "plain.json", "--model", model, "--trust", status=2)
    assert "not the borrowed.py that the model was trained with" in result.stderr


@each("gdn2", "stages")
def test_a_checkpoint_resumes_and_ends_where_the_whole_training_did(name, cli, summary_of):
    import torch

    shutil.copytree(STORED / "unfinished" / name, "run")
    steps = []

    def count(module, arguments):
        if isinstance(module, torch.nn.Embedding) and module.training and torch.is_grad_enabled():
            steps.append(module)

    with torch.nn.modules.module.register_module_forward_pre_hook(count):
        cli(*COMMANDS[name], "--output", "run", "--no-cache", "--workers", 1)
    whole = summary_of(STORED / "runs" / name)["training"]
    assert summary_of("run")["training"]["tokens"] == whole["tokens"]
    assert 0 < len(steps) < sum(stage["steps"] for stage in whole["stages"])
    # Another processor rounds otherwise, and the steps that are left spread that.
    assert scores("run") == pytest.approx(scores(STORED / "runs" / name), abs=0.05)


@each("prepared")
def test_the_cache_hands_its_training_to_a_new_run(name, cli, summary_of):
    cache = shutil.copytree(STORED / "cache", "cache")
    cli(*COMMANDS[name], "--output", "run", "--cache", cache, "--workers", 1)
    assert stages(summary_of("run")) == stages(summary_of(STORED / "runs" / name))


@each(*OUTDATED)
def test_an_outdated_training_is_neither_overwritten_nor_taken_from_the_cache(name, cli, files_of):
    flags = ["--cache", shutil.copytree(STORED / "cache", "cache"), "--workers", 1, "--output"]
    for stored in STORED.glob(f"*/{name}/training"):
        before = files_of(folder := shutil.copytree(stored.parent, stored.parents[1].name))
        assert "another --output" in cli(*COMMANDS[name], *flags, folder, status=2).stderr
        assert before.items() <= files_of(folder).items()
    cli(*COMMANDS[name], *flags, "new")
    assert len(weights("cache")) == len(weights(STORED / "cache")) + 1


def test_the_cache_still_answers(cli, summary_of):
    cli(*COMMANDS["signed"], "--output", "run", "--cache", shutil.copytree(STORED / "cache", "cache"))
    assert summary_of("run")["usage"] == {"cache_hits": 12, "cache_misses": 0}


def test_a_run_of_keyed_text_is_left_as_it_is(cli):
    run = shutil.copytree(STORED / "runs/text", "run")
    assert "Nothing is left" in cli(*COMMANDS["text"], "--output", run).stderr


def test_a_group_opens_and_pairs_with_its_entry(cli):
    [file] = (STORED / "sweep/groups").iterdir()
    [released] = json.loads((STORED / "sweep/sweep.json").read_text(encoding="utf-8"))["groups"]
    assert values(kbench.load(file).table.to_pylist()) == values(released["metrics"])
    rows = json.loads(cli("diff", file, STORED / "reference/tiny-arch-v1/study", "--json").stdout)["metrics"]
    assert {row["difference"] for row in rows} == {0}


def test_a_group_can_be_submitted_with_its_weights(cli):
    [file] = (STORED / "sweep/groups").iterdir()
    cli("submit", file, "--name", "old", "--reference", "board", "--workers", 1)
    assert len(weights("board")) == 2
    cli("leaderboard", "check", "--reference", "board")
