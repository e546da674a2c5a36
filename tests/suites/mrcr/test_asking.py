import json
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import kbench
from kbench.core.protocol import load_protocol
from kbench.core.summary import Result, parse_summary
from kbench.suites.mrcr.baselines import Oracle


class Scripted:
    """Passes the right answer through `edit`, and remembers its calls."""

    def __init__(self, edit=str, **attributes):
        self.edit, self.calls = edit, []
        vars(self).update(attributes)

    def generate(self, prompts, max_tokens):
        self.calls.append((prompts, max_tokens))
        return [self.edit(answer) for answer in Oracle().generate(prompts, max_tokens)]


def stored(folder):
    rows = (pq.read_table(path).to_pylist()[0] for path in sorted(Path(folder).glob("outputs/*/*.parquet")))
    return [row["prediction"].decode(errors="surrogatepass") for row in rows]


def test_the_default_model_is_noise_and_only_the_oracle_has_tools(variant):
    noise, oracle = kbench.run(variant()), kbench.run(variant(), "oracle")
    assert (noise["model"]["id"], noise["model"]["disclosures"]) == ("random-needle", {"tools": False})
    assert oracle["model"]["disclosures"] == {"tools": True}
    assert kbench.run(variant(), Scripted())["model"]["disclosures"] == {"tools": False}


def test_the_needle_group_is_the_unit_of_the_interval():
    [metric, _] = kbench.run("mrcr-synth-v1", Scripted(lambda _: ""), tasks="2needle_4K-8K")["metrics"]
    assert metric["n"] == 64
    assert metric["interval"] == pytest.approx([0, 0.0566], abs=5e-5)


def test_a_run_verifies_stores_no_prompt_and_repeats_for_free(cli, variant, summary_of):
    command = ["run", "--protocol", variant(), "--model", "oracle", "--output", "run"]
    assert "To do: 8 requests of about 1" in cli(*command).stderr
    first = summary_of("run")
    assert "Nothing is left to do" in cli(*command).stderr
    assert summary_of("run") == first
    assert "PASSED" in cli("verify", "run").stdout
    tables = "".join(str(pq.read_table(path).to_pylist()) for path in Path("run").rglob("*.parquet"))
    assert "Write a " not in tables + Path("run/summary.json").read_text(encoding="utf-8")


def test_a_dry_run_forecasts_and_asks_nothing(cli, variant, exported, scripted_server):
    tokens = sum(int(row["context_len"]) for row in exported())
    model = ["--model", "openai:m", "-O", f"base_url={scripted_server.url}"]
    out = cli("run", "--protocol", variant(), *model, "--dry-run", "--output", "run").stdout
    assert f"8 requests of about {tokens:,} tokens" in out
    assert not scripted_server.requests and not Path("run").exists()


def test_a_failing_server_leaves_the_run_unfinished_and_only_the_rest_is_asked(cli, variant, scripted_server):
    server = scripted_server
    model = ["--model", "openai:m", "-O", f"base_url={server.url}", "-O", "retries=0", "-O", "concurrency=1"]
    command = ["run", "--protocol", variant(), *model, "--no-cache", "--output", "run"]
    server.reply = lambda body: server.chat("a\0\ud83d") if len(server.requests) != 6 else server.raw(500)
    cli(*command, status=2)
    assert len(stored("run")) == 5 and not Path("run/summary.json").exists()
    assert "3 requests" in cli(*command).stderr
    assert len(server.requests) == 9
    assert stored("run") == ["a\0\ud83d"] * 8


def test_answers_survive_a_kill_without_the_cache(cli, variant):
    Path("model.py").write_text(
        "import os, pathlib\n"
        "class Model:\n"
        "    def generate(self, prompts, max_tokens):\n"
        "        with open('calls', 'ab') as calls:\n"
        "            calls.write(b'.' * len(prompts))\n"
        "        if os.path.getsize('calls') == 4:\n"
        "            os._exit(9)\n"
        "        return ['\\ud800\\0\\r\\n\\U0001f600'] * len(prompts)\n",
        encoding="utf-8",
    )
    command = ["run", "--protocol", variant(), "--model", "model.py:Model", "--no-cache", "--output", "run"]
    assert subprocess.run([sys.executable, "-m", "kbench", *command], capture_output=True).returncode == 9
    assert len(stored("run")) == 3
    cli(*command)
    assert Path("calls").stat().st_size == 9
    assert stored("run") == ["\ud800\0\r\n😀"] * 8
    cli("verify", "run")


