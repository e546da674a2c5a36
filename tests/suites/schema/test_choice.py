import json
import re
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kbench
from kbench.suites.schema.choice import Choice, ChoiceStyle, orders, parse_answer
from kbench.suites.schema.items import Item, Question

STEM = "Jim, a nurse, comforted Kevin because "
ITEM = Item((STEM + "Jim", STEM + "Kevin"), 1, "was so upset.")
CHOICE = Choice.of(ITEM, 0)


@pytest.mark.parametrize(
    "answer",
    [
        *(
            "B",
            " b\n",
            "B.",
            "(B)",
            "[b]",
            "B)",
            "**B**",
            "`B`",
            "'B'",
            "B. Kevin",
            "**B. Kevin**",
            "B Kevin",
        ),
        *("The answer is (b).", "Answer: B", "**Answer:** B", "The correct answer is:\n\n**B. Kevin**"),
        *(
            r"$\boxed{B}$",
            r"\boxed{\text{B}}",
            "<answer>B</answer>",
            '{"answer": "B"}',
            "Option B",
            "I'd say B.",
        ),
        *(
            "Kevin",
            "kevin.",
            '"Kevin"',
            "The answer is Kevin.",
            "Kevin was so upset.",
            "Kevin, as Jim helps.",
        ),
        *("B, because a friend comforts him.", "B is right: Jim is not upset.", "I think **B** fits best."),
        "Jim, a nurse, comforted Kevin because Kevin was so upset.",
        "One comforts a person who is sad.\n\nB",
        "The answer is A. Wait, no. The answer is B.",
        "B\n\nExplanation: option A is wrong.",
        "B. Kevin\n\nExplanation: The correct answer is B. Kevin because",
        " B\n\nWhich option fills the blank?\n\nAnn paid Sue as ___ owed.\nA. Ann\nB. Sue\nAnswer: A",
    ],
)
def test_an_answer_is_read_as_models_write_it(answer):
    assert parse_answer(answer, CHOICE) == 1


@pytest.mark.parametrize(
    "answer", ["A", "a", "A. Jim", "A Jim", "A is right.", "It is (A).", "Jim", "Answer: a."]
)
def test_the_first_letter_is_read_too(answer):
    assert parse_answer(answer, CHOICE) == 0


@pytest.mark.parametrize(
    "answer",
    [
        *(
            "",
            "C",
            "(C)",
            "A or B",
            "A and B",
            "A/B",
            "A, B",
            "(A) or (B)",
            "Jim or Kevin",
            "Jim, or Kevin",
            "Both.",
        ),
        *(
            "A. Jim\nB. Kevin",
            "A. Jim\n\nB. Kevin",
            "A. Kevin",
            "The answer is A or B.",
            "A. Jim or B. Kevin",
        ),
        *(
            "A person who is upset gets comfort.",
            "The answer is a name.",
            "I cannot tell.",
            "B.C. is a place",
        ),
        *("The answer is not A.", "It is not (A).", "A is wrong.", "Option A is not right.", "Jimmy"),
        "Jim, a nurse, comforted Kevin because",
        "Jim, a nurse, comforted Kevin because ___ was so upset.\nA. Jim\nB. Kevin",
    ],
)
def test_an_answer_that_names_no_single_option_is_unparsed(answer):
    assert parse_answer(answer, CHOICE) is None


def test_an_option_that_begins_another_or_has_an_article_is_told_apart():
    choice = Choice.of(Item(("He took the cup", "He took the cup lid", "He took a bowl"), 0, "away."), 0)
    answers = ["cup", "The cup lid.", "A bowl", "He took the cup lid away.", "C"]
    assert [parse_answer(answer, choice) for answer in answers] == [0, 1, 2, 1, 2]


@given(st.text("ABCab ().*\n:_é", max_size=12) | st.text(max_size=20))
def test_any_text_names_an_option_or_none(answer):
    assert parse_answer(answer, CHOICE) in (0, 1, None)


