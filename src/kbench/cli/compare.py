import sys
from pathlib import Path

import click

from kbench.cli import flags


@click.command("compare")
@click.argument("run", type=flags.PATH, metavar="SUMMARY|RUN")
@click.option("--against", metavar="ENTRY", help="An entry's name or folder. Default: the same model's.")
@click.option("--reference", type=flags.PATH, metavar="DIR", help="Default: the shipped leaderboards.")
@flags.as_json
def command(run: Path, against: str | None, reference: Path | None, as_json: bool) -> None:
    """Check that a run's values lie in a leaderboard entry's intervals."""
    from kbench.core.documents import dumps
    from kbench.core.errors import KbenchError, choices
    from kbench.leaderboard.compare import Standing, compare
    from kbench.pages import verdicts

    found = compare(run, against, reference)
    if as_json:
        click.echo(dumps(verdicts.comparison_json(found)), nl=False)
    elif isinstance(found, Standing):
        verdicts.print_standing(found)
    else:
        verdicts.print_comparison(found)
    if isinstance(found, Standing):
        names = [entry.name for entry in found.entries]
        cure = f" To check against another, add --against ENTRY. {choices('', names)}" if names else ""
        model, protocol = found.summary.model.id, found.summary.protocol
        raise KbenchError(f"{protocol} has no entry for {model!r}, so nothing was checked.{cure}")
    if not found.passed:
        sys.exit(1)
