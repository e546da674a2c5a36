import csv
import io
import re

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from kbench.core.summary import Metric
from kbench.leaderboard.standings import Rank
from kbench.pages.tables import (
    Code,
    PageTable,
    Score,
    as_csv,
    as_latex,
    as_markdown,
    latex_text,
    markdown_text,
)

MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])
SCORE = Score(Metric("t", "m", 1 / 3, (0.25, 0.5), "wilson", 9), Rank(["other"], ["a", "b"], True))
texts = st.text("\\`*_{}[]()<>#+-=.!|&~$%^@:;'\" \n\tab12", min_size=1, max_size=12).filter(str.strip)


def sheet(*cells):
    return PageTable("s", "Title", "Caption", [f"c{i}" for i in range(len(cells))], [cells])


@given(texts, st.sampled_from([str, Code]))
@example("<script>", str)
@example("a|b", Code)
@example("50%_x_", str)
def test_any_text_in_a_markdown_cell_renders_as_itself(text, kind):
    cells = [
        token for token in MARKDOWN.parse(as_markdown(sheet(kind(text), "end"))) if token.type == "inline"
    ]
    assert {child.type for child in cells[2].children} <= {"text", "code_inline"}
    assert "".join(child.content for child in cells[2].children).split() == text.split()
    assert cells[3].content == "end"


@given(texts)
@example("12. item")
@example("# heading")
def test_any_text_is_a_plain_markdown_paragraph(text):
    _, inline, _ = tokens = MARKDOWN.parse(markdown_text(text))
    assert tokens[0].type == "paragraph_open"
    assert [(child.type, child.content) for child in inline.children] == [("text", " ".join(text.split()))]


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1+2", "@SUM(A1)", " =1", "\t1"])
def test_a_spreadsheet_is_not_handed_a_formula(text):
    [heading], [cell] = csv.reader(io.StringIO(as_csv(PageTable("s", "", "", [text], [[text]]))))
    assert heading == cell == "'" + text


def test_csv_keeps_other_text_and_every_digit():
    heading, row = csv.reader(io.StringIO(as_csv(sheet('a,"b"\nc|50%_x', -0.5, SCORE, None))))
    assert heading == ["c0", "c1", "c2", "c2 low", "c2 high", "c2 ties", "c3"]
    assert row == ['a,"b"\nc|50%_x', "-0.5", repr(1 / 3), "0.25", "0.5", "a,b", ""]


@pytest.mark.parametrize(
    ("text", "latex"),
    [
        ("50%_x", r"50\%\_x"),
        ("a|b", r"a\textbar{}b"),
        ("<script>", r"\textless{}script\textgreater{}"),
        (r"\input{f}", r"\textbackslash{}input\{f\}"),
        ("--task ≥ [1]", r"-{}-task $\geq$ {[}1{]}"),
    ],
)
def test_latex_is_escaped(text, latex):
    assert latex_text(text) == latex


@given(texts)
def test_no_special_character_reaches_latex_bare(text):
    known = r'\\text[a-z]+\{"?\}|\\[#$%&_{}]|\{[][*]?\}'
    assert not re.search(r"[][\\#$%&_{}~^<>|\n]", re.sub(known, "", latex_text(text)))


def test_a_wide_table_is_cut_into_latex_tables_that_each_name_the_row():
    latex = as_latex(sheet("model", *[SCORE] * 21))
    assert latex.count(r"\textbf{0.3333}\textsuperscript{a,b}") == latex.count("[0.2500, 0.5000]") == 21
    assert latex.count("\nmodel & ") == latex.count(r"\begin{table}") == 5
    twice = PageTable("s", "", "", list("abcdefgh"), [["model", over, *[SCORE] * 6] for over in "NL"])
    assert as_latex(twice).count("\nmodel & L & ") == 2
