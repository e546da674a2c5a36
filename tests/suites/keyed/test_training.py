import itertools
import json
import pickle
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import kbench
from kbench.suites.keyed import Task, TokenLayout
from kbench.suites.keyed.items import generate
from kbench.suites.keyed.protocol import Chunk, Shape

LEARNER = """
from pathlib import Path
import numpy as np

class Learner:
    def __init__(self, curriculum=False):
        self.curriculum, self.seen = curriculum, []

    def prepare(self, task):
        self.seen.append(task.n_items)
        with open("log", "a") as log:
            print(*self.seen, file=log)

    def write(self, keys, sequences):
        if keys.shape[1] == 32 and Path("fail").exists():
            raise OSError("interrupted")

    def score(self, state, keys, candidates):
        return np.zeros(len(keys))
"""
WEIGHTED = """
import os
from pathlib import Path
import numpy as np

class Weighted:
    '''Its training never repeats, and every score is the number that it drew.'''

    fingerprint = "1"

    def __init__(self, curriculum=False, stores=True, loads=True):
        self.curriculum, self.loads, self.draw = curriculum, loads, np.zeros(1)
        if not stores:
            self.state_dict = None

    def prepare(self, task):
        if not self.draw.any():
            self.draw = np.array([1.0 + int.from_bytes(os.urandom(6))])
        if task.n_items == 32 and Path("fail").exists():
            raise OSError("interrupted")
        with open("log", "a") as log:
            print(task.n_items, file=log)

    def state_dict(self):
        return {"draw": self.draw}

    def load_state_dict(self, arrays):
        if self.loads:
            self.draw = arrays["draw"]

    def write(self, keys, sequences):
        return np.empty((len(keys), 0))

    def score(self, state, keys, candidates):
        return self.draw.repeat(len(keys))
"""


@pytest.fixture
def weighted():
    Path("weighted.py").write_text(WEIGHTED, encoding="utf-8")
    return "weighted.py:Weighted"


def draw_behind(run, task):
    [draw] = set(pq.read_table(Path(run, "outputs", task))["score_0"].to_pylist())
    return draw


@pytest.fixture(scope="module")
def task(small):
    return Task.load(small, "N8_L4_V16")


@pytest.fixture
def learner():
    Path("learner.py").write_text(LEARNER, encoding="utf-8")
    return "learner.py:Learner"


def same(first, second):
    return all(np.array_equal(a, b) for a, b in zip(first, second, strict=True))


def rows(*arrays):
    return sorted(row.tobytes() for array in arrays for row in array)


def logged():
    return Path("log").read_text(encoding="utf-8").splitlines()


def test_an_epoch_is_the_train_split_in_a_new_order(task, keyed):
    train = generate(Chunk(Shape(8, 4, 16, 64), keyed.seed, "train", 0, 100))
    drawn = np.concatenate([batch.sequences for batch in task.batches(40, 0, steps=5)])
    assert rows(drawn[:100]) == rows(drawn[100:]) == rows(train.sequences)
    assert not np.array_equal(drawn[:100], drawn[100:])


def test_an_epoch_covers_every_chunk_of_the_published_split():
    task = Task.load("keyed-v1", "N2_L8_V16")
    drawn = rows(*(batch.sequences for batch in task.batches(4000, 0, steps=25, edits=0, others=0)))
    assert len(set(drawn)) == 100_000


def test_a_stream_resumes_at_any_step_in_any_process(task):
    whole = list(task.batches(30, 7, steps=9))
    resumed = pickle.loads(pickle.dumps(task.batches(30, 7, start=5)))
    assert all(map(same, itertools.islice(resumed, 4), whole[5:]))
    assert not same(task.batches(30, 8)[0], whole[0])


def test_negatives_are_drawn_afresh_for_each_epoch(task):
    first, second = (
        {s.tobytes(): n.tobytes() for s, n in zip(b.sequences, b.negatives, strict=True)}
        for b in task.batches(100, 0, steps=2)
    )
    assert first.keys() == second.keys() and all(first[sample] != second[sample] for sample in first)


@pytest.mark.parametrize(
    "mix, expected", [((4, 4, 0), (4, 4, 0)), ((0, 9, 1), (0, 7, 3)), ((2, 0, 0), (2, 0, 0))]
)
def test_the_caller_sets_the_mix(task, mix, expected):
    batch = task.batches(100, 0, edits=mix[0], others=mix[1], fresh=mix[2])[0]
    edits, others, fresh = np.split(batch.negatives, np.cumsum(expected)[:2], axis=1)

    def stored(candidates):
        return (candidates[:, :, None] == batch.sequences[:, None]).all(3).any(2)

    assert fresh.shape[1] == expected[2] and stored(others).all() and not stored(fresh).any()
    assert (batch.negatives != batch.truth[:, None]).any(2).all()
    assert np.array_equal(batch.sequences[batch.keys == batch.query_keys[:, None]], batch.truth)
    if expected[0]:
        assert (edits != batch.truth[:, None]).sum(2).mean() == pytest.approx(2, abs=0.2)