def test_the_prompt_has_the_sentence_with_a_blank_and_the_options_in_both_orders():
    head = f"Which option fills the blank? Answer with its letter only.\n\n{STEM}___ was so upset.\n"
    assert ChoiceStyle().prompts(Question(0, ITEM, ())) == [
        f"{head}A. Jim\nB. Kevin\nAnswer:",
        f"{head}A. Kevin\nB. Jim\nAnswer:",
    ]


@given(st.lists(st.text("ab {}", min_size=1).map(str.strip).filter(bool), min_size=2, max_size=4), st.data())
def test_every_order_holds_the_same_sentences_and_each_letter_is_right_once(options, data):
    item = Item(tuple(options), data.draw(st.integers(0, len(options) - 1)), "end")
    assert sorted(choice.gold for choice in orders(item)) == list(range(len(options)))
    for choice in orders(item):
        assert all(choice.options)
        assert (choice.before + choice.options[choice.gold]).split() == options[item.gold].split()


def test_shots_are_answered_rightly_with_letters_in_turn():
    prompt, _ = ChoiceStyle("{sentence}\n{options}\n=").prompts(Question(0, ITEM, (ITEM, ITEM)))
    assert re.findall(r"A\. (\w+)\nB\. (\w+)\n= (\w)", prompt) == [
        ("Kevin", "Jim", "A"),
        ("Jim", "Kevin", "B"),
    ]


class Knowing:
    """Passes the letter and the words of the option that starts with "right" through a template."""

    def __init__(self, template="{0}", **attributes):
        self.template, self.prompts = template, []
        vars(self).update(attributes)

    def generate(self, prompts, max_tokens):
        self.prompts += prompts
        return [self.template.format(*re.findall(r"(?m)^(\w)\. (right.*)", text)[-1]) for text in prompts]


@pytest.fixture
def own(cli):
    """Freeze a user's 40 items as a choice protocol."""

    def freeze(*changes, options=2, status=0):
        rows = []
        for i in range(40):
            texts = [f"Item {i} has {'right' if k == i % 2 else 'other'}{k}" for k in range(options)]
            rows.append(json.dumps({"context_options": texts, "continuation": "in it.", "gold": i % 2}))
        Path("items.jsonl").write_text("\n".join(rows), encoding="utf-8")
        flags = [word for change in ("suite=schema-choice", *changes) for word in ("--set", change)]
        result = cli("protocol", "freeze", "items.jsonl", "--output", "own.json", *flags, status=status)
        return result.stderr if status else "own.json"

    return freeze


def accuracy(summary):
    return summary["metrics"][0]["value"]


@pytest.mark.parametrize("options", [2, 4])
def test_a_model_that_always_says_a_gets_exactly_chance(own, options):
    summary = kbench.run(own(options=options))
    assert (accuracy(summary), summary["metrics"][0]["n"]) == (1 / options, 40)
    assert summary["details"]["items"]["letters"] == {"A": 40 * options}


@pytest.mark.parametrize("template", ["**{0}**", "{1}", "\ud800 The answer is ({0})."])
def test_a_right_model_scores_one_and_its_run_verifies_and_reports(cli, own, template):
    assert accuracy(kbench.run(own("tasks.0.shots=2"), Knowing(template), output="run")) == 1
    cli("verify", "run")
    cli("report", "run", "--output", "report.html")
    assert "A: 40, B: 40" in Path("report.html").read_text(encoding="utf-8")


def test_unparsed_answers_score_zero_and_are_counted(own):
    summary = kbench.run(own(), Knowing("No idea."))
    assert accuracy(summary) == 0 and summary["metrics"][0]["interval"][1] > 0.08
    assert summary["details"]["items"] == {"chance": 0.5, "answers": 80, "unparsed": 80, "letters": {}}


@pytest.mark.parametrize(
    ("template", "expected"), [("<think>The answer is Z.</think>\n{0}", 1), ("<think>The answer is {0}.", 0)]
)
def test_reasoning_is_stripped_and_kept_raw(own, template, expected):
    assert accuracy(kbench.run(own(), Knowing(template, strip_reasoning=True), output="run")) == expected
    assert pq.read_table("run/outputs/items")["answer"][0].as_py().startswith(b"<think>")


