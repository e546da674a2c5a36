import sys
from pathlib import Path

import click

from kbench.cli import flags


@click.command("verify")
@click.argument("run", type=flags.PATH)
@flags.data_dir
@click.option(
    "--workers", type=click.IntRange(min=1), metavar="K", help="Local processes. Default: as for a run."
)
def command(run: Path, data_dir: Path | None, workers: int | None) -> None:
    """Rescore a run's stored outputs and check every hash. No model is used."""
    from kbench.pages.verdicts import counted, print_faults, say
    from kbench.runs.verify import verify

    found = verify(run, data_dir, workers)
    if found.faults or not found.run:
        print_faults(found.faults)
        sys.exit(1)
    summary = found.run.summary
    say(
        f"PASSED: {counted(found.files, 'file')} match their hashes, and the stored outputs give the "
        f"{counted(len(summary.metrics), 'metric')} of {counted(len(summary.tasks), 'task')}."
    )
