"""The `openai:` back end against a scripted server, for what a real one does not do on demand."""

import json
import math
import re
import threading
from pathlib import Path

import pytest
from asking import embed, generate

from kbench.core.errors import KbenchError
from kbench.models.backends.openai import OpenAIModel, Server, score_of_row
from kbench.models.cache import ModelCache
from kbench.models.tokens import Row

KEY = "local-key-0123456789"


@pytest.fixture
def server(scripted_server):
    return scripted_server


@pytest.fixture
def model(server):
    return lambda **options: OpenAIModel("m", **{"base_url": server.url, "retries": 0, **options})


@pytest.fixture
def run(cli, server):
    rows = (
        {"context_options": [f"item {i} a", f"item {i} bb"], "continuation": "ends", "gold": 0}
        for i in range(50)
    )
    Path("items.jsonl").write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
    command = ["run", "--protocol", "items.jsonl", "--model", "openai:m", "-O", "retries=0"]
    return lambda *flags, status=0: cli(*command, "-O", f"base_url={server.url}", *flags, status=status)


def echo(body):
    """As vLLM answers: a BOS, a token a word, then one new token. Long prompts are less likely."""
    tokens = ["<s>", *re.findall(r" ?\S+", body["prompt"]), " new"]
    values = [None, *[-len(body["prompt"])] * (len(tokens) - 2), -1000]
    usage = {"prompt_tokens": len(tokens) - 1, "completion_tokens": 1}
    return {"choices": [{"logprobs": {"tokens": tokens, "token_logprobs": values}}], "usage": usage}


def in_turn(*replies):
    waiting = iter(replies)
    return lambda _: next(waiting)


def test_a_dry_run_sends_nothing(run, server):
    run("--dry-run")
    assert not server.requests


def test_only_the_continuation_is_scored(model, server):
    server.reply = echo
    assert model().loglikelihood([("a b", " c d"), ("a", " b")]) == [-14, -3]


def test_a_token_across_the_join_is_refused(model, server):
    server.reply = echo
    with pytest.raises(KbenchError, match="-O tokenizer=ID"):
        model().loglikelihood([("Ans", "wer")])


def test_an_echo_that_is_one_token_short_is_refused(model, server):
    # As llama-cpp-python answers for a model without a BOS, with every value one place out.
    logprobs = {"tokens": ["It", " was", " full", "."], "token_logprobs": [None, -9, -9, -9]}
    server.reply = lambda _: {"choices": [{"logprobs": logprobs}], "usage": {"completion_tokens": 1}}
    with pytest.raises(KbenchError, match="spell 'It was full', not the continuation"):
        model().loglikelihood([("It", " was full.")])


def test_a_prompt_sent_as_tokens_must_come_back_whole():
    def score(*values):
        return score_of_row({"choices": [{"logprobs": {"token_logprobs": values}}]}, Row((5, 6, 7, 8), 2))

    assert score(None, -1, -2, -4, -8) == score(None, -1, -2, -4) == -6
    assert score(None, -1, -2, -9999.0) == -math.inf
    for values in [(None, -1, -2), (None, -1, -1, -2, -4, -8), (None, -1, None, -4)]:
        with pytest.raises(KbenchError):
            score(*values)


@pytest.mark.parametrize("logprobs", [None, {"tokens": ["x"], "token_logprobs": [-1.0]}, {"content": [{}]}])
def test_a_server_that_ignores_echo_gives_no_score(run, server, logprobs):
    server.reply = lambda _: {"choices": [{"text": "x", "logprobs": logprobs}]}
    assert "cannot score" in run("--output", "run", status=2).stderr
    assert not Path("run/summary.json").exists()


