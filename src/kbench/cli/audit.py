import sys
from pathlib import Path

import click

from kbench.cli import flags


@click.command("audit")
@click.argument("run", type=flags.PATH)
@click.option("--trust", is_flag=True, help="Allow the code, or the server, that the run names.")
@click.option("--seed", type=int, metavar="S", help="The fresh seed, to repeat an audit. Default: random.")
@click.option("--model", metavar="SPEC", help="Where the run's model is now, if it has moved.")
@click.option(
    "-O",
    "--option",
    "options",
    multiple=True,
    metavar="KEY=VALUE",
    help="A secret, or a file that has moved.",
)
@flags.batch_size
@flags.data_dir
@flags.cache
@flags.no_cache
@flags.as_json
def command(
    run: Path,
    trust: bool,
    seed: int | None,
    model: str | None,
    options: tuple[str, ...],
    batch_size: int | None,
    data_dir: Path | None,
    cache: Path | None,
    no_cache: bool,
    as_json: bool,
) -> None:
    """Rerun a run's model on a fresh seed, with leak controls."""
    from kbench.core.documents import dumps
    from kbench.leaderboard.eligibility import listed
    from kbench.models.options import parse_options
    from kbench.pages.terminal import print_table
    from kbench.pages.verdicts import counted, say
    from kbench.runs.audit import audit
    from kbench.runs.runner import Execution

    where = False if no_cache else cache or True
    found = audit(
        run,
        Execution(batch_size=batch_size, data_dir=data_dir, cache=where),
        trust=trust,
        seed=seed,
        model=model,
        options=parse_options(options),
    )
    if as_json:
        click.echo(dumps(found.to_json()))
    else:
        rows = [[c.task, c.name, "pass" if c.passed else "FAILED", c.detail] for c in found.checks]
        print_table(["task", "check", "verdict", "detail"], rows)
        failed = [check for check in found.checks if not check.passed]
        whole = f"{counted(len(found.checks), 'check')}, on the fresh seed {found.fresh_seed}"
        names = listed(dict.fromkeys(check.name for check in failed))
        say(f"\nFAILED: {len(failed)} of {whole}: {names}." if failed else f"\nPASSED: {whole}.")
    sys.exit(0 if found.passed else 1)
