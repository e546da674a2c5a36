import sys
from contextlib import redirect_stdout
from pathlib import Path

import click

from kbench.cli import flags


@click.command("run")
@flags.protocol
@flags.model
@click.option(
    "-O", "--option", "options", multiple=True, metavar="KEY=VALUE", help="A model option. Repeatable."
)
@click.option("--output", type=flags.PATH, metavar="DIR", help="Default: runs/PROTOCOL/MODEL-HASH.")
@flags.tasks
@flags.split
@flags.limit
@click.option("--seed", type=int, metavar="S", help="Fresh items from another seed. A deviation.")
@flags.workers
@flags.scheduler
@flags.batch_size
@flags.data_dir
@flags.cache
@flags.no_cache
@click.option("--dry-run", is_flag=True, help="Say how much is left to ask of the model, and stop.")
def command(
    protocol: str,
    model: str | None,
    options: tuple[str, ...],
    output: Path | None,
    tasks: tuple[str, ...],
    split: str,
    limit: int | None,
    seed: int | None,
    workers: int | None,
    scheduler: str | None,
    batch_size: int | None,
    data_dir: Path | None,
    cache: Path | None,
    no_cache: bool,
    dry_run: bool,
) -> None:
    """Run a model under a protocol. The same command again resumes."""
    from kbench.core.protocol import load_protocol
    from kbench.core.summary import Deviations
    from kbench.models.options import parse_options
    from kbench.pages.terminal import print_summary
    from kbench.runs.runner import Execution, Request, Runner

    request = Request(
        load_protocol(protocol), model, parse_options(options), tasks, Deviations(limit, seed, split)
    )
    execution = Execution(workers, scheduler, batch_size, data_dir, False if no_cache else cache or True)
    with redirect_stdout(sys.stderr):  # What a model prints is not a result.
        run = Runner(request, execution, output)
        forecast = run.dry_run() if dry_run else None
        summary = None if dry_run else run.execute()
    if summary:
        print_summary(request.protocol, summary)
        click.echo(f"Summary: {run.folder.path / 'summary.json'}")
    else:
        click.echo(forecast)
