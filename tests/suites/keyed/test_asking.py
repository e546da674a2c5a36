"""What a model is shown, and what it may return."""

import numpy as np
import pyarrow as pa
import pytest

from kbench import KbenchError
from kbench.models.client import Client
from kbench.suites.keyed.baselines import Constant, Exact
from kbench.suites.keyed.items import generate
from kbench.suites.keyed.model import SCORE_COLUMNS, ask, state_bytes
from kbench.suites.keyed.protocol import Chunk, Shape


class Spy(Exact):
    def __init__(self):
        self.calls = []

    def prepare(self, task):
        self.task = task

    def write(self, *arguments):
        self.calls.append(("write", arguments))
        return super().write(*arguments)

    def recall(self, state, *arguments):
        self.calls.append(("recall", arguments))
        return super().recall(state, *arguments)

    def score(self, state, *arguments):
        self.calls.append(("score", arguments))
        return super().score(state, *arguments)


class Returning(Constant):
    def __init__(self, scores=np.zeros, tokens=None):
        self.score = lambda state, keys, candidates: scores(len(keys))
        self.recall = tokens and (lambda state, keys: tokens(len(keys)))


def test_a_model_writes_then_recalls_then_scores_nine_times(evaluate):
    evaluate(spy := Spy(), 3, 5, test=40)
    assert repr(spy.task) == "Task(name='N3_L5_V16', n_items=3, length=5, vocabulary=16, key_space=2048)"
    assert [(name, [(a.dtype, a.shape) for a in arguments]) for name, arguments in spy.calls] == [
        ("write", [(np.uint16, (40, 3)), (np.uint8, (40, 3, 5))]),
        ("recall", [(np.uint16, (40,))]),
        *[("score", [(np.uint16, (40,)), (np.uint8, (40, 5))])] * 9,
    ]


def test_no_argument_is_a_view_or_is_handed_over_twice(evaluate):
    evaluate(spy := Spy(), 3, 5, test=40)
    arrays = [array for _, arguments in spy.calls for array in arguments]
    assert all(array.base is None and array.flags.writeable and array.flags.c_contiguous for array in arrays)
    assert len({id(array) for array in arrays}) == len(arrays)


def test_each_candidate_is_shown_once_and_stored_under_its_own_name(evaluate, keyed):
    class Identifying(Constant):
        def score(self, state, keys, candidates):
            return candidates @ 16 ** np.arange(8)

    [outputs], _ = evaluate(Identifying(), 3, 8, batch_size=7, test=40)
    samples = generate(Chunk(Shape(3, 8), keyed.seed, "test", 0, 40))
    nine = np.concatenate([samples.truth()[:, None], samples.candidates], axis=1)
    np.testing.assert_array_equal(np.array([outputs[c] for c in SCORE_COLUMNS]).T, nine @ 16 ** np.arange(8))


def test_the_order_of_calls_says_nothing_of_a_candidates_kind(evaluate):
    class Counting(Constant):
        calls = 0

        def score(self, state, keys, candidates):
            self.calls += 1
            return np.full(len(keys), self.calls - 1)

    [outputs], _ = evaluate(Counting(), 2, 8, batch_size=9000, test=9000, key_space=2)
    counts = np.array([np.bincount(np.array(outputs[name]).astype(int)) for name in SCORE_COLUMNS])
    assert np.abs(counts - 1000).max() < 4 * 1000**0.5


def test_cutting_a_chunk_into_units_changes_no_call_and_no_row_number(evaluate, keyed):
    class Counting(Constant):
        def write(self, keys, sequences):
            return iter(range(9))

        def score(self, state, keys, candidates):
            return next(state) + 9.0 * keys

    units, _ = evaluate(Counting(), 64, 1024, test=150)
    assert [len(unit) for unit in units] == [64, 64, 22]
    chunk = Chunk(Shape(64, 1024), keyed.seed, "test", 0, 150)
    assert pa.concat_tables(units) == ask(Client(Counting()), "", chunk, generate(chunk), 150)
    with pytest.raises(KbenchError, match="NaN for row 128"):
        evaluate(Returning(lambda s: np.full(s, np.nan if s == 22 else 0)), 64, 1024, 64, test=150)


def test_changing_the_arguments_changes_no_score(means):
    class Vandal(Spy):
        def score(self, *arguments):
            scores = super().score(*arguments)
            for _, arrays in self.calls:
                for array in arrays:
                    array.fill(0)
            return scores

    assert set(means(Vandal(), 4, 8).values()) == {1}


def test_a_model_may_reuse_its_output_buffer(means):
    class Thrifty(Exact):
        buffer = np.empty(300)

        def score(self, *arguments):
            self.buffer[:] = super().score(*arguments)
            return self.buffer

    assert means(Thrifty(), 4, 8)["acc9"] == 1