def test_changing_a_batch_changes_no_later_one(task):
    before = [array.copy() for array in task.batches(100, 0)[0]]
    for array in task.batches(100, 0)[0]:
        array[...] = 0
    assert same(task.batches(100, 0)[0], before)


def test_validation_is_the_protocols_split(task, keyed):
    split = generate(Chunk(Shape(8, 4, 16, 64), keyed.seed, "validation", 0, 50))
    assert same(
        task.validation, (split.keys, split.sequences, split.query_keys(), split.truth(), split.candidates)
    )


def test_a_task_holds_neither_the_seed_nor_the_protocol(task, keyed):
    held = pickle.dumps(task, protocol=0)
    assert str(keyed.seed).encode() not in held and b"Protocol" not in held and b"small-v1" not in held


@pytest.mark.parametrize("arguments", [{"size": 0}, {"seed": -1}, {"edits": 1.5}, {"steps": 2, "start": 3}])
def test_a_bad_argument_is_named(task, arguments):
    with pytest.raises(kbench.KbenchError, match=f"{[*arguments][-1]} must be a whole number"):
        task.batches(**{"size": 1, "seed": 0, **arguments})


def test_a_train_chunk_is_checked_against_its_pin(small):
    document = json.loads(small.read_text(encoding="utf-8"))
    document["tasks"][0]["chunk_sha256"]["train"] = ["0" * 64]
    Path("edited.json").write_text(json.dumps(document), encoding="utf-8")
    with pytest.raises(kbench.KbenchError, match="chunk 0 of the train split has digest"):
        Task.load("edited.json", "N2_L4_V16").batches(1, 0)[0]


def test_each_task_gets_a_new_model(cli, small, learner):
    cli("run", "--protocol", small, "--model", learner)
    assert logged() == ["2", "8", "32"]


def test_a_curriculum_carries_one_model_and_is_replayed_on_resuming(cli, small, learner):
    flags = ["run", "--protocol", small, "--model", learner, "-O", "curriculum=true", "--output", "out"]
    Path("fail").touch()
    cli(*flags, status=2)
    Path("fail").unlink()
    cli(*flags)
    assert logged() == ["2", "2 8", "2 8 32"] * 2
    assert "another" in cli(*flags, "--task", "few", status=2).stderr
    assert "one process" in cli(*flags, "--workers", 2, status=2).stderr


def test_a_resumed_curriculum_is_scored_on_one_training(cli, small, weighted, summary_of):
    flags = ["run", "--protocol", small, "--model", weighted, "-O", "curriculum=true", "--output"]
    for stores in ("true", "false"):
        Path("fail").touch()
        cli(*flags, stores, "-O", f"stores={stores}", status=2)
        Path("fail").unlink()
        cli(*flags, stores, "-O", f"stores={stores}")
        assert len({draw_behind(stores, task) for task in summary_of(stores)["data_sha256"]}) == 1
        cli("verify", stores)


def test_prepared_weights_serve_validation_audit_and_trained(cli, small, weighted, summary_of):
    flags = ["run", "--protocol", small, "--model", weighted]
    cli(*flags, "--split", "validation", "--output", "validation", "--workers", 2)
    cli(*flags, "--output", "test")
    cli("audit", "test", "--trust")
    assert "--trust" in cli("run", "--protocol", small, "--model", "trained:test", status=2).stderr
    Path("weighted.py").unlink()
    cli(
        "run",
        "--protocol",
        small,
        "--model",
        "trained:test",
        "-O",
        "stage=N8_L4_V16",
        "--trust",
        "--output",
        "a",
    )
    assert sorted(logged()) == ["2", "32", "8"]
    assert summary_of("test")["training"] == summary_of("validation")["training"]
    assert summary_of("test")["training"]["parameters"] == 1
    assert (
        draw_behind("a", "N2_L4_V16") == draw_behind("test", "N8_L4_V16") != draw_behind("test", "N2_L4_V16")
    )
    cli("verify", "test")
    cli("verify", "a")


def test_no_cache_trains_anew(cli, small, weighted):
    for output, flags in ("a", ()), ("b", ("--no-cache",)):
        cli("run", "--protocol", small, "--model", weighted, "--task", "N2*", "--output", output, *flags)
    assert draw_behind("a", "N2_L4_V16") != draw_behind("b", "N2_L4_V16")


def test_weights_that_are_not_the_whole_model_are_not_reused(cli, small, weighted, summary_of):
    flags = ["run", "--protocol", small, "--model", weighted, "-O", "loads=false", "--task", "N2*"]
    assert "state_dict lacks something" in cli(*flags, "--output", "a").stderr
    cli(*flags, "--output", "b")
    assert logged() == ["2", "2"] and "training" not in summary_of("a")


def test_the_token_layout():
    layout = TokenLayout()
    assert layout.prefix([[0, 2047]], [[[1, 2], [15, 0]]]).tolist() == [[2065, 16, 1, 2, 2063, 15, 0]]
    assert layout.query([5], [[3, 4]]).tolist() == [[2064, 21, 3, 4]]
    with pytest.raises(kbench.KbenchError, match="vocabulary=16"):
        layout.query([5], [[16]])