def test_the_cache_key_has_the_prompt_and_the_budget(variant):
    def calls(output, seed=None, **attributes):
        kbench.run(variant(), model := Scripted(fingerprint="1", **attributes), output=output, seed=seed)
        return [budget for _, budget in model.calls]

    assert calls("first") == [256] * 8
    assert calls("again") == []
    assert calls("budget", max_tokens=999) == [999] * 8
    assert calls("seed", seed=5) == [256] * 8


@pytest.mark.parametrize(
    ("wrap", "strip", "expected"),
    [
        ("<think>Which?</think>\n{}", True, {"strict": 1, "lenient": 1}),
        ("<think>Which?</think>\n{}", False, {"strict": 0, "lenient": 1}),
        ("<think>Perhaps {}", True, {"strict": 0, "lenient": 0}),
    ],
)
def test_reasoning_is_stripped_only_if_declared_and_kept_raw(cli, variant, scores, wrap, strip, expected):
    assert (
        scores(kbench.run(variant(), Scripted(wrap.format, strip_reasoning=strip), output="run")) == expected
    )
    assert all(text.startswith("<think>") for text in stored("run"))
    cli("verify", "run")


@pytest.mark.parametrize(
    ("returned", "cause"),
    [([None], "NoneType for row 0"), (["a", "b"], "2 answers for 1"), ("a", "a list of strings is expected")],
)
def test_a_wrong_output_is_an_error_and_never_a_score(variant, returned, cause):
    with pytest.raises(kbench.KbenchError, match=f"t: generate returned .*{cause}"):
        kbench.run(variant(), Scripted(generate=lambda prompts, max_tokens: returned))


def test_chat_style_goes_to_chat_or_else_becomes_one_text(variant, scores):
    seen = []
    kbench.run(variant(style="chat"), Scripted(chat=lambda chats, max_tokens: seen.extend(chats) or [""]))
    assert len(seen) == 8
    assert [message["role"] for message in seen[0][:3]] == ["user", "user", "assistant"]
    assert seen[0][1]["content"].startswith("Write a ")
    assert seen[0][-1]["content"].startswith("User: Prepend ")
    assert scores(kbench.run(variant(style="chat"), model := Scripted()))["strict"] == 1
    assert model.calls[0][0][0].startswith("Here are some examples")


def test_over_long_prompts_are_refused_before_any_work_naming_what_fits(variant):
    path = variant({"name": "short"}, {"name": "long", "tokens": [4096, 6000]})
    with pytest.raises(kbench.KbenchError, match=r"of long \(5,.* estimates\. These fit: --task short$"):
        kbench.run(path, model := Scripted(context_length=4096))
    assert not model.calls
    with pytest.raises(kbench.KbenchError, match=r"these may fit: short\."):
        kbench.run(path, model, tasks="long")


def test_the_models_own_count_and_the_budget_decide_to_the_token(variant, exported):
    longest = max(len(row["queries"].split()) for row in exported())
    words = {"count_tokens": lambda text: len(text.split())}
    kbench.run(variant(), Scripted(context_length=longest + 256, **words))
    with pytest.raises(kbench.KbenchError, match=rf"of t \({longest + 256:,}\).* includes 256"):
        kbench.run(variant(), Scripted(context_length=longest + 255, **words))


@pytest.mark.slow
def test_workers_give_the_same_numbers(variant):
    alone, shared = (kbench.run(variant(), workers=n, output=f"run{n}") for n in (1, 2))
    assert alone["metrics"] == shared["metrics"]


def test_the_example_model_copies_the_latest_needle(root, variant, scores):
    summary = kbench.run(variant(), f"{root / 'examples/mrcr_model.py'}:Latest")
    assert 0.5 <= scores(summary)["strict"] < 0.55


def test_the_chart_has_the_noise_rates_and_keeps_tools_apart(variant):
    path = variant(
        {"name": "b", "tokens": [2048, 4096]},
        {"name": "a"},
        {"name": "c", "needles": 4, "tokens": [2048, 4096]},
    )
    protocol = load_protocol(path)
    summaries = {
        model: json.loads(json.dumps(kbench.run(path, model))) for model in ("oracle", "random-needle")
    }
    results = [Result(model, protocol, parse_summary(summary, model)) for model, summary in summaries.items()]
    without, with_tools = protocol.suite.exhibits(results)
    assert [panel.levels for panel in without.panels] == [
        {"any needle": n, "any reply": 0.01} for n in (0.51, 0.27)
    ]
    assert [series.label for series in without.panels[0].series] == ["random-needle"]
    assert [(point.x, point.value) for point in with_tools.panels[0].series[0].points] == [
        (2048, 1),
        (4096, 1),
    ]
    assert "not scores on DeepMind's data" in without.caption
