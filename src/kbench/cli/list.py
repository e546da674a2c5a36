import click


@click.command("list")
@click.argument("protocol", required=False, metavar="[FILE|NAME]")
def command(protocol: str | None) -> None:
    """List protocols, their tasks, and the built-in models with their options."""
    from kbench.core import shipped
    from kbench.core.protocol import load_protocol
    from kbench.pages.catalogue import print_backends, print_protocol

    for name in [protocol] if protocol else shipped.protocols().values():
        print_protocol(load_protocol(name))
    if not protocol:
        print_backends()
