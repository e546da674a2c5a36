import hashlib
import json
import re
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from kbench.core.errors import KbenchError
from kbench.core.files import file_sha256
from kbench.core.protocol import load_protocol
from kbench.core.suite import Job
from kbench.suites.vennspace import corpus, items, trials


def load(path):
    protocol = load_protocol(path)
    return items.load(Job(protocol, "tickets", protocol.seed))


def test_the_released_protocol_never_changes():
    assert (
        load_protocol("vennspace-v1").sha256
        == "d2e08969538d03af7510449858c8804d8a3d4e0cfc28867230e5dfececaf1c9f"
    )


@pytest.mark.parametrize("task", ["banking77", "clinc"])
def test_the_shipped_table_holds_the_published_trials(task, expected):
    protocol = load_protocol("vennspace-v1")
    source = protocol.sources[protocol.tasks[task]["trials"]]
    path = protocol.origin.parent / source["path"]
    assert file_sha256(path) == source["sha256"]
    table = pq.read_table(path)
    lines = table.select(["kind", "rows"]).to_pylist()
    for kind, pinned in expected["trials"][task].items():
        rows = np.array([line["rows"] for line in lines if line["kind"] == kind], "<i4").reshape(
            pinned["shape"]
        )
        assert hashlib.sha256(rows.tobytes()).hexdigest() == pinned["sha256"]
    signs = table["signs"].combine_chunks().flatten().to_numpy(zero_copy_only=False).reshape(64, 199, 96)
    weights = np.repeat([1 / 48, -1 / 48], 48)
    for trial in (0, 63):
        rng = np.random.default_rng(20261102 + 100 + list(protocol.tasks).index(task) + trial)
        assert np.array_equal(signs[trial], [rng.permutation(weights) > 0 for _ in range(199)])


def test_a_test_row_that_repeats_a_train_row_is_dropped_and_counted():
    train = [("lost", "oos"), ("Where is my card?", "a"), ("Straße", "B"), ("STRASSE", "a")]
    built = corpus.build(
        {"train": train, "test": [(" where is my  CARD?", "a"), (" Lost", "B")]}, None, ["oos"]
    )
    assert built.counts == {"train": 2, "test": 1, "duplicates": 2, "out_of_scope": 1}
    assert (built.train.rows.tolist(), built.test.rows.tolist(), built.test.texts) == ([1, 2], [1], [" Lost"])
    assert built.test.keys == [hashlib.sha256(b"lost").hexdigest()]


@pytest.mark.parametrize(
    ("labels", "order", "names"),
    [
        (["b", "Refund", "a"], None, {0: "a", 1: "b", 2: "Refund"}),
        (["10", "2", "1"], None, {0: "1", 1: "2", 2: "10"}),
        (["a", "A"], ["a", "oos", "A"], {0: "a", 2: "A"}),
    ],
)
def test_labels_are_numbered_by_the_list_or_else_in_their_natural_order(labels, order, names):
    rows = {"train": [(f"text {i}", label) for i, label in enumerate(labels)], "test": []}
    assert corpus.build(rows, order, ()).names == names


@pytest.mark.parametrize(
    ("order", "dropped", "message"),
    [(None, (), "differ only in case"), (["Fees"], (), "'fees' is not in"), (None, ["fee"], "Did you mean")],
)
def test_doubtful_labels_are_refused(order, dropped, message):
    with pytest.raises(KbenchError, match=message):
        corpus.build({"train": [("x", "Fees")], "test": [("y", "fees")]}, order, dropped)


def test_each_trial_has_the_stated_make_up(mine):
    loaded = load(mine)

    def counts(split, rows):
        assert len(set(rows.tolist())) == len(rows)
        return Counter(split.labels_of(rows).tolist())

    train, test, drawn = loaded.corpus.train, loaded.corpus.test, loaded.trials
    assert (
        counts(train, drawn["references"]) == counts(test, drawn["queries"]) == dict.fromkeys(range(12), 20)
    )
    assert all(sorted(counts(train, rows).values()) == [1, 7] for rows in drawn["small"])
    for rows in drawn["large"]:
        assert len(counts(train, rows[:190])) == 5
        assert not counts(train, rows[:190]).keys() & counts(train, rows[190:]).keys()
    for kind, shares in ("shift_null", [5] * 8 + [4] * 2), ("shift_shifted", [20, 4] + [3] * 8):
        for rows in drawn[kind]:
            assert len(counts(test, rows)) == 10
            assert list(counts(test, rows[:48]).values()) == [5] * 8 + [4] * 2
            assert list(counts(test, rows[48:]).values()) == shares
    assert (drawn["signs"].sum(axis=2) == 48).all()


