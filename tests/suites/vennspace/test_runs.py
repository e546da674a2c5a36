import json
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from kbench.core.protocol import load_protocol
from kbench.core.summary import Result, read_summary


@pytest.fixture
def run(cli, mine):
    def invoke(output, *flags, status=0):
        return cli("run", "--protocol", mine, "--output", output, *flags, status=status)

    return invoke


def calls():
    path = Path("calls.txt")
    sizes = [int(line) for line in path.read_text(encoding="utf-8").split()] if path.exists() else []
    path.unlink(missing_ok=True)
    return sizes


def test_no_digit_depends_on_workers_or_batch_size(run, files_of, summary_of):
    run("a")
    run("b", "--batch-size", 1)
    run("c", "--batch-size", 100, "--workers", 2)
    for part in ("outcomes", "tables"):
        assert files_of(f"a/{part}") == files_of(f"b/{part}") == files_of(f"c/{part}")
    assert summary_of("a")["metrics"] == summary_of("c")["metrics"]


def test_a_run_verifies_without_the_model_or_the_trial_table_and_holds_no_text(run, cli, mine):
    run("run")
    Path("data").mkdir()
    for name in ("train.csv", "test.csv"):
        Path("data", name).write_bytes((mine.parent / name).read_bytes())
    cli("verify", "run", "--data-dir", "data")
    assert not any("word" in str(pq.read_table(path).to_pydict()) for path in Path("run").rglob("*.parquet"))


def test_a_cached_rerun_embeds_nothing_and_gives_what_no_cache_gives(run, embedder, summary_of):
    model = embedder()
    run("cold", "--model", model)
    assert calls() == [512, 280]
    run("warm", "--model", model)
    assert calls() == []
    run("none", "--model", model, "--no-cache")
    run("other", "--model", model, "-O", "scale=3")
    cold, warm, none, other = map(summary_of, ("cold", "warm", "none", "other"))
    assert cold["usage"] == other["usage"] == {"cache_hits": 0, "cache_misses": 792}
    assert warm["usage"] == {"cache_hits": 792, "cache_misses": 0}
    assert cold["metrics"] == warm["metrics"] == none["metrics"] != other["metrics"]


def test_a_kill_loses_one_batch_at_most(run, embedder, mine, summary_of):
    model = embedder('if os.path.exists("doomed") and os.path.getsize("calls.txt") > 12: os._exit(9)')
    Path("doomed").touch()
    flags = ["--model", model, "--batch-size", "100"]
    command = [sys.executable, "-m", "kbench", "run", "--protocol", mine, "--output", "run", *flags]
    assert subprocess.run(command, capture_output=True, check=False).returncode == 9
    before = calls()
    assert len(before) > 2
    manifest = pq.read_table("run/tables/tickets/manifest_test.parquet")
    assert (len(manifest), manifest.column_names) == (312, ["row", "label", "label_name", "key"])
    Path("doomed").unlink()
    run("run", *flags)
    assert sum(before) + sum(calls()) == 792 + 100
    run("whole", "--model", model, "--no-cache")
    assert summary_of("run")["metrics"] == summary_of("whole")["metrics"]


ONE_ROW = 'vectors[[text.startswith("t3 test2 ") for text in texts]] = '


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (ONE_ROW + "np.nan", "tickets: embed returned NaN for row 27 of test"),
        (ONE_ROW + "np.inf", "tickets: embed returned infinity for row 27 of test"),
        (ONE_ROW + "0", "tickets: embed returned only zeros for row 27 of test"),
        ("vectors = vectors[1:]", "returned shape (511, 12), where (512, d) is expected"),
        ("vectors = vectors[:, :0]", "returned 0 dimensions"),
        ("vectors = vectors[:, : len(texts) // 100]", "2 dimensions for one text and 5 for another"),
    ],
)
def test_a_bad_vector_is_an_error_and_never_a_score(run, embedder, lines, message):
    assert message in " ".join(run("run", "--model", embedder(lines), status=2).stderr.split())
    assert not Path("run/summary.json").exists()


