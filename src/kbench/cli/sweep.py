import sys
from contextlib import redirect_stdout
from pathlib import Path

import click

from kbench.cli import flags


@click.command("sweep")
@flags.protocol
@click.option("--model", "models", multiple=True, metavar="SPEC", help="As for run. Repeatable.")
@click.option(
    "-O",
    "--option",
    "options",
    multiple=True,
    metavar="KEY=A,B",
    help="Values of an option, for each model that has it. Repeatable.",
)
@click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="PATH=A,B",
    help="Values of a part of the protocol, as in seed=1,2,3. Repeatable.",
)
@click.option(
    "--x", metavar="NAME", help="The charts' axis: a key, a path, `model`, or a number in the runs' details."
)
@click.option("--output", type=flags.PATH, metavar="DIR", help="Default: sweeps/PROTOCOL.")
@flags.tasks
@flags.split
@flags.limit
@flags.workers
@flags.scheduler
@flags.batch_size
@flags.data_dir
@flags.cache
@flags.no_cache
@click.option("--dry-run", is_flag=True, help="Check each point, say how much of it is left, and stop.")
@flags.as_json
def command(
    protocol: str,
    models: tuple[str, ...],
    options: tuple[str, ...],
    settings: tuple[str, ...],
    x: str | None,
    output: Path | None,
    tasks: tuple[str, ...],
    split: str,
    limit: int | None,
    workers: int | None,
    scheduler: str | None,
    batch_size: int | None,
    data_dir: Path | None,
    cache: Path | None,
    no_cache: bool,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Run a grid of models, options and settings, and report them together. The same command resumes."""
    from kbench.core.documents import dumps, write_json
    from kbench.core.protocol import load_protocol
    from kbench.core.summary import Deviations
    from kbench.pages import sweep as report
    from kbench.pages.page import check_output, write_page
    from kbench.pages.terminal import print_table
    from kbench.runs.runner import Execution, Request
    from kbench.runs.sweep import Sweep, parse_axes

    base = Request(load_protocol(protocol), tasks=tasks, deviations=Deviations(limit, None, split))
    execution = Execution(workers, scheduler, batch_size, data_dir, False if no_cache else cache or True)
    output = output or Path("sweeps", base.protocol.id)
    check_output(page := output / "sweep.html")
    with redirect_stdout(sys.stderr):  # What a model prints is not a result.
        sweep = Sweep(base, execution, models, parse_axes(options), parse_axes(settings), output)
        forecasts = sweep.forecasts()
        runs = [] if dry_run else list(sweep.execute([point for point, _ in forecasts]))
    if dry_run:
        print_table(["run", "work"], [(point.label(sweep.varying), left) for point, left in forecasts])
        return
    axis, document = report.axis_named(x, sweep.varying), report.as_json(runs, output)
    exhibits = list(report.exhibits(runs, sweep.varying, axis))
    write_json(output / "sweep.json", document)
    write_page(page, ", ".join([f"Sweep of {base.protocol.id}", *base.deviations.labels()]), (), exhibits)
    if as_json:
        click.echo(dumps(document), nl=False)
    else:
        report.print_sweep(runs, sweep.varying, axis)
        click.echo(f"Report: {page}")
