import pytest
from hypothesis import given
from hypothesis import strategies as st

from kbench.core import seeds
from kbench.core.errors import KbenchError
from kbench.suites.schema.items import Item, Question, Style, draw_shots

CUP = Item(("because the jug", "because the cup"), 1, "was full.")
VAN = Item(("so the van", "so the bridge"), 0, "stopped.")


def numbered(groups):
    return [Item((f"a{group}", f"b{group}"), 0, f"end {row}") for row, group in enumerate(groups)]


def test_a_shot_keeps_its_space_and_the_continuation_has_one():
    assert Question(0, VAN, (CUP, CUP)).pairs(Style()) == [
        ("because the cup was full.\nbecause the cup was full.\nso the van", " stopped."),
        ("because the cup was full.\nbecause the cup was full.\nso the bridge", " stopped."),
    ]
    assert Question(0, VAN, ()).pairs(Style())[0] == ("so the van", " stopped.")


@pytest.mark.parametrize(
    ("delimiter", "pair"),
    [
        (" => ", ("Go on.|because the cup => was full.|so the van =>", " stopped.")),
        ("", ("Go on.|because the cupwas full.|so the van", "stopped.")),
    ],
)
def test_the_item_is_written_as_its_shots_are(delimiter, pair):
    assert Question(0, VAN, (CUP,)).pairs(Style("Go on.", "|", delimiter))[0] == pair


def test_three_rows_allow_two_shots_and_not_three():
    items = numbered(range(3))
    assert [sorted(rows) for rows in draw_shots(items, 2, 1234, "f")] == [[1, 2], [0, 2], [0, 1]]
    with pytest.raises(KbenchError, match="f: item 1 needs 3 shots, but only 2 items"):
        draw_shots(items, 3, 1234, "f")


def test_a_row_with_the_same_options_is_no_shot_in_any_order_case_or_spacing():
    twin = Item(("Because  the CUP", "because the jug"), 1, "was empty.")
    assert draw_shots([CUP, twin, VAN], 1, 1234, "f")[:2] == [[2], [2]]


def test_neighbouring_seeds_draw_unrelated_shots():
    first, second = (draw_shots(numbered(range(200)), 1, seed, "f") for seed in (1234, 1235))
    for shift in (-1, 0, 1):
        assert sum(first[row] == second[row + shift] for row in range(1, 199)) < 8


@given(st.lists(st.integers(0, 5), max_size=12), st.integers(1, 4), st.integers(0, 99))
def test_shots_are_drawn_as_the_docs_say(groups, count, seed):
    groups = [10, 11, *groups, 12, 13, 14]
    for row, found in enumerate(draw_shots(numbered(groups), count, seed, "f")):
        allowed = [other for other, group in enumerate(groups) if group != groups[row]]
        bits, expected = seeds.stream(seed, "schema", "shots", row), []
        while len(expected) < count:
            if (shot := allowed[(int(bits.random_raw()) >> 32) * len(allowed) >> 32]) not in expected:
                expected.append(shot)
        assert found == expected
