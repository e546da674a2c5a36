import os
import subprocess
import sys
from dataclasses import replace

import pytest

import kbench
from kbench.core import shipped
from kbench.core.errors import KbenchError, require
from kbench.pages.terminal import print_run


def test_help_imports_nothing_heavy():
    log = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "kbench", "--help"], capture_output=True, text=True
    )
    imported = {line.split("|")[-1].strip() for line in log.stderr.splitlines()}
    assert log.returncode == 0 and "click" in imported
    assert not imported & {"numpy", "pyarrow", "scipy", "jsonschema", "rich", "matplotlib"}


def test_list_names_protocols_tasks_models_and_options(cli):
    listed = cli("list").stdout
    for word in (*shipped.protocols(), "N1024_L8_V16", "window (default)", "bits=4096", "hf:ID"):
        assert word in listed


def test_an_unknown_protocol_gets_the_nearest_name(cli):
    assert "Did you mean 'keyed-v1'?" in cli("run", "--protocol", "keyed_v1", status=2).stderr


def test_a_missing_extra_names_its_install_command():
    with pytest.raises(KbenchError, match=r'pip install "\.\[cluster\]"'):
        require("not_installed_anywhere", "cluster")


def test_the_table_shows_every_value_with_its_interval(cli, small, summary_of):
    table = cli(
        "run", "--protocol", small, "--workers", 1, "-O", "bits=256", "--output", "out", "--all"
    ).stdout
    for metric in summary_of("out")["metrics"]:
        [row] = [line for line in table.splitlines() if line.startswith(metric["task"])]
        assert "{:.4f} [{:.4f}, {:.4f}]".format(metric["value"], *metric["interval"]) in row


def test_results_are_utf8_whatever_the_locale():
    command = [sys.executable, "-m", "kbench", "protocol", "show", "vennspace-v1"]
    shown = subprocess.run(command, env={**os.environ, "PYTHONIOENCODING": "cp1251"}, capture_output=True)
    assert "Temčinas" in shown.stdout.decode()


def test_a_run_says_what_came_from_the_cache_and_what_was_no_answer(root, capsys):
    result = kbench.load(root / "reference/winograd-v1/ngram").result
    usage = {"cache_hits": 30, "cache_misses": 10, "refused": 2, "length_limited": 5, "prompt_tokens": 1200}
    print_run(replace(result, summary=replace(result.summary, usage=usage)), every_row=False)
    assert capsys.readouterr().out.splitlines()[-3:] == [
        "Among the scored answers: 2 refused or filtered, 5 out of budget.",
        "Cache: 30 of 40 answers came from the cache.",
        "Usage: 1,200 prompt tokens.",
    ]


def test_the_main_jobs_output_fits_a_screen(root, capsys):
    print_run(kbench.load(root / "reference/keyed-v1/window").result, every_row=False)
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) <= 36 and max(map(len, lines)) <= 100
    assert "Recall capacity" in lines[3] and "0.3675" in "".join(lines)