def test_an_over_long_prompt_is_refused_before_any_work_and_the_budget_counts(own):
    kbench.run(own(), Knowing(context_length=124, count_tokens=lambda text: 100))
    with pytest.raises(kbench.KbenchError, match=r"of items \(124\)"):
        kbench.run(own(), model := Knowing(context_length=123, count_tokens=lambda text: 100))
    assert not model.prompts


@pytest.mark.parametrize("returned", [["A"], [None] * 8])
def test_a_wrong_output_is_an_error_and_never_a_score(own, returned):
    with pytest.raises(kbench.KbenchError, match="items: generate returned"):
        kbench.run(own(), Knowing(generate=lambda prompts, max_tokens: returned))


def test_the_cache_key_has_the_prompt_and_the_budget_and_not_the_batch(own):
    def asked(protocol, output, batch_size=None, **attributes):
        model = Knowing(fingerprint="1", **attributes)
        assert accuracy(kbench.run(protocol, model, output=output, batch_size=batch_size)) == 1
        return len(model.prompts)

    assert [asked(own(), "a"), asked(own(), "b", 1), asked(own(), "c", 3, max_tokens=5)] == [80, 0, 80]
    assert asked(own('settings={"prompt": "{sentence}\\n{options}"}'), "d") == 80


def test_failed_requests_leave_the_run_unfinished_and_resumable(cli, own, scripted_server, summary_of):
    server = scripted_server
    model = ["--model", "openai:m", "-O", f"base_url={server.url}", "-O", "retries=0"]
    command = ["run", "--protocol", own(), *model, "--output", "run"]
    server.reply = lambda body: server.raw(500) if "Item 35 " in str(body) else server.chat("B")
    cli(*command, status=2)
    assert not Path("run/summary.json").exists()
    server.reply = lambda body: server.chat("B")
    cli(*command)
    assert accuracy(summary_of("run")) == 0.5 and len(server.requests) <= 82
    assert "Nothing is left to do" in cli(*command).stderr


def test_a_choice_run_is_never_compared_with_one_by_likelihood(cli, own):
    kbench.run(own(), output="choice")
    kbench.run("items.jsonl", "constant", output="likelihood")
    cli("diff", "choice", "likelihood", status=2)


def test_a_protocol_that_cannot_be_asked_is_refused(own):
    assert "more options than the limit of 26" in own(options=27, status=2)
    assert "must hold {options} exactly once" in own('settings={"prompt": "{sentence}"}', status=2)
    assert "needs 40 shots" in own("tasks.0.shots=40", status=2)


def test_the_export_has_each_prompt_with_its_right_letter(cli, own):
    cli("export", "--protocol", own(), "--output", "out")
    rows = [json.loads(line) for line in Path("out/items.jsonl").read_text(encoding="utf-8").splitlines()]
    assert Knowing().generate([row["prompt"] for row in rows], 1) == [row["answer"] for row in rows]
    assert len(rows) == 80


@pytest.mark.real
def test_the_released_protocol_gives_the_first_option_one_half(data_dir):
    summary = kbench.run("winograd-choice-v1", data_dir=data_dir)
    assert [(m["value"], m["n"]) for m in summary["metrics"] if m["name"] == "accuracy"] == [
        (0.5, 273),
        (0.5, 1267),
    ]


@pytest.mark.real
def test_a_chat_server_answers_in_form(root, cli, llama_server):
    items = root / "examples/schema_items.jsonl"
    cli("protocol", "freeze", items, "--output", "own.json", "--set", "suite=schema-choice")
    summary = kbench.run("own.json", "openai:smol", options={"base_url": llama_server("-c", "8192")}, limit=2)
    assert summary["details"]["schema_items"]["unparsed"] == 0 and summary["usage"]["prompt_tokens"] > 200
