"""`etcd-retry-proxy accept`"""

import click

from etcd_retry_proxy._cli.control import ask, finds_the_proxy
from etcd_retry_proxy._cli.params import OneLineErrors, printable
from etcd_retry_proxy._core.address import Address


@click.command("accept", cls=OneLineErrors)
@click.argument("endpoint")
@finds_the_proxy
def command(endpoint: str, address: Address) -> None:
    """Make a running proxy serve the history that the member at ENDPOINT holds.

    Use it when `status` says that a history is not served, and you know it to be the right one. Every watch
    is cancelled, so that clients list again. Writes that only the served history holds are then out of sight.
    """
    click.echo(printable(ask(address, "accept", endpoint=endpoint)))
