import itertools
import json
import pickle
from pathlib import Path

import numpy as np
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


def test_the_token_layout():
    layout = TokenLayout()
    assert layout.prefix([[0, 2047]], [[[1, 2], [15, 0]]]).tolist() == [[2065, 16, 1, 2, 2063, 15, 0]]
    assert layout.query([5], [[3, 4]]).tolist() == [[2064, 21, 3, 4]]
    with pytest.raises(kbench.KbenchError, match="vocabulary=16"):
        layout.query([5], [[16]])