@pytest.mark.parametrize(
    ("own", "given", "expected"), [(16, None, [16, 16, 8]), (16, 30, [30, 10]), (None, None, [40])]
)
def test_the_runs_batch_size_comes_before_the_models(evaluate, own, given, expected):
    spy = Spy()
    spy.batch_size = own
    evaluate(spy, 2, 8, given, test=40)
    assert [len(arguments[0]) for name, arguments in spy.calls if name == "write"] == expected


def test_a_senseless_batch_size_is_refused(evaluate):
    model = Constant()
    model.batch_size = 0
    with pytest.raises(KbenchError, match=r"batch_size must be a whole number from 1.*not 0"):
        evaluate(model, 2, 8)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (
            Returning(lambda s: np.where(np.arange(s) == 3, np.nan if s < 16 else 0, 0)),
            "score returned NaN for row 19",
        ),
        (Returning(lambda s: np.full(s, -np.inf)), "score returned infinity for row 0"),
        (Returning(lambda s: np.zeros(s - 1)), r"score returned shape \(15,\), where \(16,\)"),
        (Returning(lambda s: np.zeros((s, 1))), r"score returned shape \(16, 1\)"),
        (Returning(lambda s: None), "score returned NoneType"),
        (Returning(lambda s: np.full(s, 2**53 + 1)), "score returned 9007199254740993 .* false ties"),
        (Returning(lambda s: np.full(s, 2**64 - 1, np.uint64)), "score returned 18446744073709551615"),
        (Returning(tokens=lambda s: np.zeros((s, 7), int)), r"recall returned shape \(16, 7\)"),
        (Returning(tokens=lambda s: np.full((s, 8), 256)), "recall returned 256 for row 0"),
        (Returning(tokens=lambda s: np.full((s, 8), -1, np.int8)), "recall returned -1"),
        (Returning(tokens=lambda s: np.full((s, 8), 1.5)), "recall returned 1.5"),
    ],
)
def test_a_bad_output_is_an_error_and_never_a_score(evaluate, model, cause):
    with pytest.raises(KbenchError, match=f"N2_L8_V16: {cause}"):
        evaluate(model, 2, 8, batch_size=16, test=20)


@pytest.mark.parametrize(
    "recast",
    [
        lambda s: s.astype(bool),
        lambda s: s.astype(np.float16),
        lambda s: s.tolist(),
        lambda s: 1 + s * 2.0**-52,
        lambda s: s.astype(np.int64) + (2**53 - 1),
        lambda s: np.where(s, 0, np.iinfo(np.int64).min),
    ],
)
def test_scores_of_any_real_type_keep_their_order(means, recast):
    class Recast(Exact):
        def score(self, *arguments):
            return recast(super().score(*arguments))

        def recall(self, *arguments):
            return super().recall(*arguments).astype(np.int64)

    assert set(means(Recast(), 2, 8, test=20).values()) == {1}


@pytest.mark.parametrize(
    ("state", "expected"),
    [
        (np.zeros((5, 3), np.float32), 60),
        ((np.zeros(5, np.uint8), {"layers": [np.zeros((5, 2), np.int16)]}), 25),
        (np.zeros((5, 0)), 0),
        (np.zeros((4, 5)), None),
        ((np.zeros(5), "and more"), None),
        (np.array([{}] * 5), None),
        ([{1: b"ab"}] * 5, None),
        (np.float64(1), None),
        (None, None),
    ],
)
def test_only_arrays_with_a_row_for_each_sample_have_a_size(state, expected):
    assert state_bytes(state, 5) == expected


@pytest.mark.parametrize("unknown_for", [{10_000, 5}, {5}])
def test_a_state_of_unknown_size_still_scores(evaluate, unknown_for):
    class Opaque(Constant):
        def write(self, keys, sequences):
            return object() if len(keys) in unknown_for else keys

    _, scores = evaluate(Opaque(), 2, 8, batch_size=10_000, test=10_005, key_space=2)
    assert scores.details["state_bits"] is None
    assert scores.outcomes["pairwise_edit"].mean == 0.5


@pytest.mark.real
def test_a_torch_model_has_its_state_measured_and_its_scores_read(evaluate):
    import torch

    class InTorch:
        def write(self, keys, sequences):
            return {"first": torch.from_numpy(sequences[:, 0]).to(torch.bfloat16).requires_grad_()}

        def score(self, state, keys, candidates):
            return -(state["first"] - torch.from_numpy(candidates)).abs().sum(1)

        def recall(self, state, keys):
            return state["first"].long()

    _, scores = evaluate(InTorch(), 1, 8)
    assert scores.details["state_bits"] == 8 * 16
    assert {outcomes.mean for outcomes in scores.outcomes.values()} == {1}
