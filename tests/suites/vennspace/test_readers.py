import csv
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kbench.core.errors import KbenchError
from kbench.suites.vennspace import corpus

ROWS = [("Where is my card?", "arrival"), ('Café, "crème"; 5 €', "fees"), ("007", "3")]
CLEAN = 'text,label\nWhere is my card?,arrival\n"Café, ""crème""; 5 €",fees\n007,3\n'
in_one_folder = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def read(content, name="rows.csv"):
    if content is not None:
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return corpus.read_rows(Path(name), None, "train", ("text", "label"))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r").rstrip(),
        CLEAN.replace("text,label", "TEXT , Label").replace('",f', '", f').replace(",3", ",3.0 "),
        CLEAN.replace("\n", "\n\n,\n"),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("007", "text,label\n007"),
        "Tickets, by label\n\n" + CLEAN,
        'sep=;\nid;label;text\n1;arrival;Where is my card?\n2;fees;"Café, ""crème""; 5 €"\n3;3;007\n',
        'text\tlabel\nWhere is my card?\tarrival\nCafé, "crème"; 5 €\tfees\n007\t3\n',
        '"label", "text"\narrival, Where is my card?\nfees, "Café, ""crème""; 5 €"\n3, 007\n',
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(content):
    assert read(content) == ROWS


_texts = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=12).filter(str.strip)
_rows = st.lists(st.tuples(_texts, st.from_regex(r"[a-z]_[a-z]", fullmatch=True)), min_size=1, max_size=5)


@in_one_folder
@given(_rows, st.sampled_from(",;\t|"))
def test_every_format_gives_back_the_texts_as_they_stand(rows, separator):
    with Path("rows.CSV").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([("text", "label"), *rows])
    objects = [{"label": label, "Text": text, "other": 1} for text, label in rows]
    pq.write_table(pa.Table.from_pylist(objects), "rows.parquet")
    lines = "\ufeff" + "\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in objects)
    assert read(None, "rows.CSV") == read(lines, "rows.jsonl") == read(None, "rows.parquet") == rows


@in_one_folder
@given(
    st.lists(
        st.sampled_from([*'",;\n\r{}[]: \0a1', "text", "label", "text,label\n", '{"text":', '"label":'])
    ),
    st.sampled_from(["rows.csv", "rows.jsonl", "rows.parquet"]),
)
def test_any_content_gives_rows_or_a_message(pieces, name):
    try:
        assert all(text.strip() and label for text, label in read("".join(pieces), name))
    except KbenchError as error:
        assert str(error).startswith(f"{name}: ")


@pytest.mark.parametrize("size", [131_073, 40_000_000])
def test_a_long_cell_is_read_whole(size):
    assert len(read("text,label\n" + "a,b\n" * 30 + "x" * size + ",b\n")[-1][0]) == size


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", CLEAN + "Hello, world,fees\n", "row 5 has 3 cells, but the header has 2. Put a text"),
        ("a.csv", CLEAN + '"never closed,fees\nmore,fees\n', "row 5 ends inside quotes"),
        ("a.csv", 'text,label\n"two\nlines",a\n,b\n', "row 3: the text is empty"),
        ("a.csv", CLEAN + "no label\n", "row 5 has 1 cells, but the header has 2"),
        ("a.csv", CLEAN + "no label,\n", "row 5: the label is empty"),
        ("a.csv", "Title\ntext,category\n", "row 2: no column 'label'. It has: text, category"),
        ("a.csv", "text,label,label\n", "2 columns are named 'label'"),
        ("a.csv", "text,label\n", "there are no rows"),
        ("a.csv", "", "is empty"),
        ("a.csv", CLEAN.encode("utf-16"), "Save it as UTF-8"),
        ("a.csv", CLEAN.encode("cp1252"), "Save it as UTF-8"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text": "b"', "line 2: column 13: not valid JSON"),
        ("a.jsonl", "[" * 200_000, "line 1: nested too deeply"),
        ("a.jsonl", '{"text": "a", "label": ["x", "y"]}', "is not a string or a whole number"),
        ("a.jsonl", '{"text": "a", "label": NaN}', "is not a string or a whole number"),
        ("a.jsonl", '{"text": "\\ud83d", "label": 1}', "surrogate"),
        ("a.parquet", CLEAN, "not a readable Parquet file"),
        ("a.xlsx", CLEAN, 'Give the task a "format"'),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_refused_with_its_place_and_cause(name, content, message):
    with pytest.raises(KbenchError, match=f"^{name}: .*{message}"):
        read(content, name)


def test_too_many_rows_are_refused(monkeypatch):
    monkeypatch.setattr(corpus, "MAX_ROWS", 2)
    with pytest.raises(KbenchError, match="more rows than the limit of 2"):
        read(CLEAN)


def test_clinc_puts_out_of_scope_rows_last_and_leaves_out_validation():
    path = Path("clinc.json")
    document = {"oos_test": [["c", "oos"]], "val": [["v", "x"]], "test": [["a", "x"], ["b", "y"]]}
    path.write_text(json.dumps(document), encoding="utf-8")
    assert corpus.read_rows(path, "clinc", "test", ()) == [("a", "x"), ("b", "y"), ("c", "oos")]
    with pytest.raises(KbenchError, match="not CLINC's format"):
        corpus.read_rows(path, "clinc", "train", ())
