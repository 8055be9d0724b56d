"""`etcd-retry-proxy demo`."""

import asyncio
import contextlib
from collections import Counter
from pathlib import Path

import click
from prometheus_client.parser import text_string_to_metric_families
from rich.console import Console
from rich.table import Table

from etcd_retry_proxy._cli.drill import ETCD_OPTION, run_until_signal
from etcd_retry_proxy._lab.cache import find_etcd
from etcd_retry_proxy._lab.drill import Act, start_drill
from etcd_retry_proxy._lab.process import LocalError
from etcd_retry_proxy._lab.report import Report

_ABSORBED = "etcd_retry_proxy_absorbed_total"
# fault: times, the row's name
_ACTS = {
    "move": (6, "Leader moved"),
    "kill": (2, "Leader killed"),
    "freeze": (1, "Leader frozen"),
    "partition": (1, "Leader cut off"),
}


@click.command("demo", short_help="Watch the proxy ride out faults on a local etcd.")
@ETCD_OPTION
@click.option(
    "--exactly-once/--no-exactly-once",
    default=True,
    show_default=True,
    help="Whether the proxy runs with --exactly-once.",
)
@click.option("--keep", is_flag=True, help="Afterwards, keep the cluster and the proxy up until Ctrl-C.")
def command(etcd: Path | None, exactly_once: bool, keep: bool) -> None:
    """Start three etcd members and the proxy on loopback, strike their leader, and show what clients see
    directly and through the proxy. It touches no other cluster, and exits with 1 if the proxy gave a wrong
    answer.
    """
    # Paths and etcd's messages are text, not markup, and a wrapped command could not be pasted.
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    try:
        with console.status("Finding etcd"):
            etcd = etcd or find_etcd()
        wrong_answers = run_until_signal(_demo(console, etcd, exactly_once, keep))
    except (LocalError, OSError) as error:
        raise click.ClickException(str(error)) from None
    if wrong_answers:
        raise click.ClickException("\n  ".join(["the proxy gave wrong answers:", *wrong_answers]))


async def _demo(console: Console, etcd: Path, exactly_once: bool, keep: bool) -> list[str]:
    flags = ["--exactly-once"] if exactly_once else []
    async with start_drill(etcd, list(_ACTS), *flags) as drill:
        cluster, proxy = drill.cluster, drill.proxy
        console.print(f"etcd {(await cluster.members[0].status()).version} is at {cluster.endpoints}")
        console.print(" ".join([f"The proxy is at {proxy.url}", *(f"with {flag}" for flag in flags)]))
        console.print("Eight clients use each. They create, update, get and delete, and never retry.\n")
        acts: list[Act] = []
        for kind, (times, name) in _ACTS.items():
            with console.status(f"{name} ({len(acts) + 1} of {len(_ACTS)})"):
                acts.append(await drill.play(kind, times=times))
        console.print(_comparison(acts))
        _show_errors(console, "Errors on the direct connections", [act.direct for act in acts])
        _show_errors(console, "Errors through the proxy", [act.proxied for act in acts])
        families = text_string_to_metric_families((await proxy.get("/metrics"))[1])
        absorbed = sum(each.value for family in families for each in family.samples if each.name == _ABSORBED)
        console.print(f"\n{absorbed:.0f} calls succeeded because the proxy held them or sent them again.")
        if not exactly_once and any(act.proxied.errors for act in acts):
            console.print(
                "A write in flight when the leader is lost may have applied, so the proxy does not guess.\n"
                "With --exactly-once it finds out."
            )
        if keep:
            console.print(
                f"\nThe cluster stays up until Ctrl-C. Try:\n"
                f"  etcdctl --endpoints {proxy.url} put hello world\n"
                f"  etcd-retry-proxy status --metrics-listen {proxy.metrics_listen}\n"
                f"  kill -9 {(await cluster.leader()).process.pid}  # the leader"
            )
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.Future()
    return [wrong for act in acts for wrong in act.proxied.wrong_answers]


def _comparison(acts: list[Act]) -> Table:
    table = Table("\nFault", box=None, pad_edge=False)
    table.add_column("\nTimes", justify="right")
    for side in ("Direct", "Proxy"):
        for heading in ("calls", "errors", "worst wait"):
            table.add_column(f"{side}\n{heading}", justify="right")
    for act in acts:
        cells = (
            cell
            for report in (act.direct, act.proxied)
            for cell in (str(len(report.requests)), str(len(report.errors)), f"{report.slowest:.2f} s")
        )
        table.add_row(_ACTS[act.kind][1], str(len(act.faults)), *cells)
    return table


def _show_errors(console: Console, heading: str, reports: list[Report]) -> None:
    errors = Counter(error.error for report in reports for error in report.errors)
    console.print(f"\n{heading}:{'' if errors else ' none'}")
    for text, count in errors.most_common():
        console.print(f"{count:5}  {text}")
