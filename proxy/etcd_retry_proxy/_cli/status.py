"""`etcd-retry-proxy status`."""

import json
import os
import shlex
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click
from rich.console import Console
from rich.table import Table
from rich.text import Text

from etcd_retry_proxy._check.pods import read_pods
from etcd_retry_proxy._cli.control import status_of
from etcd_retry_proxy._cli.flags import parse_flags
from etcd_retry_proxy._cli.params import PATH, BadSettings, OneLineErrors, printable
from etcd_retry_proxy._cli.status_history import age, details, headline, when
from etcd_retry_proxy._config.parsing import parse_metrics_address
from etcd_retry_proxy._config.settings import DEFAULT_METRICS_LISTEN
from etcd_retry_proxy._config.variables import PREFIX
from etcd_retry_proxy._core.address import Address, split_list

_FIGURES = ("READ", "WRITE", "ERRORS", "LAG", "QUOTA")
_WIDE_TABLE = ("ENDPOINT", "STATE", "FOR", "SERVES", "MEMBER", "VERSION", *_FIGURES, "DETAIL")
_NARROW_TABLES = (("ENDPOINT", "STATE", "FOR", "VERSION", "SERVES"), ("ENDPOINT", "MEMBER", *_FIGURES))
_WIDE_COLUMNS = 160


