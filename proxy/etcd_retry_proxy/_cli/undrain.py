"""`etcd-retry-proxy undrain`"""

import click

from etcd_retry_proxy._cli.control import ask, finds_the_proxy
from etcd_retry_proxy._cli.params import OneLineErrors, printable
from etcd_retry_proxy._core.address import Address


@click.command("undrain", cls=OneLineErrors)
@click.argument("endpoint")
@finds_the_proxy
def command(endpoint: str, address: Address) -> None:
    """End the drain of the member at ENDPOINT. The command returns when the member serves again."""
    click.echo(printable(ask(address, "undrain", endpoint=endpoint)))