def test_failures_leave_the_run_unfinished_and_no_answer_is_bought_twice(run, server, summary_of):
    server.reply = lambda body: server.raw(500) if re.match(r"item 2\d a", body["prompt"]) else echo(body)
    assert "answered 500" in run("--output", "run", status=2).stderr
    assert not Path("run/summary.json").exists()
    bought = {r["prompt"] for r in server.requests if not re.match(r"item 2\d a", r["prompt"])}
    assert 40 <= len(bought) < 90
    server.requests.clear()
    server.reply = echo
    run("--output", "run")
    assert len(server.requests) == 100 - len(bought)
    assert not bought & {request["prompt"] for request in server.requests}
    assert [(m["value"], m["n"]) for m in summary_of("run")["metrics"]] == [(1, 50)]


def test_answers_under_way_arrive_after_a_sibling_fails(model, server):
    together, failed = threading.Barrier(3, timeout=30), threading.Event()

    def reply(body):
        together.wait()
        if (prompt := body["messages"][0]["content"]) == "a":
            threading.Timer(0.2, failed.set).start()
            return server.raw(500)
        failed.wait(30)
        return server.chat(prompt.upper())

    server.reply, cache = reply, ModelCache(Path("cache"), "m")
    with pytest.raises(KbenchError, match="500"):
        generate(model(concurrency=3), ["a", "b", "c"], 5, cache)
    assert generate(model(), ["b", "c"], 5, cache) == ["B", "C"] and len(server.requests) == 3


def test_retry_after_is_honoured_and_usage_is_recorded(model, server):
    good = server.chat(
        "yes", prompt_tokens=7, completion_tokens=2, prompt_tokens_details={"cached_tokens": 4}
    )
    server.reply = in_turn(server.raw(429, headers={"Retry-After": "1"}), good)
    patient = model(retries=1)
    assert patient.generate(["p"], 5) == ["yes"]
    assert server.requests[1]["time"] - server.requests[0]["time"] >= 0.95
    assert patient.usage == {
        "requests": 1,
        "prompt_tokens": 7,
        "completion_tokens": 2,
        "reused_prompt_tokens": 4,
    }


@pytest.mark.parametrize("fault", [(500, b"{}", {}), (200, b'{"cho', {"Content-Length": 99})])
def test_a_passing_fault_is_retried(model, server, fault):
    server.reply = in_turn(fault, server.chat("yes"))
    assert model(retries=1).generate(["p"], 5) == ["yes"]


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ((200, b'{"cho', {"Content-Length": 99}), "no whole reply"),
        ((200, b'{"cho', {}), "cut short"),
        ((200, b"<html>Sign in</html>", {"Content-Type": "text/html"}), "no answer: <html>Sign in"),
        ({"error": {"message": "overloaded"}}, "no answer.*overloaded"),
        ({"choices": [{"message": {"content": "hal"}, "finish_reason": "abort"}]}, "no answer"),
        ({"choices": [{"message": {"content": None}, "finish_reason": None}]}, "no answer"),
        ((404, b"{}", {}), "ends in /v1"),
        ((400, b'{"error": {"message": "too long"}}', {}), "answered 400: too long"),
    ],
)
def test_a_broken_reply_is_an_error_and_not_an_answer(model, server, reply, cause):
    server.reply = lambda _: reply
    with pytest.raises(KbenchError, match=cause):
        model().generate(["p"], 5)


def test_a_timeout_names_its_option(model, server):
    over = threading.Event()
    server.reply = lambda _: over.wait(30) and server.chat("late")
    with pytest.raises(KbenchError, match="-O timeout="):
        model(timeout=0.05).generate(["p"], 5)
    over.set()


def test_null_and_length_limited_answers_are_kept_and_counted(model, server, caplog):
    replies = [(None, "length"), ("<think>hm", "length"), (None, "content_filter")]
    server.reply = in_turn(*(server.chat(*reply, completion_tokens=5) for reply in replies))
    reasoner = model(concurrency=1, strip_reasoning=True)
    assert reasoner.generate(["a", "b", "c"], 5) == ["", "<think>hm", ""]
    assert [reasoner.usage[name] for name in ("length_limited", "empty", "refused")] == [2, 2, 1]
    assert caplog.text.count("larger -O max_tokens") == 1


