from pathlib import Path

import click

from kbench.cli import flags


@click.command("report")
@click.argument("runs", nargs=-1, required=True, type=flags.PATH, metavar="RUN...")
@click.option("--output", required=True, type=flags.PATH, metavar="FILE.html", help="The page to write.")
@click.option("--title", default="", metavar="TEXT", help="The page's heading.")
def command(runs: tuple[Path, ...], output: Path, title: str) -> None:
    """Write a page of figures and tables about some runs."""
    from kbench.pages.page import write_report

    files = write_report(output, runs, title)
    click.echo(f"Report: {output}\nFigures and tables: {files}")
