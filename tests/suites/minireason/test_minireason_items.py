import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kbench import KbenchError
from kbench.core import seeds
from kbench.core.protocol import load_protocol
from kbench.core.suite import Job
from kbench.suites.minireason import Form, Layout, Pair, TaskCollection, task, task_list
from kbench.suites.minireason.items import generate
from kbench.suites.minireason.protocol import FUNCTIONS, items_of, layout_of

LIBRARY = json.loads(Path(__file__).with_name("library_results.json").read_text(encoding="utf-8"))["tasks"]


def bits(pair):
    return ["".join(map(str, side)) for side in pair]


@pytest.mark.parametrize(
    ("name", "digest"),
    [
        ("minireason-v1", "3e6de5301ff480a9c20611c89affa750bbfea6e31bc52f9ba2989d922ba4536b"),
        ("minireason-plus-v1", "b7ed8e8ad4fcab146aa5d9aff093feb6a41a7023ef1319d6e0da5e47933f3e6c"),
    ],
)
def test_a_released_protocol_and_its_items_never_change(name, digest):
    protocol = load_protocol(name)
    assert protocol.sha256 == digest
    for name, params in protocol.tasks.items():
        items = items_of(Job(protocol, name, protocol.seed))
        assert items.sha256() == params["data_sha256"]
        assert items.reported_overlap(name) == 0


def test_the_first_pairs_are_the_librarys():
    protocol = load_protocol("minireason-v1")
    assert list(protocol.tasks) == list(LIBRARY) == [function.__name__ for function in task_list]
    for train, _, name in TaskCollection(task_list).tasks():
        items = items_of(Job(protocol, name, protocol.seed))
        assert bits(train[0]) == LIBRARY[name]["first_train"]
        assert bits(items.test.listed(items.layout)[0]) == LIBRARY[name]["first_test"]
        assert train == items.train.listed(items.layout)


@pytest.mark.parametrize("solver", ["zeros", "identity", "nearest"])
def test_a_run_gives_the_librarys_scores(cli, summary_of, solver):
    cli("run", "--protocol", "minireason-v1", "--model", solver, "--output", "run")
    summary = summary_of("run")
    assert [m["value"] for m in summary["metrics"]] == pytest.approx(
        [value for task in LIBRARY.values() for value in task[solver]], abs=1e-12
    )
    for name, expected in LIBRARY.items():
        assert summary["details"][name]["test_inputs_seen_in_train"] == expected["test_inputs_seen_in_train"]


def test_eval_fn_gives_the_librarys_scores():
    for train, eval_fn, name in TaskCollection(task_list, train_samples=10, test_samples=100).tasks():
        assert isinstance(train[0], Pair)

        def nearest(register, train=train):
            return min(train, key=lambda pair: sum(map(int.__ne__, pair.input, register))).output

        assert list(eval_fn(lambda register: [0] * 16)) == LIBRARY[name]["zeros"]
        assert list(eval_fn(lambda register: register)) == LIBRARY[name]["identity"]
        assert list(eval_fn(nearest)) == LIBRARY[name]["nearest"]


def test_overlap_in_the_librarys_inputs_is_counted_and_reported(cli, summary_of):
    def inputs(training, count):
        texts = (f"flip:{training}:{i}".encode() for i in range(count))
        return [tuple(byte & 1 for byte in hashlib.sha256(text).digest()[16:]) for text in texts]

    train = set(inputs(1, 3000))
    expected = sum(register in train for register in inputs(0, 100))
    document = load_protocol("minireason-v1").unpinned().document
    document["settings"]["train_pairs"] = 3000
    Path("p.json").write_text(json.dumps(document), encoding="utf-8")
    result = cli("run", "--protocol", "p.json", "--model", "zeros", "--task", "flip", "--output", "run")
    assert summary_of("run")["details"]["flip"]["test_inputs_seen_in_train"] == expected > 0
    assert f"{expected} of 100 test inputs are training inputs too" in result.stderr


@given(st.data())
def test_own_seeding_agrees_with_the_docs(data):
    categories, seed = data.draw(st.integers(2, 5)), data.draw(st.integers(0, 99))
    template = (None, *data.draw(st.lists(st.none() | st.integers(0, categories - 1), max_size=4)))
    supply = categories ** template.count(None)
    test = data.draw(st.integers(1, min(supply, 40)))
    train = data.draw(st.integers(0, min(supply - test, 40)))
    drawn = []
    for split, count in (("test", test), ("train", test + train)):
        words = seeds.stream(seed, "minireason", "t", split)
        while len(drawn) < count:
            row = [(words.random_raw() >> 32) * categories >> 32 if v is None else v for v in template]
            drawn += [] if row in drawn else [row]
    form = Form((len(template),), categories)
    items = generate("t", lambda register: register, Layout(form, form, template), seed, train, test)
    assert [*items.test.inputs.tolist(), *items.train.inputs.tolist()] == drawn


def test_neighbouring_seeds_give_unrelated_inputs():
    first, second = (generate("t", tuple, Layout(), seed, 10, 100).test.inputs for seed in (1, 2))
    assert 0.45 < np.mean(first == second) < 0.55
    assert len({*map(bytes, first)} & {*map(bytes, second)}) < 3


