import ast
import functools
import hashlib
import json
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import kbench
from kbench.core.protocol import load_protocol
from kbench.runs.folder import RunFolder
from kbench.suites.mrcr import strict

RELEASED = "mrcr_v2p1_2needle_in_(4096,8192)_dynamic_fewshot_text_style_fast.csv"
SAVED = {
    "bom": {"encoding": "utf-8-sig"},
    "crlf rows": {"lineterminator": "\r\n"},
    "crlf throughout": {"newline": "\r\n"},
    "semicolons": {"delimiter": ";"},
    "index and order": {"columns": ["", "prediction", "view_ops", "answer", "queries"]},
    "needed columns only": {"columns": ["queries", "answer", "prediction"]},
}


def answered(rows):
    """Each row with a different share of its answer."""
    return [{**row, "": i, "prediction": row["answer"][: 40 * i + 5]} for i, row in enumerate(rows)]


def replay(protocol, file, **more):
    return kbench.run(protocol, "predictions", options={"file": file, "tools": False}, **more)


@pytest.mark.parametrize("style", ["text", "chat"])
@pytest.mark.parametrize("how", SAVED)
def test_a_file_as_people_save_it_gives_the_same_scores(exported, saved, scores, style, how):
    rows = answered(exported(style=style))
    expected = sum(strict(row["answer"], row["prediction"]) for row in rows) / len(rows)
    path = saved(rows, **SAVED[how])
    assert 0.1 < expected < 0.9
    assert scores(replay(path, path))["strict"] == pytest.approx(expected, abs=1e-12)
    assert scores(replay("small.json", path))["strict"] == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("style", ["text", "chat"])
def test_predictions_need_no_prompts_and_no_order(exported, saved, scores, style):
    rows = answered(exported(style=style))
    saved(rows[:3], "parts/a.csv", columns=["view_ops", "prediction"])
    saved(rows[:2:-1], "parts/b.CSV", columns=["prediction", "view_ops"])
    assert scores(replay("small.json", "parts")) == scores(replay("small.json", saved(rows)))


def test_scoring_predictions_is_an_ordinary_run_that_states_tools(cli, exported, saved, summary_of):
    path = saved(answered(exported()))
    command = ["run", "--protocol", path, "--model", "predictions", "-O", f"file={path}", "--output", "run"]
    assert "needs the option 'tools'" in cli(*command, status=2).stderr
    assert "must be true or false" in cli(*command, "-O", "tools=False", status=2).stderr
    cli(*command, "-O", "tools=true")
    assert summary_of("run")["model"]["disclosures"] == {"tools": True}
    assert "PASSED" in cli("verify", "run").stdout


def test_missing_predictions_never_leave_the_denominator(exported, saved):
    rows = answered(exported())
    with pytest.raises(
        kbench.KbenchError, match="no prediction for 3 of the 8 questions of t, first question 5"
    ):
        replay("small.json", saved(rows[:5]))
    rows[2]["queries"] = rows[2]["queries"][100:]
    with pytest.raises(kbench.KbenchError, match=r"no prediction for 1 of the 8 .* prompts changed"):
        replay("small.json", saved(rows))


def test_an_empty_prediction_scores_zero_with_a_warning(exported, saved, scores, caplog):
    rows = [{**row, "prediction": row["answer"] if i else ""} for i, row in enumerate(exported())]
    assert scores(replay("small.json", saved(rows)))["strict"] == 7 / 8
    assert "row 2: the prediction is empty" in caplog.text


def test_two_predictions_for_one_question_are_refused(exported, saved):
    rows = answered(exported())
    with pytest.raises(kbench.KbenchError, match=r"row 10 answers the same question as .* row 2"):
        replay("small.json", saved([*rows, {**rows[0], "prediction": "other"}]))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"queries": " "}, "`queries` is empty"),
        ({"answer": "Qx7Lm2Zp9RtK"}, "`answer` is 'Qx7Lm2Zp9RtK'"),
        ({"queries": "x" * 32_767}, "`queries` is cut at 32,767 characters"),
        ({"queries": '[{"role": "user", "content": "Wri'}, "the prompt starts like a JSON list"),
        ({"queries": '[{"role": "user"}]'}, "message 1 of the prompt lacks"),
    ],
)
def test_a_bad_row_is_named(cli, exported, saved, change, cause):
    rows = exported()
    rows[1] |= change
    assert f"data.csv: row 3: {cause}" in cli("run", "--protocol", saved(rows), status=2).stderr


def test_a_cut_file_and_a_missing_column_are_named(cli, exported, saved):
    path = saved(rows := exported())
    path.write_bytes(path.read_bytes()[:-2000])
    assert (
        "row 9 ends inside quotes. The file seems cut short"
        in cli("run", "--protocol", path, status=2).stderr
    )
    assert "no column 'answer'" in cli("run", "--protocol", saved(rows, columns=["queries"]), status=2).stderr
    with pytest.raises(kbench.KbenchError, match=r"data\.csv: row 1: no column 'prediction'"):
        replay("small.json", saved(rows))


def test_a_transcripts_questions_are_asked_together_and_scored_in_the_files_order(exported, saved):
    rows = [exported()[i] for i in (0, 4, 1, 5, 2)]
    asked = []

    class SecondRowOnly:
        def generate(self, prompts, max_tokens):
            asked.append([row["queries"] for row in rows].index(prompts[0]))
            return [rows[1]["answer"] if asked[-1] == 1 else ""]

    summary = kbench.run(saved(rows), SecondRowOnly(), output="run")
    assert asked == [0, 2, 4, 1, 3]
    assert summary["metrics"][0]["n"] == 3
    outcomes = RunFolder(Path("run")).read_outcomes(["file"])["file", "strict"]
    assert (outcomes.values.tolist(), outcomes.clusters.tolist()) == ([0, 1, 0, 0, 0], [0, 1, 0, 1, 2])


