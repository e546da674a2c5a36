import pytest
from hypothesis import given
from hypothesis import strategies as st

from kbench.suites.mrcr import prompts
from kbench.suites.mrcr.baselines import Oracle, RandomNeedle, RandomReply
from kbench.suites.mrcr.prompts import parse_last_request

MARKER = "Qx7Lm2Zp9RtK"
TRIPLETS = st.tuples(
    st.sampled_from(["poem", "short story", "note about town"]),
    st.sampled_from(["St. Ives", "rain in april", "life in a city", 'the "café"', "a\\b]"]),
    st.sampled_from(["plain", "mock in a hurry"]),
)
REPLIES = (
    st.lists(st.sampled_from(["naïve", "\n\n", '"so"', " ", "User:", "\\", "😀", "]"]), max_size=6)
    .map(lambda parts: f"A{''.join(parts)}.")
    .filter(lambda reply: "\n\nUser: " not in reply)
)


def prompt(style, turns, ordinal, triplet):
    style = prompts.STYLES[style]
    body = "".join(style.turn(prompts.request(own), reply) for own, reply in turns)
    return style.opening() + body + style.ending(prompts.last_request(MARKER, ordinal, triplet))


@given(
    st.sampled_from(["text", "chat"]),
    st.lists(st.tuples(TRIPLETS, REPLIES), min_size=1, max_size=8),
    st.data(),
)
def test_the_oracle_finds_any_turn_of_any_conversation(style, turns, data):
    at = data.draw(st.integers(0, len(turns) - 1))
    triplet, reply = turns[at]
    ordinal = [own for own, _ in turns[:at]].count(triplet)
    cell = prompt(style, turns, ordinal, triplet)
    assert Oracle().generate([prompts.as_text(cell)], 9) == [MARKER + reply]
    assert parse_last_request(cell).text == prompts.last_request(MARKER, ordinal, triplet)


def test_replies_in_the_worked_examples_are_not_needles():
    triplet = ("tweet", "bread", "playful")
    text = prompt("text", [(triplet, "Crumbs.")], 0, triplet)
    assert text.count(prompts.request(triplet)) == 3
    assert Oracle().generate([text], 9) == [f"{MARKER}Crumbs."]


def test_a_new_transcript_of_the_same_length_is_read_anew():
    triplet = ("poem", "rain", "plain")
    asked = [prompt("text", [(triplet, reply)], 0, triplet) for reply in ("One.", "Two.")]
    assert Oracle().generate(asked, 9) == [f"{MARKER}One.", f"{MARKER}Two."]


@pytest.mark.parametrize("model", [Oracle, RandomNeedle, RandomReply])
def test_a_prompt_with_no_answer_gets_an_empty_one(model):
    assert model().generate(["Hello", prompt("text", [], 1, ("poem", "rain", "plain"))], 9) == ["", ""]


def test_the_noise_models_copy_evenly_from_the_needles_or_from_all_replies():
    wanted, other = ("poem", "rain", "plain"), ("poem", "snow", "plain")
    text = prompt("text", [(wanted, "A"), (other, "B"), (wanted, "C"), (other, "D")], 0, wanted)
    for model, expected in ((RandomNeedle, "AC"), (RandomReply, "ABCD")):
        copied = [model(seed).generate([text], 9)[0].removeprefix(MARKER) for seed in range(400)]
        assert set(copied) == set(expected)
        assert [copied.count(reply) / 400 for reply in expected] == pytest.approx(
            [1 / len(expected)] * len(expected), abs=0.07
        )
