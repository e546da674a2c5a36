from pathlib import Path

import click

from kbench.cli import flags


@click.command("diff")
@click.argument("a", type=flags.PATH)
@click.argument("b", type=flags.PATH)
@flags.as_json
def command(a: Path, b: Path, as_json: bool) -> None:
    """Paired differences, B less A, and what differs in provenance.

    Each of A and B is a run folder or a leaderboard entry's folder.
    """
    from kbench.core.documents import dumps
    from kbench.core.errors import KbenchError
    from kbench.leaderboard.check import checked_side
    from kbench.leaderboard.entry import ENTRY
    from kbench.pages.differences import diff_json, print_diff
    from kbench.runs.diff import Side, diff
    from kbench.runs.finished import FinishedRun

    def side(path: Path) -> Side:
        if (path / ENTRY).is_file():
            return checked_side(path)
        run = FinishedRun.read(path)
        return Side(str(path), run.protocol, run.summary, run.outcomes)

    found = diff(side(a), side(b))
    if as_json:
        click.echo(dumps(diff_json(found)), nl=False)
    else:
        print_diff(found)
    if not found.paired:
        reasons = ", ".join(dict.fromkeys(row.reason for row in found.unpaired))
        raise KbenchError(f"Nothing could be paired ({reasons}). Both must be runs of the same items.")
