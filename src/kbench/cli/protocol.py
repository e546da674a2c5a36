from pathlib import Path

import click

from kbench.cli import flags

_file = click.argument("file", metavar="FILE|NAME")


@click.group("protocol")
def command() -> None:
    """Show, hash, validate or freeze a protocol."""


@command.command()
@_file
@click.option("--schema", "of_schema", is_flag=True, help="Print the JSON Schema of its suite instead.")
def show(file: str, of_schema: bool) -> None:
    """Print a protocol as JSON, to read or to start a variant from."""
    from kbench.core.documents import json_bytes
    from kbench.core.protocol import load_protocol, schema

    protocol = load_protocol(file)
    # As bytes, so that a redirect gives UTF-8 on every platform.
    click.echo(json_bytes(schema(protocol.suite) if of_schema else protocol.document), nl=False)


@command.command("hash")
@_file
def hash_(file: str) -> None:
    """Print the SHA-256 of a protocol's canonical form."""
    from kbench.core.protocol import load_protocol

    click.echo(load_protocol(file).sha256)


@command.command()
@_file
def validate(file: str) -> None:
    """Check a protocol's form, without making its items."""
    from kbench.core.protocol import load_protocol, warn_if_namesake

    protocol = load_protocol(file)
    warn_if_namesake(protocol)
    pinned = sum("data_sha256" in task for task in protocol.tasks.values())
    click.echo(f"{protocol.id} is valid: {len(protocol.tasks)} tasks, {pinned} with a pinned digest.")


@command.command()
@_file
@click.option("--output", type=flags.PATH, metavar="FILE", help="Write here, and leave FILE as it is.")
@click.option(
    "--set",
    "changes",
    multiple=True,
    metavar="PATH=VALUE",
    help="Change a value first, as in seed=7. Repeatable.",
)
@flags.data_dir
def freeze(file: str, output: Path | None, changes: tuple[str, ...], data_dir: Path | None) -> None:
    """Fill in the digests of your own variant."""
    from kbench.core import protocol as protocols
    from kbench.core.protocol import load_protocol
    from kbench.models.options import parse_options

    protocol = protocols.changed(load_protocol(file), parse_options(changes))
    target = output or protocol.origin
    frozen = protocols.freeze(protocol, target, data_dir)
    click.echo(f"Froze {frozen.id} as {target}: {frozen.sha256}")
