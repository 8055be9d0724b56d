"""`etcd-retry-proxy status`."""

import http.client
import json
import urllib.request
from typing import Any

import click
from rich.console import Console
from rich.table import Table
from rich.text import Text

from etcd_retry_proxy._cli.params import BadSettings, OneLineErrors
from etcd_retry_proxy._config.parsing import parse_metrics_address
from etcd_retry_proxy._config.settings import DEFAULT_METRICS_LISTEN


@click.command("status", cls=OneLineErrors)
@click.option(
    "--metrics-listen",
    default=DEFAULT_METRICS_LISTEN,
    show_default=True,
    envvar="ETCD_RETRY_PROXY_METRICS_LISTEN",
    metavar="HOST:PORT",
    help="The running proxy's --metrics-listen.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
def command(metrics_listen: str, as_json: bool) -> None:
    """Print a running proxy's view of etcd.

    Exits with 1 if the proxy cannot be reached or is not ready.
    """
    try:
        address = parse_metrics_address(metrics_listen)
    except ValueError as error:
        raise BadSettings(str(error)) from None
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(f"{address}/status", timeout=5) as response:
            status = json.load(response)
        ready = status["ready"]
    except (OSError, ValueError, KeyError, TypeError, http.client.HTTPException) as error:
        cause = getattr(error, "reason", error)
        raise click.ClickException(f"no proxy's status at '{address.authority}': {cause}") from None
    if as_json:
        click.echo(json.dumps(status, indent=2))
    else:
        _print_table(status)
    if not ready:
        raise SystemExit(1)


def _print_table(status: dict[str, Any]) -> None:
    console = Console(highlight=False, markup=False)
    if not console.is_terminal:
        console.width = 1000  # One line for each endpoint, for grep.
    console.print(
        f"{'ready' if status['ready'] else 'NOT READY'}: cluster {status['cluster_id'] or 'unknown'}, "
        f"leader {status['leader_id'] or 'unknown'}, term {status['term']}, "
        f"{status['held_calls']} calls held, {status['open_streams']} streams open"
    )
    table = Table(box=None, pad_edge=False)
    for column in ("ENDPOINT", "STATE", "MEMBER", "VERSION", "DETAIL"):
        table.add_column(column, overflow="fold")
    for row in status["endpoints"]:
        detail = "leader" if row["is_leader"] else row["detail"]
        table.add_row(*map(Text, (row["endpoint"], row["state"], row["member_id"], row["version"], detail)))
    console.print(table)
