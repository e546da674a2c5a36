from hypothesis import given
from hypothesis import strategies as st

from kbench.models.tokens import Row, trees

ROWS = st.lists(
    st.lists(st.integers(0, 2), min_size=2, max_size=9).map(lambda t: Row(tuple(t), 1)), max_size=12
)


@given(ROWS, st.integers(1, 30), st.integers(8, 40))
def test_each_token_sees_its_own_prefix_and_nothing_else(rows, width, most):
    packed = list(trees(rows, width, most))
    assert sorted(index for tree in packed for index in tree.paths) == list(range(len(rows)))
    for tree in packed:
        assert len(tree.tokens) <= most
        visible = tree.visible()
        for index, path in tree.paths.items():
            assert [tree.positions[node] for node in path] == list(range(len(rows[index].tokens) - 1))
            for depth, node in enumerate(path):
                seen = [token for token, shown in zip(tree.tokens, visible[node], strict=True) if shown]
                assert tuple(seen) == rows[index].tokens[: depth + 1]


@given(ROWS)
def test_a_prefix_is_read_once(rows):
    prefixes = {row.tokens[:end] for row in rows for end in range(1, len(row.tokens))}
    assert sum(len(tree.tokens) for tree in trees(rows, 1000, 1000)) == len(prefixes)


def test_options_stay_with_their_shots_however_long():
    rows = [Row((item,) * 100 + (option, 7, 7), 101) for item in range(3) for option in (8, 9)]
    assert [sorted(tree.paths) for tree in trees(rows, 16, 1000)] == [[0, 1], [2, 3], [4, 5]]
