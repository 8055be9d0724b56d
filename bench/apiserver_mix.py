"""A real kube-apiserver under a cluster's usual mix, directly and through the recommended set-up.

Both reach the same three members over mutual TLS. The proxy listens on a unix socket, and has --exactly-once.
"""

import asyncio
import contextlib
import json
import os
import tempfile
from collections import Counter
from itertools import chain
from statistics import median, quantiles

import click

from bench.common import Front, print_table, target
from tests.support import STEADY_LEADER, Authority
from tests.support.cluster import Cluster
from tests.support.kubernetes import Apiserver
from tests.support.proxy import Proxy
from tools import toolchain

ROUND_SECONDS = 2
# Events have no cache in kube-apiserver, so each of their watchers is a watch on etcd.
MORE_WATCHERS = 20


class SetUp:
    """A kube-apiserver, and the load that plays its cluster."""

    def __init__(self, api, load, front):
        self.api, self.load, self.front = api, load, front

    async def play(self, rate=0, event_watchers=1, seconds=ROUND_SECONDS):
        parts = {
            "proxy": self.front,
            "kube-apiserver": Front("", self.api.process.pid),
            "load": Front("", self.load.pid),
        }
        before = {name: part.cpu_seconds() for name, part in parts.items()}
        self.load.stdin.write(f"{seconds} {rate} {event_watchers}\n".encode())
        line = await self.load.stdout.readline()
        assert line, "the load met an error or a wrong answer"
        figures = json.loads(line)
        latencies = list(chain.from_iterable(figures["latencies"]))
        cuts = quantiles(latencies, n=100, method="inclusive")
        return {
            "rate": len(latencies) / figures["seconds"],
            "p50": 1000 * cuts[49],
            "p99": 1000 * cuts[98],
            **{
                name: 1e6 * (part.cpu_seconds() - before[name]) / len(latencies)
                for name, part in parts.items()
            },
        }

    async def counts(self):
        """By the metrics that the rule in docs/performance.md names."""
        metrics = await self.api.metrics()
        calls, events = map(metrics.sum, ("etcd_requests_total", "apiserver_storage_events_received_total"))
        return Counter(calls=calls, events=events)


@contextlib.asynccontextmanager
async def set_up(name, front, *flags):
    async with Apiserver(front.url, f"--etcd-prefix=/{name}", *flags) as api:
        load = await asyncio.create_subprocess_exec(
            *(toolchain.path("cluster-mix"), f"-server={api.url}", f"-cacert={api.ca}"),
            env=os.environ | {"TOKEN": api.token},
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            limit=1 << 24,
        )
        try:
            yield SetUp(api, load, front)
        finally:
            await load.communicate(b"")


async def compare(direct, proxied, rounds, rate):
    """Each round's pair of figures. The two take turns to go first."""
    pairs = []
    for number in range(rounds):
        figures = {each: await each.play(rate) for each in (direct, proxied)[:: -1 if number % 2 else 1]}
        pairs.append((figures[direct], figures[proxied]))
    return pairs


def row(title, pairs, name, goal=None, digits=0):
    ratios = sorted(ours[name] / direct[name] for direct, ours in pairs)
    ratio = target(median(ratios), goal, at_most=goal > 1) if goal else f"{median(ratios):.2f}"
    cells = (f"{median(each[name] for each in side):,.{digits}f}" for side in zip(*pairs, strict=True))
    return [title, *cells, f"{ratio} ({ratios[0]:.2f} to {ratios[-1]:.2f})", goal or ""]


async def costs(proxied, rate, idle, rounds):
    """Microseconds for a call and for an event, from rounds that differ only in their watchers."""
    sums = {1: Counter(), MORE_WATCHERS: Counter()}
    clock = asyncio.get_running_loop().time
    for _ in range(rounds):
        for watchers, total in sums.items():
            before, cpu, began = await proxied.counts(), proxied.front.cpu_seconds(), clock()
            await proxied.play(rate, watchers)
            total["cpu"] += 1e6 * (proxied.front.cpu_seconds() - cpu - idle * (clock() - began))
            total.update(await proxied.counts() - before)
    few, many = ({name: value / total["calls"] for name, value in total.items()} for total in sums.values())
    event = (many["cpu"] - few["cpu"]) / (many["events"] - few["events"])
    call = few["cpu"] - event * few["events"]
    return f"{call:.0f}", f"{event:.0f}", f"{few['events']:.2f}"


async def measure(rounds):
    async with contextlib.AsyncExitStack() as stack:
        enter = stack.enter_async_context
        authority = Authority(stack.enter_context(tempfile.TemporaryDirectory()))
        identity = authority.issue("kube-apiserver-etcd-client")
        cluster = await enter(
            Cluster(toolchain.path("etcd"), tls=authority.cluster_tls(), flags=STEADY_LEADER)
        )
        proxy = await enter(Proxy(cluster.urls, "--exactly-once", *identity.client_flags, listen="unix"))
        tls = (
            f"--etcd-cafile={identity.ca}",
            f"--etcd-certfile={identity.cert}",
            f"--etcd-keyfile={identity.key}",
        )
        direct = await enter(set_up("direct", Front(",".join(cluster.urls)), *tls))
        proxied = await enter(set_up("proxied", Front(proxy.url, proxy.process.pid)))
        await compare(direct, proxied, 1, 0)  # To warm up.

        full = await compare(direct, proxied, rounds, 0)
        half = round(median(figures["rate"] for figures, _ in full) / 2)
        paced = await compare(direct, proxied, rounds, half)
        print_table(
            f"32 kubelets and their watchers: medians of {rounds} rounds",
            ["Figure", "Direct", "Proxy", "Ratio, and its range", "Target"],
            [
                row("Requests a second, flat out", full, "rate", 0.9),
                row("p99 in ms, flat out", full, "p99", 1.2, 1),
                row(f"p50 in ms, at {half} a second", paced, "p50", None, 1),
                row(f"p99 in ms, at {half} a second", paced, "p99", 1.2, 1),
                row("kube-apiserver's µs of CPU for a request, flat out", full, "kube-apiserver"),
                row("The load's own", full, "load"),
            ],
        )

        # Others' writes make the proxy ask for its quiet watches' progress, which it does every 3 s.
        cpu = proxied.front.cpu_seconds()
        await direct.play(half // 2, seconds=6)
        idle = (proxied.front.cpu_seconds() - cpu) / 6
        rows = [
            [title, *await costs(proxied, rate, idle, max(1, rounds // 4))]
            for title, rate in ((f"{half // 2} requests a second", half // 2), ("Flat out", 0))
        ]
        header = ["Load", "µs for a call", "µs for an event", "Events for each call"]
        print_table(f"The proxy's CPU, beyond {idle:.3f} cores for probes and quiet watches", header, rows)
        assert not await proxy.metric("receipt_fallbacks_total"), "some writes went without a receipt"


@click.command(help=__doc__)
@click.option("--rounds", default=13, type=click.IntRange(1))
def main(rounds):
    asyncio.run(measure(rounds))


if __name__ == "__main__":
    main()
