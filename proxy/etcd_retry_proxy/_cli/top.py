"""`etcd-retry-proxy top`."""

import contextlib
import json
import os
from collections.abc import Iterator
from typing import Any, Final

import click
from rich.console import Console
from rich.live import Live

from etcd_retry_proxy._cli.control import finds_the_proxy, follow
from etcd_retry_proxy._cli.params import DURATION, BadSettings, OneLineErrors, Word
from etcd_retry_proxy._cli.processes import Processes
from etcd_retry_proxy._cli.top_view import ORDERS, SECTIONS, Traffic, as_json, key_text, render
from etcd_retry_proxy._core.address import Address
from etcd_retry_proxy._core.traffic.keys import MAX_KEY_BYTES
from etcd_retry_proxy._core.traffic.tally import FIGURES, Row

_INTERVAL_SECONDS: Final = (0.1, 3600)
_PATIENCE_SECONDS: Final = 30.0
_MAX_DEPTH: Final = 32


@click.command("top", cls=OneLineErrors)
@finds_the_proxy
@click.option(
    "--depth",
    type=click.IntRange(1, _MAX_DEPTH),
    metavar="PARTS",
    help="How many parts of a key make its row.  [default: 2, or one more than --prefix has]",
)
@click.option("--prefix", default="", metavar="KEY", help="Count only the keys that begin with this.")
@click.option(
    "--sort",
    type=Word(list(ORDERS)),
    default="load",
    show_default=True,
    help="The order of the rows. A row's load is its largest share of the calls, bytes or events.",
)
@click.option("--interval", type=DURATION, default="2s", show_default=True, help="How long each sample is.")
@click.option("--once", is_flag=True, help="Print one sample, and exit.")
@click.option(
    "--json", "in_json", is_flag=True, help="Print each sample as a line of JSON, with its own counts."
)
def command(
    address: Address, depth: int | None, prefix: str, sort: str, interval: float, once: bool, in_json: bool
) -> None:
    """Show a running proxy's traffic by key prefix, method and client.

    The proxy counts only while this runs. Run it on the proxy's host, as the proxy's user or as root.

    CALLS includes refused calls and each request on a stream, and NOW/s is the last sample's rate. AVG and
    MAX are the times of unary calls, with any wait for a lock. EVENTS counts watch events under their own
    keys. ERR leaves out calls shed as overload, which are in the metric shed_total.

    A call counts under its first key. Past 1,024 rows, the lightest are summed up as (other), and start from
    zero if they come back. A client is named by its certificate, or else by its process, user or address.
    """
    under = os.fsencode(prefix.strip())
    if len(under) > MAX_KEY_BYTES:
        raise BadSettings(f"--prefix is longer than the {MAX_KEY_BYTES} bytes of a key that are counted")
    if not _INTERVAL_SECONDS[0] <= interval <= _INTERVAL_SECONDS[1]:
        raise BadSettings("--interval must be between 100ms and 1h")
    depth = depth or max(2, len(under.strip(b"/").split(b"/")) + 1)
    samples = _samples(address, depth, under, interval)
    console = Console(highlight=False, markup=False, emoji=False)
    with contextlib.suppress(KeyboardInterrupt):
        nothing_yet = next(samples)
        if console.is_terminal and not console.is_dumb_terminal and not (once or in_json):
            _show_live(console, nothing_yet, samples, sort)
            return
        for sample in samples:
            if in_json:
                click.echo(json.dumps(as_json(sample, sort)))
            else:
                click.echo(render(sample, sample, sort, console.width if console.is_terminal else None).plain)
            if once:
                return


def _show_live(console: Console, total: Traffic, samples: Iterator[Traffic], sort: str) -> None:
    """The figures add up from the start, so that a burst does not vanish with the next sample."""
    last = Traffic()
    try:
        with Live(console=console, screen=True, auto_refresh=False) as live:
            while True:
                live.update(render(total, last, sort, console.width, console.height), refresh=True)
                last = next(samples)
                total.add(last)
    finally:
        console.print(render(total, last, sort, console.width, console.height - 2))


def _samples(address: Address, depth: int, under: bytes, seconds: float) -> Iterator[Traffic]:
    processes = Processes()
    arguments: dict[str, Any] = {"depth": depth, "under": under.hex(), "seconds": seconds}
    for sample in follow(address, "top", seconds + _PATIENCE_SECONDS, **arguments):
        traffic = Traffic(sample["seconds"])
        better = processes.name(name for name, *_ in sample["clients"] if name)
        for section in SECTIONS:
            table = traffic.tables[section]
            for name, *figures in sample[section]:
                row = Row()
                for figure, value in zip(FIGURES, figures, strict=False):
                    setattr(row, figure, value)
                if name is None:
                    table.other.add(row)
                elif section == "prefixes":
                    table.row(key_text(bytes.fromhex(name))).add(row)
                else:
                    table.row(key_text(better.get(name, name).encode(errors="replace") or b"unknown")).add(
                        row
                    )
        yield traffic
