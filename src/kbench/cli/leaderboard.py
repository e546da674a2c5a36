import sys
from pathlib import Path

import click

from kbench.cli import flags

MOST_REMARKS = 10
reference_flag = click.option(
    "--reference", type=flags.PATH, metavar="DIR", help="Default: the checkout's reference/."
)


@click.group("leaderboard")
def command() -> None:
    """Check the entries, rerun them, or build their pages."""


@command.command()
@reference_flag
def check(reference: Path | None) -> None:
    """Recompute every entry from its outcomes, and see that the Markdown tables are fresh."""
    from kbench.leaderboard.check import inspect
    from kbench.leaderboard.layout import working_reference
    from kbench.pages.site import stale_tables
    from kbench.pages.verdicts import counted, print_faults, say

    found = inspect(folder := working_reference(reference))
    if faults := [*found.faults, *stale_tables(folder, found)]:
        print_faults(faults)
        sys.exit(1)
    entries = [member.entry for board in found.boards for member in board.members]
    published = sum(entry.published for entry in entries)
    say(
        f"PASSED: {counted(len(entries), 'entry', 'entries')} on {counted(len(found.boards), 'protocol')} "
        f"({len(entries) - published} recomputed, {published} published elsewhere), and the tables are fresh."
    )


@command.command()
@reference_flag
@click.option("--output", type=flags.PATH, default="site", metavar="DIR", help="Default: site.")
@click.option("--no-site", is_flag=True, help="Write only the Markdown tables.")
def build(reference: Path | None, output: Path, no_site: bool) -> None:
    """Write the Markdown tables beside the entries, and the static site."""
    from kbench.core.errors import KbenchError
    from kbench.core.files import write_atomic
    from kbench.leaderboard.check import inspect
    from kbench.leaderboard.layout import working_reference
    from kbench.pages.site import markdown_tables, write_site
    from kbench.pages.verdicts import print_faults

    folder = working_reference(reference)
    if not no_site and output.resolve().is_relative_to(folder.resolve()):
        raise KbenchError(f"{output}: lies among the entries. Choose another --output.")
    if (found := inspect(folder)).faults:
        print_faults(found.faults)
        sys.exit(1)
    for path, text in markdown_tables(folder, found).items():
        write_atomic(path, text)
        click.echo(f"Tables: {path}")
    if not no_site:
        click.echo(f"Site: {write_site(output, found.boards)}")


@command.command()
@reference_flag
@click.option("--protocol", "protocols", multiple=True, metavar="GLOB", help="Only these. Repeatable.")
@click.option("--entry", "entries", multiple=True, metavar="GLOB", help="Only these. Repeatable.")
@click.option("--no-download", is_flag=True, help="Skip entries whose data or model would be downloaded.")
@flags.data_dir
@flags.workers
def reproduce(
    reference: Path | None,
    protocols: tuple[str, ...],
    entries: tuple[str, ...],
    no_download: bool,
    data_dir: Path | None,
    workers: int | None,
) -> None:
    """Run the entries of built-in models again, with no cache, and expect their numbers."""
    from collections import Counter

    from kbench.core.errors import KbenchError
    from kbench.leaderboard import reproduce as reruns
    from kbench.leaderboard.layout import working_reference
    from kbench.pages.verdicts import say

    verdicts: Counter[str] = Counter()
    choice = reruns.Choice(protocols, entries, not no_download, data_dir, workers)
    for attempt in reruns.reproduce(working_reference(reference), choice):
        verdicts[attempt.verdict] += 1
        remarks, more = attempt.remarks[:MOST_REMARKS], len(attempt.remarks) - MOST_REMARKS
        lines = "\n  ".join([*remarks, *([f"and {more} more."] if more > 0 else [])])
        say(f"{attempt.folder.parent.name}/{attempt.folder.name}: {attempt.verdict}: {lines}")
    tally = ", ".join(f"{count} {verdict.lower()}" for verdict, count in verdicts.items())
    if verdicts["FAILED"]:
        say(f"FAILED: {tally}.")
        sys.exit(1)
    if verdicts["not done"] or not verdicts["reproduced"]:
        raise KbenchError(
            f"{'Not all was' if verdicts['reproduced'] else 'Nothing was'} rerun: {tally or 'no entries'}."
        )
    say(f"PASSED: {tally}.")
