"""Rate, latency, CPU and memory on a healthy cluster, beside the peers. Rounds are interleaved."""

import asyncio
import contextlib
from collections import defaultdict
from statistics import median

import click

from bench.common import front, loadgen, print_table
from etcd_retry_proxy._lab.cluster import Cluster
from tools import toolchain

FRONTS = ("direct", "grpc-proxy", "bare relay", "proxy", "exactly-once")
LOADS = {
    "serial read": {"load": "read"},
    "serial write": {"load": "write"},
    "64 reads": {"load": "read", "concurrency": 64},
    "64 writes": {"load": "write", "concurrency": 64},
    "64 watched writes": {"load": "write", "concurrency": 64, "watched": True},
    "2 MB list": {"load": "list"},
    "watch delivery": {"load": "watch"},
}


async def measure(names, loads, rounds, seconds):
    async with contextlib.AsyncExitStack() as stack:
        cluster = await stack.enter_async_context(Cluster(toolchain.path("etcd")))
        # The direct client and the bare relay know only the first member.
        await cluster.move_leader(cluster.members[0])
        await loadgen(cluster.urls[0], "seed")
        fronts = {name: await stack.enter_async_context(front(name, cluster)) for name in names}
        runs = defaultdict(list)
        for load in loads:
            for round_ in range(rounds):
                # Back and forth, so that none always inherits the same neighbour's wake.
                for name, each in list(fronts.items())[:: -1 if round_ % 2 else 1]:
                    cpu = each.cpu_seconds()
                    figures = await loadgen(each.url, **LOADS[load], duration=f"{seconds}s")
                    assert not figures["errors"], (name, load, figures)
                    figures["cpu"] = (each.cpu_seconds() - cpu) / figures["calls"]
                    runs[load, name].append(figures | {"megabytes": each.megabytes()})
        return runs


def report(runs):
    def ratio(load, name, base):
        pairs = zip(runs[load, name], runs.get((load, base), ()), strict=False)
        ratios = [ours["rate"] / theirs["rate"] for ours, theirs in pairs]
        return f"{median(ratios):.2f}" if ratios and name != base else ""

    rows = []
    for (load, name), figures in list(runs.items()):
        rate, p50, p99, cpu, size = (
            median(f[k] for f in figures) for k in ("rate", "p50", "p99", "cpu", "megabytes")
        )
        ours = name in ("proxy", "exactly-once")
        bases = ("bare relay", "grpc-proxy", "proxy")
        costs = [f"{cpu * 1e6:.0f}", f"{size:.0f}"] if size else ["", ""]
        rows.append(
            [load, name, f"{rate:.0f}", f"{p50 * 1e3:.2f}", f"{p99 * 1e3:.2f}", *costs]
            + [ratio(load, name, base) if ours or base == "grpc-proxy" else "" for base in bases]
        )
    header = [
        "Load",
        "Through",
        "Calls/s",
        "p50 ms",
        "p99 ms",
        "CPU µs/call",
        "MB",
        "÷ relay",
        "÷ grpc-proxy",
        "÷ proxy",
    ]
    print_table("A healthy cluster (medians of the rounds)", header, rows)


@click.command(help=__doc__)
@click.option("--through", "names", type=click.Choice(FRONTS), multiple=True, default=FRONTS)
@click.option("--load", "loads", type=click.Choice(list(LOADS)), multiple=True, default=list(LOADS))
@click.option("--rounds", default=15)
@click.option("--seconds", default=0.5)
def main(**options):
    report(asyncio.run(measure(**options)))


if __name__ == "__main__":
    main()
