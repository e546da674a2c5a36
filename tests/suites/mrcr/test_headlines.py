import math
from dataclasses import replace

import numpy as np
import pytest

import kbench
from kbench.core.intervals import wilson
from kbench.core.protocol import load_protocol
from kbench.core.summary import Metric, Result, parse_summary
from kbench.suites.base import headlines_of

SYNTH = load_protocol("mrcr-synth-v1")


@pytest.fixture
def headlines(variant):
    """The headlines of a result with these strict scores, each of 64 groups."""
    summary = parse_summary(kbench.run(variant()), "run")

    def of(values, protocol=SYNTH):
        metrics = [Metric(task, "strict", v, wilson(v, 64), "wilson", 64) for task, v in values.items()]
        result = Result("m", protocol, replace(summary, metrics=tuple(metrics)))
        return {(h.track, h.name): h for h in headlines_of(result)}

    return of


def falling(*values):
    """For each needle count, from 8K to 128K."""
    return dict(zip(SYNTH.tracks["upto_128K"], values * 3, strict=True))


def test_the_effective_length_is_where_strict_falls_to_three_quarters(headlines):
    got = headlines(falling(1, 1, 0.9, 0.6, 0.2))
    assert list(got) == [("upto_128K", "effective_length"), ("upto_128K", "mean_strict")]
    length, mean = got.values()
    assert length.value == pytest.approx(32_768 * math.sqrt(2))
    assert 32_768 < length.interval[0] < length.value < length.interval[1] < 65_536
    assert mean.interval[0] < mean.value == pytest.approx(0.74) and mean.interval[1] > 0.74


def test_copying_any_needle_has_no_length_and_a_perfect_model_no_end(headlines):
    key = ("upto_128K", "effective_length")
    assert headlines(falling(*[0.51] * 5))[key].text == "< 8,192"
    assert headlines(falling(*[1] * 5))[key].text == "≥ 131,072"


def test_the_intervals_cover_the_truth(headlines):
    rng, truth = np.random.default_rng(0), falling(0.98, 0.92, 0.8, 0.6, 0.3)
    draws = [headlines({task: rng.binomial(64, p) / 64 for task, p in truth.items()}) for _ in range(300)]
    for key, true in headlines(truth).items():
        assert (
            0.92 <= np.mean([got[key].interval[0] <= true.value <= got[key].interval[1] for got in draws]) < 1
        )


def test_a_task_alone_keeps_its_interval_and_has_no_length(headlines):
    [(key, mean)] = headlines({"8needle_upto_128K": 0.25}, load_protocol("mrcr-v2")).items()
    assert key == ("upto_128K", "mean_strict") and mean.interval == pytest.approx(wilson(0.25, 64))


def test_lengths_outside_a_complete_track_count_up_to_the_first_gap(headlines):
    tasks = {"8needle_4K-8K": 1, "8needle_8K-16K": 0.5, "8needle_32K-64K": 1, "2needle_4K-8K": 1}
    got = headlines(tasks, load_protocol("mrcr-v2"))
    assert {key: h.value for key, h in got.items()} == {
        ("8needle_to_16384", "effective_length"): pytest.approx(8192 * math.sqrt(2)),
        ("8needle_to_16384", "mean_strict"): 0.75,
    }


def test_a_run_prints_its_headlines(cli, variant):
    path = variant({"name": "a"}, {"name": "b", "tokens": [2048, 4096]})
    assert "≥ 4,096" in cli("run", "--protocol", path, "--model", "oracle").stdout
