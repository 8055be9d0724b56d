"""Memory at rest and under stress, idle CPU at two sizes, and what receipts add to the database.

python -m bench.footprint [sizes] [lists] [frozen] [growth]
"""

import asyncio
import contextlib
import sys
import tempfile
from collections import Counter
from statistics import median

from bench.common import Front, front, holding, loadgen, print_table
from etcd_retry_proxy._core.address import parse_endpoint
from etcd_retry_proxy._core.retry.methods import RANGE
from etcd_retry_proxy._lab.proxy import Proxy
from etcd_retry_proxy._transport.native import dial
from tests.support import STEADY_LEADER, Authority, Etcd, get_op
from tests.support.cluster import Cluster
from tools import toolchain

SIZES = ((70, 200), (700, 2000))
IDLE_SECONDS = 9
MEGABYTE = bytes(1_000_000)
STALL_SECONDS = 3


def under(megabytes, goal):
    return f"{megabytes:.0f}" if megabytes <= goal else f"**{megabytes:.0f}, missed**"


async def sizes():
    async with (
        Cluster(toolchain.path("etcd")) as cluster,
        front("proxy", cluster) as usual,
        front("proxy", cluster) as large,
        holding(usual.url, *SIZES[0]),
        holding(large.url, *SIZES[1]),
    ):
        proxies = (usual, large)
        before = [proxy.cpu_seconds() for proxy in proxies]
        await asyncio.sleep(IDLE_SECONDS)
        idle = [
            (proxy.cpu_seconds() - cpu) / IDLE_SECONDS for proxy, cpu in zip(proxies, before, strict=True)
        ]
        # Under writes, so that the quiet watches need their progress.
        costs = {proxy: [] for proxy in proxies}
        for _ in range(3):
            for proxy in proxies:
                cpu = proxy.cpu_seconds()
                figures = await loadgen(proxy.url, "write", concurrency=64, duration="3s")
                costs[proxy].append((proxy.cpu_seconds() - cpu) / figures["calls"])
        rows = [
            [
                *size,
                f"{proxy.megabytes():.0f}",
                f"{share:.1%}",
                f"{median(costs[proxy]) / median(costs[usual]):.2f}",
            ]
            for size, proxy, share in zip(SIZES, proxies, idle, strict=True)
        ]
    print_table(
        "Size", ["Connections", "Watches", "MB after load", "Idle CPU", "CPU per write, relative"], rows
    )


class Reader:
    """Counts a list's bytes and keeps none, so that many can run at once. It may stall at the start."""

    def __init__(self, stall_seconds):
        self.size = 0
        self.ended = asyncio.get_running_loop().create_future()
        self._stall_seconds = stall_seconds

    def on_long_reply(self, size, start, rest):
        self.on_message(start)
        if self._stall_seconds:
            rest.pause()
            asyncio.get_running_loop().call_later(self._stall_seconds, rest.resume)
        return self

    def on_message(self, part):
        self.size += len(part)

    def on_reply(self, reply):
        self.on_message(reply)
        self.on_end(None)

    def on_end(self, failure):
        self.ended.set_result(failure)

    on_failure = on_end


async def read_list(url, megabytes, stall_seconds):
    link, reader = dial(parse_endpoint(url)), Reader(stall_seconds)
    await link.connect(10)
    request = get_op("/list/", range_end=b"/list/%03d" % megabytes).range.SerializeToString()
    link.call(RANGE.path, (), None, request, reader)
    failure = await reader.ended
    await link.close()
    assert failure is None, failure
    assert reader.size > megabytes * len(MEGABYTE)


async def lists():
    """Over mutual TLS to etcd, as in Kubernetes. Each row has a proxy of its own."""
    with tempfile.TemporaryDirectory() as folder:
        authority = Authority(folder)
        identity = authority.issue("proxy")
        async with Cluster(toolchain.path("etcd"), 1, tls=authority.cluster_tls()) as cluster:
            async with Etcd(cluster.urls[0], tls=identity.pem) as direct:
                for number in range(400):
                    await direct.put(f"/list/{number:03}", MEGABYTE)
            rows = []
            for name, count, megabytes, stall_seconds in (
                ("One list of 400 MB", 1, 400, 0),
                ("The same, to a reader that stalls", 1, 400, STALL_SECONDS),
                ("Ten lists of 100 MB", 10, 100, 0),
                ("200 lists of 3 MB", 200, 3, 0),
            ):
                async with Proxy(cluster.endpoints, *identity.client_flags, listen="unix") as started:
                    proxy = Front(started.url, started.process.pid)
                    if not rows:
                        rows.append(["At rest", under(proxy.megabytes(), 55 * 1.048576), "58 (55 MiB)"])
                    await asyncio.gather(
                        *(read_list(proxy.url, megabytes, stall_seconds) for _ in range(count))
                    )
                    rows.append([name, under(proxy.peak_megabytes(), 150), 150])
    print_table("Memory for lists", ["Case", "Peak MB", "Target"], rows)


async def puts_to_frozen_etcd(name, connections):
    async with contextlib.AsyncExitStack() as stack:
        cluster = await stack.enter_async_context(Cluster(toolchain.path("etcd"), 1, flags=STEADY_LEADER))
        proxy = await stack.enter_async_context(front(name, cluster))
        clients = [await stack.enter_async_context(Etcd(proxy.url)) for _ in range(connections)]
        await asyncio.gather(*(client.put("warm") for client in clients))
        cluster.members[0].freeze()
        puts = (clients[number % connections].put(f"{number}", MEGABYTE, timeout=8) for number in range(600))
        codes = Counter(error.code().name for error in await asyncio.gather(*puts, return_exceptions=True))
        refused = codes["RESOURCE_EXHAUSTED"]
        return [name, connections, under(proxy.peak_megabytes(), 320), 320, refused]


async def frozen():
    rows = [
        await puts_to_frozen_etcd(name, count) for name in ("proxy", "exactly-once") for count in (1, 100)
    ]
    header = ["Mode", "Connections", "Peak MB", "Target", "Refused at once"]
    print_table("600 puts of 1 MB to a frozen etcd", header, rows)


async def bytes_per_write(name, size):
    async with Cluster(toolchain.path("etcd"), 1) as cluster, front(name, cluster) as proxy:
        member, gauge = cluster.members[0], "etcd_mvcc_db_total_size_in_use_in_bytes"
        before = await member.metric(gauge)
        figures = await loadgen(proxy.url, "write", concurrency=64, duration="2s", **{"value-bytes": size})
        await member.defragment()  # Commits what is pending.
        return round((await member.metric(gauge) - before) / figures["calls"])


async def growth():
    # Two sizes, because a receipt can vanish in the room that large values leave on a page.
    modes = ("proxy", "exactly-once")
    rows = [[size, *[await bytes_per_write(name, size) for name in modes]] for size in (10, 1000)]
    print_table("Database bytes per write, until compaction", ["Value", *modes], rows)


async def main(names):
    parts = {part.__name__: part for part in (sizes, lists, frozen, growth)}
    if unknown := set(names) - set(parts):
        sys.exit(f"no part is called {', '.join(unknown)}; there are {', '.join(parts)}")
    for name in names or parts:
        await parts[name]()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1:]))
