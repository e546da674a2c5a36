import json
import math
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kbench
from kbench.core.errors import KbenchError
from kbench.core.protocol import load_protocol
from kbench.core.summary import Result, read_summary
from kbench.suites.schema.baselines import Ngram
from kbench.suites.schema.scoring import credit


class Model:
    def __init__(self, score, **attributes):
        self.score, self.calls = score, []
        vars(self).update(attributes)

    def loglikelihood(self, pairs):
        self.calls.append(pairs)
        return [self.score(*pair) for pair in pairs]


@pytest.fixture
def items(root):
    return shutil.copy(root / "examples" / "schema_items.jsonl", "mine.jsonl")


@pytest.fixture
def two_tasks(cli, items):
    tasks = [{"name": f"t{shots}", "source": "mine", "shots": shots} for shots in (0, 3)]
    cli("protocol", "freeze", items, "--output", "sub/mine.json", "--set", f"tasks={json.dumps(tasks)}")
    return "sub/mine.json"


def accuracy(protocol, model, **flags):
    return [metric["value"] for metric in kbench.run(protocol, model, progress=False, **flags)["metrics"]]


def test_the_released_protocol_never_changes():
    protocol = load_protocol("winograd-v1")
    assert protocol.sha256 == "edb291a7481337cf72d7d156e07e3a32a90a9b851486f2063327ee3f2a819cbd"
    assert protocol.tracks["zero_shot"] == ["wsc273_0shot", "winogrande_0shot"]


@pytest.mark.parametrize(
    ("scores", "gold", "expected"),
    [
        ([-1, -2], 0, 1),
        ([-1, -2], 1, 0),
        ([-1, -1], 1, 1 / 2),
        ([-1, -3, -1], 0, 1 / 2),
        ([-1, -3, -1], 1, 0),
    ],
)
def test_the_best_options_share_the_credit(scores, gold, expected):
    assert credit(scores, gold) == expected


def test_constant_scores_give_chance(items):
    summary = kbench.run(items, "constant")
    assert summary["metrics"][0]["value"] == pytest.approx((4 / 2 + 1 / 3) / 5)
    assert summary["details"]["mine"] == {"chance": pytest.approx(7 / 15), "ties": 5}


def test_a_model_that_knows_the_answers_scores_one_at_any_batch_size(two_tasks):
    right = ("cup was full.", "jug was empty.", "bridge was too low.", "van was too tall.", "moth flew")
    for size in (None, 2):
        model = Model(lambda context, end: -1.0 + f"{context.split()[-1]}{end}".startswith(right))
        assert accuracy(two_tasks, model, batch_size=size) == [1, 1]
        assert [len(pairs) for pairs in model.calls] == ([4, 4, 3] if size else [11]) * 2


@pytest.mark.parametrize("value", [math.nan, -math.inf])
def test_a_value_that_is_not_finite_stops_the_run_and_is_not_cached(items, value):
    with pytest.raises(KbenchError, match=r"mine: loglikelihood returned (NaN|infinity) for row 3"):
        accuracy(items, Model(lambda _, end: value if "tall" in end else -1.0, fingerprint="f"))
    mended = Model(lambda *_: -1.0, fingerprint="f")
    accuracy(items, mended)
    assert len(mended.calls[0]) == 11


def test_too_few_values_are_an_error(items):
    with pytest.raises(KbenchError, match=r"shape \(10,\), where \(11,\) is expected"):
        accuracy(items, Model(None, loglikelihood=lambda pairs: [0.0] * 10))


def test_long_prompts_are_refused_before_any_work_naming_the_tasks_that_fit(two_tasks):
    model = Model(lambda *_: 0.0, context_length=20, count_tokens=lambda text: len(text.split()))
    with pytest.raises(KbenchError, match=r"20 tokens at most.* t3 \(\d+\).*These fit: --task t0$"):
        accuracy(two_tasks, model)
    assert not model.calls
    assert len(accuracy(two_tasks, model, tasks="t0")) == 1


