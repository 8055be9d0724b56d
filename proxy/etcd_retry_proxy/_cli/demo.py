"""`etcd-retry-proxy demo`."""

import asyncio
import contextlib
import signal
from collections import Counter
from pathlib import Path

import click
from rich.console import Console
from rich.table import Table

from etcd_retry_proxy._lab.cache import find_etcd
from etcd_retry_proxy._lab.cluster import Cluster
from etcd_retry_proxy._lab.faults import strike
from etcd_retry_proxy._lab.load import Load
from etcd_retry_proxy._lab.process import LocalError
from etcd_retry_proxy._lab.proxy import METRIC_PREFIX, Proxy
from etcd_retry_proxy._lab.report import Report
from etcd_retry_proxy._lab.scrape import Metrics

# fault, times, what to say meanwhile, the row's name
_ACTS = (
    ("move", 8, "Moving the leader", "Leader moved"),
    ("kill", 2, "Killing the leader", "Leader killed"),
)
_REST_SECONDS = 0.5


@click.command("demo", short_help="Watch the proxy ride out faults on a local etcd.")
@click.option(
    "--etcd",
    type=click.Path(exists=True, dir_okay=False, executable=True, resolve_path=True, path_type=Path),
    metavar="PATH",
    help="The etcd to run.  [default: etcd on PATH, or else conda-forge's build, fetched once]",
)
@click.option("--exactly-once", is_flag=True, help="Run the proxy with --exactly-once.")
@click.option("--keep", is_flag=True, help="Afterwards, keep the cluster and the proxy up until Ctrl-C.")
def command(etcd: Path | None, exactly_once: bool, keep: bool) -> None:
    """Start three etcd members and the proxy on loopback, move and kill leaders under a small load, and show
    what the proxy absorbed. It touches no other cluster, and exits with 1 if any answer was wrong.
    """
    # Paths and etcd's messages are text, not markup, and a wrapped command could not be pasted.
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    try:
        with console.status("Finding etcd"):
            etcd = etcd or find_etcd()
        wrong_answers = asyncio.run(_demo(console, etcd, exactly_once, keep))
    except (LocalError, OSError) as error:
        raise click.ClickException(str(error)) from None
    except asyncio.CancelledError:
        raise click.Abort from None
    if wrong_answers:
        raise click.ClickException("\n  ".join(["the load got wrong answers:", *wrong_answers]))


async def _demo(console: Console, etcd: Path, exactly_once: bool, keep: bool) -> list[str]:
    if task := asyncio.current_task():
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    flags = ["--exactly-once"] if exactly_once else []
    async with Cluster(etcd) as cluster, Proxy(cluster.endpoints, *flags) as proxy:
        console.print(f"etcd {(await cluster.members[0].status()).version} is at {cluster.endpoints}")
        console.print(f"The proxy is at {proxy.url}")
        console.print("Eight clients create, update, get and delete through it, and never retry.\n")
        reports = await _play(console, cluster, proxy)
        _show_absorbed(console, await proxy.metrics())
        _show_errors(console, reports, exactly_once)
        if keep:
            console.print(
                f"\nThe cluster stays up until Ctrl-C. Try:\n"
                f"  etcdctl --endpoints {proxy.url} put hello world\n"
                f"  etcd-retry-proxy status --metrics-listen {proxy.metrics_listen}\n"
                f"  kill -9 {(await cluster.leader()).process.pid}  # the leader"
            )
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.Future()
    return [wrong for report in reports for wrong in report.wrong_answers]


async def _play(console: Console, cluster: Cluster, proxy: Proxy) -> list[Report]:
    table = Table("Fault", box=None, pad_edge=False)
    for heading in ("Times", "Calls", "Absorbed", "Errors", "Wrong answers", "Slowest"):
        table.add_column(heading, justify="right")
    reports = []
    for fault, times, doing, done in _ACTS:
        absorbed_before = await proxy.metric("absorbed_total")
        with console.status(doing) as status:
            async with Load([proxy.url]) as load:
                for turn in range(times):
                    status.update(f"{doing} ({turn + 1} of {times})")
                    await asyncio.sleep(_REST_SECONDS)
                    await strike(cluster, fault)
        report = load.report
        absorbed = int(await proxy.metric("absorbed_total") - absorbed_before)
        counts = (times, len(report.requests), absorbed, len(report.errors), len(report.wrong_answers))
        table.add_row(done, *map(str, counts), f"{report.slowest:.2f} s")
        reports.append(report)
    console.print(table)
    return reports


def _show_absorbed(console: Console, metrics: Metrics) -> None:
    console.print("\nAbsorbed calls succeeded because the proxy held them or sent them again:")
    for sample in sorted(metrics.samples(f"{METRIC_PREFIX}absorbed_total"), key=lambda sample: -sample.value):
        if sample.value:
            console.print(f"{sample.value:5.0f}  {sample.labels['method']:<9} {sample.labels['reason']}")


def _show_errors(console: Console, reports: list[Report], exactly_once: bool) -> None:
    errors = [error for report in reports for error in report.errors]
    if errors:
        console.print("\nErrors that reached the clients:")
        for (operation, text), count in Counter((e.operation, e.error) for e in errors).most_common():
            console.print(f"{count:5}  {operation:<9} {text}")
        if not exactly_once and all(error.is_write for error in errors):
            console.print(
                "A write in flight when the leader dies may have applied, so the proxy does not guess.\n"
                "With --exactly-once it finds out."
            )
