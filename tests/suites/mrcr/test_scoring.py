import json
from difflib import SequenceMatcher
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kbench.suites.mrcr import lenient, strict

CASES = json.loads(Path(__file__).with_name("expected.json").read_text(encoding="utf-8"))
MARKER = "Qx7Lm2Zp9RtK"
# Long enough for autojunk, with both common and rare characters.
TEXTS = st.lists(
    st.sampled_from(["the ", "tide ", "\n", " ", "é", "Z", "ledger of fog " * 8]), max_size=40
).map("".join)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["case"])
def test_the_worked_cases(case):
    assert strict(case["answer"], case["prediction"]) == pytest.approx(case["strict"], abs=1e-9)
    assert lenient(case["answer"], case["prediction"]) == pytest.approx(case["lenient"], abs=1e-9)


@given(TEXTS, TEXTS)
def test_the_ratio_is_exactly_difflibs(target, text):
    expected = SequenceMatcher(None, target.strip(), text.strip(), autojunk=True).ratio()
    assert strict(f" {MARKER}{target}", f"\n{MARKER}{text}") == expected
    assert lenient(MARKER + target, f"Sure! {MARKER} no, {MARKER}{text}") == expected


@given(TEXTS, TEXTS)
def test_nothing_counts_without_the_marker(target, text):
    assert strict(MARKER + target, text) == lenient(MARKER + target, text) == 0
    assert strict(MARKER + target, f"x{MARKER}{target}") == 0