def test_plus_exercises_lengths_categories_axes_and_templates():
    layouts = [layout_of(params) for params in load_protocol("minireason-plus-v1").tasks.values()]
    assert len(layouts) >= 12
    assert {len(layout.input.shape) for layout in layouts} == {1, 2, 3}
    assert {np.sign(layout.input.cells - layout.output.cells) for layout in layouts} == {-1, 0, 1}
    assert {np.sign(layout.input.categories - layout.output.categories) for layout in layouts} >= {-1, 0}
    assert {len(layout.input.shape) for layout in layouts if layout.template} == {1, 2}


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        ("gcd", (0,) * 16, [0] * 16),
        ("count", (0,) * 16, [0] * 16),
        ("count", (1,) * 16, [1] + [0] * 15),
        ("divisors", (0,) * 16, [1] * 16),
        ("gray", (1, 1, 0, 1), [1, 0, 1, 1]),
        ("rule110", (0, 0, 0, 1, 0, 1, 1, 1), [0, 0, 1, 1, 1, 1, 0, 1]),
        ("parity", (1, 0, 1, 1), [1]),
        ("stutter", (4, 2), [4, 4, 2, 2]),
        ("caesar", (0, 24), [3, 1]),
        ("larger", (1, 3, 2, 0), [3, 2]),
        ("sort", (9, 0, 4), [0, 4, 9]),
        ("histogram", (3, 0, 3, 1), [1, 1, 0, 2]),
        ("add_digits", (0, 9, 5, 7, 0, 0, 6, 8), [1, 0, 2, 5]),
        ("transpose", ((1, 2, 3), (0, 0, 1)), [[1, 0], [2, 0], [3, 1]]),
        ("upscale", ((1, 2),), [[1, 1, 2, 2], [1, 1, 2, 2]]),
        ("gravity", ((2, 0), (1, 1), (0, 0)), [[0, 0], [2, 0], [1, 1]]),
        ("life", ((0, 1, 0), (0, 1, 0), (0, 1, 0)), [[0, 0, 0], [1, 1, 1], [0, 0, 0]]),
        ("flood", ((1, 2, 0), (0, 1, 0), (2, 0, 1)), [[3, 3, 0], [0, 3, 0], [2, 0, 1]]),
        ("roll_axes", (((1, 2),), ((0, 1),)), [[[1, 0], [2, 1]]]),
        ("top_view", (((0, 2, 0),), ((1, 1, 0),)), [[1, 2, 0]]),
    ],
)
def test_a_function_on_a_worked_example(name, given, expected):
    assert np.array(FUNCTIONS[name](given), int).tolist() == expected


def test_more_distinct_inputs_than_exist_are_refused():
    function = task(template=[1, None, None, None])(lambda register: register)
    [(train, _, _)] = TaskCollection([function], 3, 5).tasks()
    assert len(set(train)) == 3
    with pytest.raises(KbenchError, match="9 distinct inputs, but only 8 exist"):
        next(TaskCollection([function], 4, 5).tasks())


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        ([0] * 15, r"shape \(15,\), where \(16,\) is expected"),
        ([0] * 17, r"shape \(17,\)"),
        ([2] * 16, "the value 2, where whole numbers from 0 to 1"),
        ([-1] * 16, "the value -1"),
        ([0.5] * 16, "the value 0.5"),
        ([float("nan")] * 16, "NaN"),
        (None, "NoneType"),
        ("0" * 16, "str"),
    ],
)
def test_a_wrong_output_is_an_error_and_never_a_score(output, cause):
    def broken(register):
        return output

    with pytest.raises(
        KbenchError, match=f"broken: the task function, for training input 0, returned {cause}"
    ):
        next(TaskCollection([broken]).tasks())
    _, eval_fn, _ = next(TaskCollection(task_list).tasks())
    with pytest.raises(KbenchError, match=f"not_: the solver, for test input 0, returned {cause}"):
        eval_fn(broken)


@pytest.mark.parametrize(
    ("declared", "cause"),
    [
        ({"shape": (2, 2, 2, 2)}, "1 to 3 lengths"),
        ({"shape": (100, 100)}, "past the limit of 4,096"),
        ({"categories": 1}, "categories"),
        ({"shape": 3, "template": [0, None]}, r"has shape \(2,\)"),
        ({"template": [[0, None], [0]]}, "should be a value"),
        ({"template": [2, None]}, "from 0 to 1"),
    ],
)
def test_a_bad_declaration_is_refused(declared, cause):
    with pytest.raises(KbenchError, match=cause):
        task(**declared)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("tasks.0.function=os.system", "'os.system' is not built in"),
        ("tasks.0.source=x", "either"),
        ("tasks.0.input.shape=[4]", "only 16 exist"),
        ("tasks.0.input.shape=[4,4]", "cannot take an input of shape [4, 4]"),
        ("tasks.0.output.shape=[15]", "where (15,) is expected"),
        ("settings.test_pairs=100001", "maximum of 100000"),
        ("settings.prompt.example={input}", "must hold {output}"),
    ],
)
def test_a_bad_protocol_is_refused(cli, change, cause):
    result = cli("protocol", "freeze", "minireason-v1", "--output", "p.json", "--set", change, status=2)
    assert cause in result.stderr
    assert not Path("p.json").exists()
