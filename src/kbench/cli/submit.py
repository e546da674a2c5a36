import shlex
import sys
from pathlib import Path

import click

from kbench.cli import flags

STEPS = """Wrote {folder}. Read its entry.json, since it will be public. Then, in your fork of kbench:

    kbench leaderboard build{flag}
    kbench leaderboard check{flag}
    git switch -c {branch}
    git add {reference}
    git commit -m "Add {name} to the {protocol} leaderboard"
    git push -u origin {branch}

and open a pull request from that branch."""


@click.command("submit")
@click.argument("run", type=flags.PATH)
@click.option("--name", metavar="NAME", help="The entry's name: letters, digits and _ . + -")
@click.option("--who", default="", metavar="TEXT", help="Who submits it, as it should be shown.")
@click.option("--notes", default="", metavar="TEXT", help="What a reader should know of the model.")
@click.option(
    "--disclose", multiple=True, metavar="KEY=VALUE", help="A fact such as training_seed=0. Repeatable."
)
@click.option("--reference", type=flags.PATH, metavar="DIR", help="Default: the checkout's reference/.")
@flags.data_dir
@click.option(
    "--workers",
    type=click.IntRange(min=1),
    metavar="K",
    help="Processes to verify with. Default: as for a run.",
)
@click.option(
    "--model-card", is_flag=True, help="Print Hugging Face model-card metadata. Then --name is optional."
)
def command(
    run: Path,
    name: str | None,
    who: str,
    notes: str,
    disclose: tuple[str, ...],
    reference: Path | None,
    data_dir: Path | None,
    workers: int | None,
    model_card: bool,
) -> None:
    """Verify a run and write its leaderboard entry."""
    from kbench.leaderboard import model_card as cards
    from kbench.leaderboard import submit
    from kbench.leaderboard.layout import working_reference
    from kbench.models.options import parse_options
    from kbench.pages.verdicts import print_faults
    from kbench.runs.finished import FinishedRun
    from kbench.runs.verify import verify

    if name is None and not model_card:
        raise click.UsageError("Missing option '--name'.")
    finished, submission = FinishedRun.read(run), None
    if name is not None:
        folder = working_reference(reference, create=True)
        submission = submit.Submission(name, folder, who, notes, parse_options(disclose))
        submit.check_submission(finished, submission)
    submit.check_eligible(finished)
    if faults := verify(run, data_dir, workers).faults:
        print_faults(faults)
        sys.exit(1)
    if submission:
        entry = submit.write_entry(finished, submission)
        quoted = shlex.quote(str(submission.reference))
        steps = STEPS.format(
            folder=entry.folder,
            flag=f" --reference {quoted}" if reference else "",
            branch="entry-" + entry.name.replace(".", "-"),
            reference=quoted,
            name=entry.name,
            protocol=finished.protocol.id,
        )
        click.echo(steps, err=model_card)
    if model_card:
        click.echo(cards.model_card(submit.public_summary(finished), finished.protocol, name))
