import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kbench.core.errors import KbenchError
from kbench.suites.schema import items
from kbench.suites.schema.items import Item, read_items

ROW = {"context_options": ["because the cup", "because the jug"], "continuation": "was full.", "gold": 1}
ITEM = Item(("because the cup", "because the jug"), 1, "was full.")
LINE = json.dumps(ROW)


def read(content):
    Path("items.jsonl").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_items(Path("items.jsonl"))


@pytest.mark.parametrize(
    "content",
    [
        f"\ufeff{LINE}\r\n{LINE}\r\n",
        f"\n{LINE}\n \n\n{LINE}",
        f"{LINE}\r{LINE}\r",
        LINE.replace("gold", "Gold") + "\n" + LINE,
        json.dumps({**ROW, "gold": 1.0, "id": 7}) + "\n" + LINE,
        LINE.replace('"was', '" was').replace('cup"', 'cup "') + "\n" + LINE,
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(content):
    assert read(content) == [ITEM, ITEM]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"gold": 2}, "gold is 2, out of range: the options count from 0 to 1"),
        ({"gold": -1}, "gold is -1, out of range"),
        ({"gold": True}, "gold should be a whole number"),
        ({"gold": "1"}, "without quotes"),
        ({"gold": float("nan")}, "gold should be a whole number"),
        ({"context_options": ["one"], "gold": 0}, "needs 2 to 100 options, but context_options has 1"),
        ({"context_options": ["a"] * 101}, "needs 2 to 100 options"),
        ({"context_options": "ab"}, "should be a list of strings"),
        ({"context_options": ["a", 5]}, r"context_options\[1\] should be a string, not 5"),
        ({"context_options": ["a", None]}, r"context_options\[1\] is empty"),
        ({"context_options": ["a", ""]}, r"context_options\[1\] is empty"),
        ({"continuation": " "}, "continuation is empty"),
        ({"continuation": "\ud800"}, "half of a surrogate pair"),
    ],
)
def test_a_bad_row_is_named_with_its_line_and_cause(change, cause):
    with pytest.raises(KbenchError, match=f"items.jsonl: line 3: .*{cause}"):
        read(f"{LINE}\n\n{json.dumps(ROW | change)}\n")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("\n", "there are no rows"),
        (LINE[:40], "line 1: column .* not valid JSON"),
        (f"[{LINE}]", "no list around them"),
        (LINE.replace("gold", "golds"), "no column 'gold'. Did you mean 'golds'"),
        (LINE[:-1] + ', "gold": 0}', "'gold' stands twice"),
        ("[" * 100_000, "nested too deeply"),
        (f"{LINE}\n".encode() + "café".encode("cp1252"), "line 2: not UTF-8"),
    ],
    ids=["empty", "cut", "list", "misspelt", "repeat", "deep", "encoding"],
)
def test_a_bad_file_is_refused_with_its_cause(content, cause):
    with pytest.raises(KbenchError, match=cause):
        read(content)


@pytest.mark.parametrize("limit", ["MAX_BYTES", "MAX_ITEMS"])
def test_a_file_past_a_limit_is_refused(monkeypatch, limit):
    monkeypatch.setattr(items, limit, 1)
    with pytest.raises(KbenchError, match=r"limit of 1 bytes|more rows than the limit of 1"):
        read(f"{LINE}\n{LINE}")


_TEXT = st.text(st.characters(codec="utf-8") | st.sampled_from("\u2028\x85\n\r"), min_size=1).map(
    "a{}z".format
)


@given(
    st.lists(st.tuples(st.lists(_TEXT, min_size=2, max_size=4), _TEXT), min_size=1, max_size=3), st.booleans()
)
def test_any_text_survives_being_written_and_read(rows, escaped):
    lines = ({"context_options": options, "continuation": end, "gold": 1} for options, end in rows)
    found = read("\n".join(json.dumps(line, ensure_ascii=escaped) for line in lines))
    assert found == [Item(tuple(options), 1, end) for options, end in rows]


@given(st.binary(max_size=60))
def test_any_bytes_are_refused_by_the_files_name(tmp_path_factory, content):
    (path := tmp_path_factory.getbasetemp() / "any.jsonl").write_bytes(b'{"gold":' + content)
    with pytest.raises(KbenchError, match=r"any\.jsonl: line"):
        read_items(path)