def test_the_cache_serves_the_same_prompts_and_no_others(two_tasks):
    def usage(output, fingerprint="f", **flags):
        model = Model(lambda context, _: -len(context), fingerprint=fingerprint)
        return kbench.run(two_tasks, model, output=output, **flags)["usage"]

    assert usage("a") == {"cache_hits": 0, "cache_misses": 22}
    assert usage("b") == {"cache_hits": 22, "cache_misses": 0}
    assert usage("c", "g")["cache_hits"] == 0
    assert usage("d", seed=5, tasks="t3")["cache_misses"] > 0


def test_a_run_verifies_resumes_and_stores_no_text(cli, root, two_tasks, summary_of):
    command = ["run", "--protocol", two_tasks, "--model", f"{root}/examples/schema_words.py:Recency"]
    cli(*command, "--output", "run")
    first = summary_of("run")
    cli("verify", "run")
    cli(*command, "--output", "run")
    assert summary_of("run") == first
    [unit] = Path("run/outputs/t3").iterdir()
    assert pq.read_table(unit).column_names == ["row", "loglikelihoods"]


def test_a_frozen_protocol_notices_a_changed_item(cli, items, two_tasks):
    Path(items).write_bytes(Path(items).read_bytes().replace(b'"gold": 0', b'"gold": 1'))
    assert "pins" in cli("run", "--protocol", two_tasks, status=2).stderr


def test_a_file_given_by_name_is_the_one_read(cli, items, summary_of):
    Path("data").mkdir()
    Path("data", items).write_text(Path(items).read_text(encoding="utf-8") * 2, encoding="utf-8")
    cli("run", "--protocol", items, "--data-dir", "data", "--output", "run")
    assert summary_of("run")["metrics"][0]["n"] == 5


@pytest.mark.parametrize("limit", ["MAX_DRAWS", "MAX_CHARACTERS"])
def test_a_task_past_a_limit_is_refused(cli, two_tasks, monkeypatch, limit):
    monkeypatch.setattr(f"kbench.suites.schema.items.{limit}", 14)
    assert "past the limit of 14" in cli("run", "--protocol", two_tasks, "--task", "t3", status=2).stderr


def test_only_shots_can_be_reseeded(cli, items):
    assert "nothing to reseed" in cli("run", "--protocol", items, "--seed", 1, status=2).stderr


def test_a_task_must_name_a_source(cli, items):
    result = cli("protocol", "freeze", items, "--output", "p.json", "--set", "tasks.0.source=mien", status=2)
    assert "tasks[0].source: 'mien' is not among the sources" in result.stderr


def test_exported_prompts_score_as_the_task_does(cli, two_tasks):
    cli("export", "--protocol", two_tasks, "--output", "out", "--task", "t3")
    direct, exported = Model(lambda *_: 0.0), Model(lambda *_: 0.0)
    accuracy(two_tasks, direct, tasks="t3")
    accuracy("out/t3.jsonl", exported)
    assert direct.calls == exported.calls


def test_the_figure_shows_accuracy_by_shots_above_chance(two_tasks):
    values, protocol = accuracy(two_tasks, "ngram", output="run"), load_protocol(two_tasks)
    [chart] = protocol.suite.exhibits([Result("ngram", protocol, read_summary(Path("run")))])
    [panel] = chart.panels
    assert [(point.x, point.value) for point in panel.series[0].points] == [*zip("03", values, strict=True)]
    assert panel.levels == {"chance": pytest.approx(7 / 15)}


@given(st.text("ab ", max_size=12), st.integers(1, 4))
def test_the_ngram_baseline_is_a_distribution_over_bytes(context, order):
    seen = Ngram(order).loglikelihood([(context, byte) for byte in "ab z"])
    assert sum(map(math.exp, seen[:3])) + 253 * math.exp(seen[3]) == pytest.approx(1)
