import sys
from pathlib import Path

import click

from kbench.cli import flags


@click.command("inspect")
@flags.protocol
@flags.tasks
@click.option("--seed", type=int, metavar="S", help="The items of another seed.")
@click.option("--output", type=flags.PATH, metavar="FILE.html", help="Also write a page with the figures.")
@flags.data_dir
def command(
    protocol: str, tasks: tuple[str, ...], seed: int | None, output: Path | None, data_dir: Path | None
) -> None:
    """Run the self-checks of a protocol's items. No model is used."""
    from kbench.core.errors import KbenchError
    from kbench.core.figures import Table
    from kbench.core.protocol import load_protocol, warn_if_namesake
    from kbench.core.suite import Check
    from kbench.core.summary import Deviations
    from kbench.pages.page import check_output, write_page
    from kbench.pages.terminal import print_table
    from kbench.suites.base import Inspects, suite_of

    loaded, deviations = load_protocol(protocol), Deviations(seed=seed)
    warn_if_namesake(loaded)
    deviations.check(loaded)
    if output:
        check_output(output)
    jobs = [deviations.job(loaded, task, data_dir) for task in loaded.select(tasks)]
    suite = suite_of(loaded)
    if not (found := list(suite.inspect(jobs)) if isinstance(suite, Inspects) else []):
        raise KbenchError(f"The suite of {loaded.id} has no self-checks.")
    checks = [part for part in found if isinstance(part, Check)]
    exhibits = [part for part in found if not isinstance(part, Check)]
    if checks:
        rows = [[c.task, c.name, "passed" if c.passed else "FAILED", c.detail] for c in checks]
        exhibits.insert(0, Table("checks", "Self-checks", "", ["task", "check", "verdict", "detail"], rows))
    for table in (exhibit for exhibit in exhibits if isinstance(exhibit, Table)):
        cells = ([f"{cell:.4f}" if isinstance(cell, float) else cell for cell in row] for row in table.rows)
        print_table(table.columns, cells, table.title)
        click.echo()
    if output:
        write_page(output, f"The items of {loaded.id}", exhibits=exhibits)
        click.echo(f"Page: {output}")
    if failed := sum(not check.passed for check in checks):
        click.echo(f"FAILED: {failed} of {len(checks)} checks.")
        sys.exit(1)
    if checks:
        click.echo(f"PASSED: {len(checks)} of {len(checks)} checks.")
