"""`etcd-retry-proxy drain`"""

import click

from etcd_retry_proxy._cli.control import ask, finds_the_proxy
from etcd_retry_proxy._cli.params import DURATION, OneLineErrors, printable
from etcd_retry_proxy._core.address import Address


@click.command("drain", cls=OneLineErrors)
@click.argument("endpoint")
@click.option(
    "--for", "seconds", type=DURATION, default="15m", show_default=True, help="When the drain ends by itself."
)
@finds_the_proxy
def command(endpoint: str, seconds: float, address: Address) -> None:
    """Take the member at ENDPOINT out of a running proxy's use, before you restart or defragment it.

    Its calls and streams go to other members, and it hands over the lead if it has it. The command returns
    when the member is idle. Run it for each proxy.
    """
    click.echo(printable(ask(address, "drain", endpoint=endpoint, seconds=seconds)))