def test_the_released_tasks_name_deepminds_files():
    protocol = load_protocol("mrcr-v2")
    assert len(protocol.tasks) == 36
    assert protocol.sources["2needle_4K-8K"]["url"] == f"https://storage.googleapis.com/mrcr_v2/{RELEASED}"
    assert protocol.tracks == {"at_1M": ["8needle_512K-1M"], "upto_128K": ["8needle_upto_128K"]}
    assert "8needle_in_(524288,1048576)_" in protocol.sources["8needle_512K-1M"]["url"]


@pytest.fixture
def mirrored(exported, saved):
    """mrcr-v2 with its addresses on a loopback server, which holds one file; and the paths asked of it."""
    saved(exported({"tokens": [4096, 8192]}), f"served/{RELEASED}")
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            asked.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory="served")) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        text = json.dumps(load_protocol("mrcr-v2").document | {"name": "mirror"})
        text = text.replace(
            "https://storage.googleapis.com/mrcr_v2", f"http://127.0.0.1:{server.server_port}"
        )
        Path("mirror.json").write_text(text, encoding="utf-8")
        yield asked
        server.shutdown()


def test_only_the_chosen_file_is_downloaded_once_and_its_digest_recorded(cli, mirrored, summary_of):
    for model in ("oracle", "random-needle"):
        cli(
            "run", "--protocol", "mirror.json", "--task", "2needle_4K-8K", "--model", model, "--output", model
        )
    assert mirrored == [f"/{RELEASED}"]
    digest = hashlib.sha256(Path("served", RELEASED).read_bytes()).hexdigest()
    assert summary_of("oracle")["data_sha256"] == {"2needle_4K-8K": digest}
    cli("verify", "oracle")


def test_runs_on_different_bytes_neither_compare_nor_resume(cli, mirrored, exported, saved):
    command = [
        "run",
        "--protocol",
        "mirror.json",
        "--task",
        "2needle_4K-8K",
        "--data-dir",
        "served",
        "--output",
    ]
    cli(*command, "a")
    saved(exported({"tokens": [4096, 8192]}, seed=1), f"served/{RELEASED}")
    cli(*command, "b")
    assert "its data changed" in cli(*command, "a", status=2).stderr
    cli("diff", "a", "b", status=2)
    assert not mirrored


@pytest.mark.parametrize(
    ("spoil", "failing"),
    [
        (lambda r, other: {"answer": other["answer"]}, ["solver gets the answer"]),
        (
            lambda r, other: {"queries": r["queries"].replace(other["answer"][12:], r["answer"][12:])},
            ["needles are distinct"],
        ),
        (lambda r, other: {"num_relevant": "4"}, ["needle count is right"]),
        (lambda r, other: {"view_ops": other["view_ops"]}, ["last request is in the prompt"]),
        (
            lambda r, other: {"queries": r["queries"][:-20]},
            ["last request is in the prompt", "solver gets the answer"],
        ),
        (lambda r, other: {"context_len": "9,000"}, ["length is in range"]),
    ],
)
def test_each_self_check_can_fail(cli, exported, saved, spoil, failing):
    rows = exported({"tokens": [4096, 8192]})[:2]
    cli("inspect", "--protocol", saved(rows, RELEASED))
    rows[0] |= spoil(*rows)
    lines = cli("inspect", "--protocol", saved(rows, RELEASED), status=1).stdout.splitlines()
    assert [line.split("  ")[1] for line in lines if "1 of 2 fail, first row 2" in line] == failing


@pytest.mark.parametrize("style", ["text", "chat"])
def test_a_parquet_file_gives_the_scores_of_the_csv_file(cli, exported, saved, style):
    rows = answered([exported(style=style)[i] for i in (0, 4, 1, 5, 7, 2)])
    numbers = ("context_len", "answer_token_count", "num_relevant")
    lists = ("answer_context_position", "index_positions_of_seeds", "relevant_context_positions")
    typed = [row | {name: ast.literal_eval(row[name]) for name in (*numbers, *lists)} for row in rows]
    pq.write_table(pa.Table.from_pylist(typed), "data.parquet", row_group_size=4)
    from_csv, from_parquet = (
        replay(saved(rows), "data.csv"),
        replay("data.parquet", "data.parquet", output="run"),
    )
    assert (from_parquet["metrics"], from_parquet["details"]) == (from_csv["metrics"], from_csv["details"])
    assert 0 < from_csv["metrics"][0]["value"] < 1
    cli("verify", "run")
    cli("inspect", "--protocol", "data.parquet")
    cli("export", "--protocol", "data.parquet", "--output", "out")
    assert Path("out/file.parquet").read_bytes() == Path("data.parquet").read_bytes()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"queries": None}, "row 2: `queries` is empty"),
        ({"answer": b"x"}, "row 1: `answer` should be a string"),
    ],
)
def test_a_bad_parquet_row_is_named(cli, exported, change, cause):
    first, second, *_ = exported()
    pq.write_table(pa.Table.from_pylist([first, second | change]), "data.parquet")
    assert f"data.parquet: {cause}" in cli("run", "--protocol", "data.parquet", status=2).stderr


def test_a_file_that_changes_during_a_run_is_refused(exported, saved):
    rows = exported()

    class Editing:
        def generate(self, prompts, max_tokens):
            saved([{**row, "queries": row["queries"].replace("Write", "Wrote")} for row in rows])
            return [""]

    with pytest.raises(kbench.KbenchError, match=r"data\.csv: row 6 changed while it was in use"):
        kbench.run(saved(rows), Editing())
