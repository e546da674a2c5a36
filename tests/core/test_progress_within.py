import logging

import pytest

from kbench.core import progress
from kbench.core.progress import Progress


@pytest.mark.parametrize("shown", [True, False])
def test_a_long_step_is_shown_only_where_the_run_is(caplog, monkeypatch, shown):
    monkeypatch.setattr(progress, "LINE_SECONDS", 0)
    caplog.set_level(logging.INFO, "kbench")
    with Progress("run", shown=shown), Progress.within("reading a prompt", "tokens", 9000, 1000) as step:
        step.advance(500)
    assert ("reading a prompt: 1,500 of 9,000 tokens done" in caplog.text) == shown
    assert not Progress.within("alone", "tokens", 1).shown


def test_on_a_terminal_a_long_step_is_a_row_under_the_runs(monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    with Progress("run", total=2) as run:
        with Progress.within("reading a prompt", "tokens", 9000) as step:
            step.advance(500)
            assert [(row.description, row.completed) for row in run._bar.tasks] == [
                ("run", 0),
                ("reading a prompt", 500),
            ]
        assert len(run._bar.tasks) == 1 and run._bar.live.is_started