@click.command("status", cls=OneLineErrors)
@click.option(
    "--metrics-listen",
    default=DEFAULT_METRICS_LISTEN,
    show_default=True,
    envvar=f"{PREFIX}METRICS_LISTEN",
    metavar="HOST:PORT",
    help="The running proxy's --metrics-listen, or those of several, with commas.",
)
@click.option("--manifest", type=PATH, help="Ask each proxy in this Pod, workload or strategic patch.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
@click.option("--history", is_flag=True, help="Print every incident that the proxy remembers, in full.")
def command(metrics_listen: str, manifest: Path | None, as_json: bool, history: bool) -> None:
    """Print a running proxy's view of etcd.

    Exits with 1 if a proxy cannot be reached or is not ready.
    """
    try:
        entries = _ports_in(manifest) if manifest else split_list(metrics_listen) or [metrics_listen]
        addresses = list(dict.fromkeys(map(parse_metrics_address, entries)))
    except ValueError as error:
        raise BadSettings(printable(str(error))) from None
    show = _print_history if history else _print
    if len(addresses) == 1:
        statuses = [status := status_of(addresses[0], history=history)]
        if as_json:
            click.echo(json.dumps(status, indent=2))
        else:
            show(status)
    else:
        statuses = [_status_or_reason(address, history) for address in addresses]
        if as_json:
            click.echo(json.dumps(statuses, indent=2))
        else:
            _print_each(statuses, show)
    if not all(status["ready"] for status in statuses):
        raise SystemExit(1)


def _ports_in(manifest: Path) -> list[str]:
    try:
        pods = read_pods(manifest.read_bytes(), dict(os.environ))
    except OSError as error:
        raise ValueError(f"--manifest '{manifest}' cannot be read: {error.strerror}") from None
    except ValueError as error:
        raise ValueError(f"--manifest '{manifest}' {error}") from None
    sidecars = (sidecar for pod in pods for sidecar in pod.sidecars)
    return [parse_flags(sidecar.arguments, sidecar.environment)["metrics_listen"] for sidecar in sidecars]


def _status_or_reason(address: Address, history: bool) -> dict[str, Any]:
    """One proxy that is down must not hide the others."""
    try:
        status = status_of(address, history=history)
    except click.ClickException as error:
        status = {"ready": False, "reason": error.message}
    return {"proxy": address.authority} | status


def _print_each(statuses: list[dict[str, Any]], show: Callable[[dict[str, Any]], None]) -> None:
    for status in statuses:
        click.echo(printable(f"== The proxy at {status['proxy']}"))
        if "endpoints" in status:
            show(status)
        else:
            click.echo(f"DOWN: {status['reason']}")
        click.echo()
    click.echo(f"{sum(status['ready'] for status in statuses)} of {len(statuses)} proxies are ready")


def _print(status: dict[str, Any]) -> None:
    """A proxy of an earlier release gives fewer fields, so the later ones are optional here."""
    console = Console(highlight=False, markup=False, emoji=False)
    if not console.is_terminal:
        console.width = 10_000  # One line for each endpoint, for grep.
    is_narrow = console.width < _WIDE_COLUMNS
    console.print(
        f"{'ready' if status['ready'] else 'NOT READY'}: cluster {status['cluster_id'] or 'unknown'}, "
        f"leader {status['leader_id'] or 'unknown'}, term {status['term']}"
        + ("\n" if is_narrow else ", ")
        + f"{status['held_calls']} calls held, {status['open_streams']} streams open"
    )
    rows = [_cells(endpoint, status.get("leader_is_slow", False)) for endpoint in status["endpoints"]]
    if is_narrow:
        for columns in _NARROW_TABLES:
            console.print()
            console.print(_table(rows, columns, gap=1))
        console.print()
        for row in rows:
            if row["DETAIL"]:
                _say(console, printable(f"{row['ENDPOINT']}: {row['DETAIL']}"))
    else:
        console.print(_table(rows, _WIDE_TABLE, gap=2))
    for note in _notes(status):
        _say(console, printable(note))


def _say(console: Console, line: str) -> None:
    """A line with a command in it is left whole, since a break would spoil a copy."""
    if console.is_terminal and "`" not in line:
        line = textwrap.fill(
            line, console.width, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False
        )
    click.echo(line)


def _print_history(status: dict[str, Any]) -> None:
    if "incidents" not in status:
        raise click.ClickException("this proxy keeps no history; it needs version 0.2.0 or later")
    console = Console()
    click.echo(f"The proxy started at {when(status['started'])}. Incidents: {len(status['incidents'])}.")
    for incident in status["incidents"]:
        click.echo(headline(incident))
        for line in details(incident):
            _say(console, f"  {line}")


def _table(rows: list[dict[str, str]], columns: tuple[str, ...], gap: int) -> Table:
    """Only the detail, or else the endpoint, gives way, so that a member's ID can be copied."""
    table = Table(box=None, pad_edge=False, padding=(0, gap, 0, 0))
    for column in columns:
        table.add_column(
            column, overflow="fold", no_wrap=column != ("DETAIL" if "DETAIL" in columns else "ENDPOINT")
        )
    for row in rows:
        table.add_row(*(Text(printable(row[column] or "-")) for column in columns))
    return table


def _cells(endpoint: dict[str, Any], leader_is_slow: bool) -> dict[str, str]:
    def figure(name: str, template: str, scale: float = 1) -> str:
        return "" if endpoint.get(name) is None else template.format(endpoint[name] * scale)

    notes = [f"alarm {alarm}" for alarm in endpoint.get("alarms", ())]
    if endpoint["detail"]:
        notes.append(endpoint["detail"])
    if endpoint["is_leader"]:
        notes.append("slow leader" if leader_is_slow else "leader")
    return {
        "ENDPOINT": endpoint["endpoint"],
        "STATE": endpoint["state"],
        "FOR": age(endpoint.get("state_seconds")),
        "SERVES": ",".join(endpoint.get("serves", ())),
        "MEMBER": endpoint["member_id"],
        "VERSION": endpoint["version"],
        "READ": figure("read_seconds", "{:.1f}ms", 1000),
        "WRITE": figure("write_seconds", "{:.1f}ms", 1000),
        "ERRORS": figure("errors", "{}"),
        "LAG": figure("raft_lag", "{}"),
        "QUOTA": figure("quota_used_ratio", "{:.0%}"),
        "DETAIL": "; ".join(notes),
    }


def _notes(status: dict[str, Any]) -> Iterator[str]:
    if status.get("reason"):
        yield f"reason: {status['reason']}"
    if (trouble := (status.get("voters") or {}).get("trouble")) and trouble not in status["reason"]:
        yield f"warning: {trouble}"
    if status.get("shedding"):
        yield "warning: the proxy is shedding load; calls have been refused for some seconds on end"
    if status.get("receipts_off"):
        yield f"warning: --exactly-once is not in effect; {status['receipts_off']}"
    if fallbacks := status.get("receipt_fallbacks"):
        yield "writes without a receipt: " + ", ".join(f"{count} {why}" for why, count in fallbacks.items())
    for certificate in status.get("certificates", ()):
        flag, expires = "--" + certificate["role"].replace("_", "-"), certificate["expires"]
        if certificate["rejected"]:
            yield f"warning: certificate not reloaded; keeping the last good one: {certificate['rejected']}"
        yield f"certificate: {flag} expires {expires}"
    yield from (f"warning: {warning}" for warning in status.get("warnings", ()))
    yield from (f"advice: {advice}" for advice in status.get("advice", ()))
    if incidents := status.get("incidents"):
        yield f"incidents (the last {len(incidents)} of {status['incidents_kept']}; --history gives details):"
        yield from (f"  {headline(incident)}" for incident in incidents)
    if settings := status.get("settings"):
        flags = (f"--{name}" if value == "true" else f"--{name}={value}" for name, value in settings.items())
        yield f"settings: {shlex.join(flags)}"