def test_a_frozen_protocol_reads_its_trials_and_never_draws(mine, draft, monkeypatch):
    drawn = load(draft("again"))
    monkeypatch.setattr(trials, "draw", None)
    assert load(mine).sha256 == drawn.sha256 == load_protocol(mine).tasks["tickets"]["data_sha256"]


def test_freezing_again_changes_nothing(mine, cli, files_of):
    shutil.copytree(mine.parent, "copy")
    cli("protocol", "freeze", "copy/mine-v1.json")
    assert files_of("copy") == files_of(mine.parent)


def test_a_variant_frozen_into_another_folder_runs(mine, cli):
    cli("protocol", "freeze", mine, "--set", "seed=8", "--output", "new/other.json")
    assert load("new/other.json").sha256 != load(mine).sha256
    cli("run", "--protocol", "new/other.json", "--output", "run")
    cli("verify", "run", "--data-dir", mine.parent)


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("test.csv", "word1", "other"),
        ("mine-v1.json", '"seed": 7', '"seed": 8'),
        ("mine-v1.json", '"small_sets": 60', '"small_sets": 50'),
        ("mine-v1.json", '"test": "test"', '"test": "test", "drop_labels": ["intent_00"]'),
    ],
)
def test_a_change_after_freezing_stops_the_run_until_it_is_frozen_again(mine, cli, file, old, new):
    path = shutil.copytree(mine.parent, Path("copy")) / file
    path.write_text(path.read_text(encoding="utf-8").replace(old, new), encoding="utf-8")
    assert "protocol freeze" in cli("run", "--protocol", "copy/mine-v1.json", status=2).stderr
    cli("protocol", "freeze", "copy/mine-v1.json")
    cli("run", "--protocol", "copy/mine-v1.json", "--dry-run")


@pytest.mark.parametrize(
    ("train", "test", "message"),
    [
        (239, 312, "each label needs 20 train rows, but 'intent_11' has 19"),
        (480, 239, "each label needs 20 test rows, but 'intent_11' has 19"),
        (12 * 37, 312, "membership_190plus10 needs 190 train rows in any 5 labels"),
        (480, 12 * 24 + 9, "need 10 labels with 25 test rows each, but 9 have"),
    ],
)
def test_too_few_rows_are_an_error(draft, made_up, cli, train, test, message):
    path = draft("few", train=made_up("train", 40)[:train], test=made_up("test", 26)[:test])
    assert message in " ".join(cli("protocol", "freeze", path, status=2).stderr.split())
    assert not list(path.parent.glob("*.parquet"))


def test_a_small_corpus_runs_the_metrics_that_it_can(draft, made_up, cli, summary_of):
    metrics = load_protocol("vennspace-v1").document["metrics"][:2]
    changes = {"metrics": metrics, "settings": {"references_per_label": 5, "queries_per_label": 2}}
    path = draft("few", changes, made_up("train", 7), made_up("test", 2))
    cli("run", "--protocol", path, "--output", "run")
    assert [metric["n"] for metric in summary_of("run")["metrics"]] == [12, 2000]


def test_the_protocol_in_the_docs_freezes(draft, root, cli):
    page = (root / "docs" / "vennspace.md").read_text(encoding="utf-8")
    document = json.loads(re.search(r"```json\n(.*?)```", page, re.DOTALL)[1])
    path = draft("docs", document | {"settings": {"small_sets": 5, "large_sets": 5, "shift_trials": 2}})
    cli("protocol", "freeze", path)
    assert list(load_protocol(path).metrics) == list(load_protocol("vennspace-v1").metrics)
