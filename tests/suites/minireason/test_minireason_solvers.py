import runpy
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kbench import KbenchError
from kbench.suites.minireason import Form, Layout, Pair, RuleSearch, TaskCollection, task, task_list
from kbench.suites.minireason.baselines import Identity, Nearest, Random, Zeros
from kbench.suites.minireason.rules import Combinations

LOCAL = ("not_", "and_", "or_", "xor", "shift", "flip", "tile")


def pair_accuracies(functions, pairs=10, **options):
    tasks = TaskCollection(functions, pairs).tasks()
    return {name: eval_fn(RuleSearch(**options).fit(train))[1] for train, eval_fn, name in tasks}


def prepared(solver, given, expected):
    solver.prepare(Layout(given, expected))
    return solver


def test_rules_learns_the_one_and_two_bit_tasks_from_ten_pairs():
    scores = pair_accuracies([function for function in task_list if function.__name__ in LOCAL])
    assert scores == dict.fromkeys(LOCAL, 1.0)


def test_rules_learns_tasks_of_its_kind_that_are_in_no_protocol():
    def interleave(x):
        return [x[i // 2 + 8 * (i % 2)] for i in range(16)]

    def nand_of_mirror(x):
        return [1 - (x[i] & x[15 - i]) for i in range(16)]

    def implies_fifth(x):
        return [x[i] <= x[(i + 5) % 16] for i in range(16)]

    @task((3, 4), 5)
    def upside_down(grid):
        return grid[::-1]

    assert min(pair_accuracies([interleave, nand_of_mirror, implies_fifth, upside_down]).values()) >= 0.8


@pytest.mark.slow
@pytest.mark.parametrize("family", ["one bit, permuted", "two bits, shifted", "two bits, strided"])
def test_rules_learns_most_tasks_that_are_drawn_at_random(root, family):
    unseen = runpy.run_path(root / "examples/minireason_unseen.py")
    assert sum(score >= 0.8 for score in unseen["pair_accuracies"](family, 10, 10, seed=3)) > 5


def test_more_pairs_settle_a_task_with_no_pattern(root):
    unseen = runpy.run_path(root / "examples/minireason_unseen.py")
    assert unseen["pair_accuracies"]("two bits, scattered, a gate for each", 1, 60, seed=3) == [1.0]


def test_rules_gives_the_commonest_value_where_no_narrow_rule_fits():
    @task(8, output_shape=1)
    def many(x):
        return [sum(x) > 2]

    [(train, eval_fn, _)] = TaskCollection([many], 100).tasks()
    assert eval_fn(RuleSearch().fit(train)) == eval_fn(lambda x: [1])


def test_no_solver_imports_the_task_functions():
    code = "import sys, kbench.suites.minireason.rules; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "minireason.baselines" in modules
    assert not [name for name in modules.split() if "minireason" in name and "functions" in name]


@given(st.integers(1, 150), st.sampled_from([2, 3, 300]), st.integers(1, 12), st.integers(0, 99))
def test_nearest_agrees_with_counting_differences(cells, categories, count, seed):
    rng = np.random.default_rng(seed)
    *inputs, query = map(tuple, rng.choice([0, 1, categories - 1], (count + 1, cells)).tolist())
    pairs = [Pair(given, (i,)) for i, given in enumerate(inputs)]
    expected = min(pairs, key=lambda pair: sum(map(int.__ne__, pair.input, query))).output
    assert prepared(Nearest(), Form((cells,), categories), Form((1,), 12)).fit(pairs)(query) == expected


@given(st.integers(0, 3), st.integers(1, 120), st.integers(0, 99))
def test_the_fits_are_the_cells_that_determine_the_output(arity, count, seed):
    inputs = np.random.default_rng(seed).integers(0, 3, (count, 4))
    outputs = inputs[:, seed % 4] * inputs[:, seed % 3] % 2
    expected = {
        wires
        for wires in np.ndindex((4,) * arity)
        if len({(*row[list(wires)], value) for row, value in zip(inputs, outputs, strict=True)})
        == len({tuple(row[list(wires)]) for row in inputs})
    }
    assert sorted(map(tuple, Combinations(inputs, 3, arity).fitting(outputs).wires.tolist())) == sorted(
        expected
    )


@given(
    st.sampled_from([(1,), (3,), (2, 2), (1, 2, 2)]), st.integers(2, 4), st.integers(0, 30), st.integers(0, 9)
)
def test_rules_gives_a_valid_register_for_any_data(shape, categories, count, seed):
    rng = np.random.default_rng(seed)
    pairs = [Pair(rng.integers(0, categories, shape), rng.integers(0, 2, (2, 1))) for _ in range(count)]
    predict = prepared(RuleSearch(beam=1), Form(shape, categories), Form((2, 1), 2)).fit(pairs)
    assert predict(np.full(shape, categories - 1)) in {((a,), (b,)) for a in (0, 1) for b in (0, 1)}


def test_identity_and_zeros_fill_an_output_of_another_form():
    forms = Form((3,), 5), Form((2, 2), 3)
    assert prepared(Identity(), *forms).fit([])((2, 4, 1)) == ((2, 0), (1, 0))
    assert prepared(Zeros(), *forms).fit([])((2, 4, 1)) == ((0, 0), (0, 0))


def test_random_is_at_chance_and_repeatable():
    train, eval_fn, _ = next(TaskCollection(task_list).tasks())
    first, again, other = (eval_fn(Random(seed).fit(train)) for seed in (0, 0, 1))
    assert first == again != other
    assert first[0] == pytest.approx(0.5, abs=0.04)


@pytest.mark.parametrize("options", [{"beam": 0}, {"arity": 4}, {"beam": "wide"}])
def test_bad_options_are_refused(options):
    with pytest.raises(KbenchError, match="must be a whole number"):
        RuleSearch(**options)