def test_a_bad_batch_is_not_cached(run, embedder):
    model = embedder('if os.path.exists("broken"): vectors[-1] = 0')
    Path("broken").touch()
    run("run", "--model", model, status=2)
    Path("broken").unlink()
    run("run", "--model", model)
    assert calls() == [512, 512, 280]


def test_the_size_and_type_of_vectors_do_not_matter(run, embedder, summary_of):
    scaled = ["pass", "vectors *= 70000.0", "vectors = (vectors * 1e300).tolist()", "vectors *= 1e-300"]
    for i, lines in enumerate(scaled):
        run(f"run{i}", "--model", embedder(lines))
        assert summary_of(f"run{i}")["metrics"] == summary_of("run0")["metrics"]


def test_a_limit_takes_the_first_trials_and_embeds_only_their_texts(run, embedder, cli, mine):
    run("few", "--model", embedder(), "--limit", 2)
    assert sum(calls()) < 792
    run("all", "--model", embedder())
    for name in load_protocol(mine).metrics:
        few, whole = (pq.read_table(f"{folder}/tables/tickets/{name}.parquet") for folder in ("few", "all"))
        assert few.to_pylist() == whole[:2].to_pylist()
    cli("verify", "few", "--data-dir", mine.parent)


def test_another_seed_draws_other_trials_over_the_same_vectors(run, embedder, summary_of):
    run("pinned", "--model", embedder())
    run("fresh", "--model", embedder(), "--seed", 1234)
    pinned, fresh = summary_of("pinned"), summary_of("fresh")
    assert (fresh["deviations"], fresh["usage"]["cache_misses"]) == (["seed=1234"], 0)
    assert fresh["data_sha256"] != pinned["data_sha256"]
    assert fresh["metrics"] != pinned["metrics"]


def test_the_example_beats_chance(run, root, summary_of):
    run("run", "--model", f"{root / 'examples' / 'vennspace_words.py'}:Words", "-O", "dimensions=512")
    assert summary_of("run")["metrics"][0]["value"] > 0.3


def test_an_endpoints_answers_are_kept_when_another_request_fails(run, scripted_server, summary_of):
    answered, broken = [], [True]

    def reply(body):
        if broken and len(answered) >= 128:
            return scripted_server.raw(400, {"error": {"message": "no"}})
        answered.extend(body["input"])
        vectors = [[float(int(text.split()[0][1:]) == i) for i in range(12)] for text in body["input"]]
        return {"data": [{"index": i, "embedding": vector} for i, vector in enumerate(vectors)]}

    scripted_server.reply = reply
    flags = ["--model", "openai:embedder", "-O", f"base_url={scripted_server.url}", "-O", "concurrency=1"]
    run("run", *flags, status=2)
    broken.clear()
    run("run", *flags)
    assert len(answered) == 792
    assert [metric["value"] for metric in summary_of("run")["metrics"]] == [1, 1, 1, 0, 1]


def test_the_report_names_the_most_confused_intents(run, embedder, mine):
    # Labels 3 and 4 share a vector, so each loses half of its 20 queries to the other.
    lines = 'vectors = np.eye(12)[[int(text.split()[0][1:].replace("4", "3")) for text in texts]]'
    run("run", "--model", embedder(lines))
    protocol = load_protocol(mine)
    chart, table = protocol.suite.exhibits([Result("mine", protocol, read_summary(Path("run")))])
    assert table.rows == [("mine", "intent_03", "intent_04", 10), ("mine", "intent_04", "intent_03", 10)]
    assert chart.panels[0].series[0].points[0].value == pytest.approx(11 / 12)


def test_the_published_entry_is_the_published_table(root, expected):
    path = root / "reference" / "vennspace-v1" / "embeddinggemma-published" / "entry.json"
    table = {}
    for metric in json.loads(path.read_text(encoding="utf-8"))["summary"]["metrics"]:
        table.setdefault(metric["task"], {})[metric["name"]] = {k: metric[k] for k in ("value", "interval")}
    assert table == expected["published"]
