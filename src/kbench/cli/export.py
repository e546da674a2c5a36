from pathlib import Path

import click

from kbench.cli import flags


@click.command("export")
@flags.protocol
@click.option("--output", required=True, type=flags.PATH, metavar="DIR", help="The folder to write to.")
@flags.tasks
@click.option("--split", "splits", multiple=True, metavar="S", help="Only this split. Repeatable.")
@flags.data_dir
def command(
    protocol: str, output: Path, tasks: tuple[str, ...], splits: tuple[str, ...], data_dir: Path | None
) -> None:
    """Write a protocol's items as a data set, and print each file's path."""
    from kbench.core.errors import KbenchError, choices
    from kbench.core.protocol import load_protocol, warn_if_namesake
    from kbench.core.suite import Job
    from kbench.suites.base import Exports, suite_of

    loaded = load_protocol(protocol)
    warn_if_namesake(loaded)
    if not isinstance(suite := suite_of(loaded), Exports):
        raise KbenchError(f"The suite of {loaded.id} has nothing to export.")
    known = suite.export_splits
    for split in splits:
        if split not in known:
            raise KbenchError(f"{loaded.id} has no split {split!r}. {choices(split, known)}")
    if output.exists() and not output.is_dir():
        raise KbenchError(f"{output} is a file. Give a folder as --output.")
    jobs = [
        Job(loaded, task, loaded.seed, split, data_dir=data_dir)
        for task in loaded.select(tasks)
        for split in known
        if split in splits or not splits
    ]
    for path in suite.export(jobs, output):
        click.echo(path)