def test_a_server_that_truncates_is_caught_by_its_count(model, server):
    server.reply = lambda _: server.chat("yes", prompt_tokens=2048)
    with pytest.raises(KbenchError, match="read 2,048 tokens of a prompt of 5,000 words"):
        model().generate(["word " * 5000], 5)


def test_the_budget_counts_towards_the_context_and_nothing_is_sent(model, server):
    with pytest.raises(KbenchError, match="4,096 tokens at most, but a prompt needs 4,000 and 100 for"):
        generate(model(context_length=4096), ["short", "four" * 4000], 100)
    assert not server.requests


def test_the_budget_moves_to_the_field_that_the_server_asks_for(model, server):
    refusal = server.raw(400, {"error": {"message": "Use 'max_completion_tokens' instead."}})
    server.reply = lambda body: refusal if "max_tokens" in body else server.chat("yes")
    assert (
        model(concurrency=1, temperature=None, extra_body={"seed": 1}).generate(["a", "b"], 5) == ["yes"] * 2
    )
    assert [request.get("max_completion_tokens") for request in server.requests] == [None, 5, 5]
    assert server.requests[-1]["seed"] == 1 and "temperature" not in server.requests[-1]


def test_embeddings_are_placed_by_their_index(model, server):
    axes = {"a": [1, 0, 0], "bb": [0, 1, 0], "ccc": [0, 0, 1]}

    def reply(body):
        return {"data": [{"index": i, "embedding": axes[t]} for i, t in enumerate(body["input"]) if t][::-1]}

    server.reply = reply
    assert embed(model(batch_size=2), [*axes]).tolist() == [*axes.values()]
    assert sorted(len(request["input"]) for request in server.requests) == [1, 2]
    with pytest.raises(KbenchError, match="1 embeddings, not one for each of 2"):
        model().embed(["a", ""])


def test_the_key_is_sent_but_never_shown_or_stored(run, server, monkeypatch, files_of, tmp_path):
    monkeypatch.setenv("OPENAI_API_KEY", KEY + "\n")
    server.reply = lambda _: server.raw(401, {"error": {"message": f"{KEY} is wrong"}})
    shown = run(status=2).output
    assert "*** is wrong. Check the key in $OPENAI_API_KEY" in shown
    server.reply = echo
    shown += run().output + run("-O", f"api_key={KEY}", status=2).output
    shown += run("-O", f"key_variable={KEY}", status=2).output
    assert {request["key"] for request in server.requests} == {f"Bearer {KEY}"}
    assert KEY not in shown and not any(KEY.encode() in content for content in files_of(tmp_path).values())


def test_a_named_key_must_be_set(model):
    with pytest.raises(KbenchError, match=r"Set \$NO_SUCH_KEY"):
        model(key_variable="NO_SUCH_KEY").generate(["p"], 5)


def test_the_cache_key_holds_what_changes_an_answer_and_no_more(run, server):
    server.reply = echo
    for i, (option, asked) in enumerate(
        [("timeout=9", 2), ("concurrency=2", 0), ("temperature=1", 2), ("revision=b", 2)]
    ):
        server.requests.clear()
        run("--limit", 1, "-O", option, "--output", f"run{i}")
        assert len(server.requests) == asked


def test_an_address_from_the_environment_is_in_the_fingerprint(monkeypatch, server):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    assert server.url in OpenAIModel("m").fingerprint


@pytest.mark.parametrize(
    "options",
    [{"tools": "False"}, {"concurrency": 0}, {"temperature": "hot"}, {"extra_body": {"stream": True}}],
)
def test_a_bad_option_is_named(model, options):
    with pytest.raises(KbenchError, match=f"^{next(iter(options))} must be"):
        model(**options)


def test_an_address_needs_its_scheme():
    with pytest.raises(KbenchError, match="not an address"):
        Server("localhost:8000/v1", "KEY", 0, 1)
