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
from etcd_retry_proxy._transport.native import dial
from tests.etcd.gateway.client import Http, b64, request
from tests.support import STEADY_LEADER, Authority, Etcd, get_op
from tests.support.cluster import Cluster
from tests.support.proxy import Proxy
from tools import toolchain

SIZES = ((70, 200), (700, 2000))
IDLE_SECONDS = 9
MEGABYTE = bytes(1_000_000)
STALL_SECONDS = 3


def under(megabytes, goal):
    return f"{megabytes:.0f}" if megabytes <= goal else f"**{megabytes:.0f}, missed**"


@contextlib.asynccontextmanager
async def holding_json(url, watches):
    """Each quiet watch has a connection of its own."""
    async with contextlib.AsyncExitStack() as stack:
        for number in range(watches):
            http = await stack.enter_async_context(Http(url))
            await http.open_stream("watch", {"create_request": {"key": b64(f"/bench/quiet/{number}")}})
            assert (await http.result())["created"]
        yield


async def sizes():
    async with (
        Cluster(toolchain.path("etcd")) as cluster,
        front("proxy", cluster) as usual,
        front("proxy", cluster) as large,
        holding(usual.url, *SIZES[0]),
        holding(large.url, *SIZES[1]),
        front("proxy", cluster) as over_json,
        holding_json(over_json.url, SIZES[1][1]),
    ):
        proxies = (usual, large, over_json)
        shapes = [("gRPC", *SIZES[0]), ("gRPC", *SIZES[1]), ("JSON", SIZES[1][1], SIZES[1][1])]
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
            for size, proxy, share in zip(shapes, proxies, idle, strict=True)
        ]
    print_table(
        "Size",
        ["Watchers speak", "Connections", "Watches", "MB after load", "Idle CPU", "CPU per write, relative"],
        rows,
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
    asked = get_op("/list/", range_end=b"/list/%03d" % megabytes).range.SerializeToString()
    link.call(RANGE.path, (), None, asked, reader)
    failure = await reader.ended
    await link.close()
    assert failure is None, failure
    assert reader.size > megabytes * len(MEGABYTE)


async def read_json_list(url, megabytes, stall_seconds):
    async with Http(url) as http:
        await http.open_stream("kv/range", {"key": b64("/list/"), "range_end": b64(f"/list/{megabytes:03}")})
        await asyncio.sleep(stall_seconds)
        assert sum([len(data) async for data in http.chunks()]) > megabytes * len(MEGABYTE) * 4 // 3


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
                ("At rest", 0, 0, 0),
                ("One list of 400 MB", 1, 400, 0),
                ("The same, to a reader that stalls", 1, 400, STALL_SECONDS),
                ("Ten lists of 100 MB", 10, 100, 0),
                ("200 lists of 3 MB", 200, 3, 0),
            ):
                cells, goal = [], 150 if count else 58
                for read in (read_list, read_json_list):
                    async with Proxy(cluster.endpoints, *identity.client_flags, listen="unix") as proxy:
                        await asyncio.gather(
                            *(read(proxy.url, megabytes, stall_seconds) for _ in range(count))
                        )
                        cells.append(under(Front(proxy.url, proxy.process.pid).peak_megabytes(), goal))
                rows.append([name, *cells, goal])
    print_table("Peak MB for lists", ["Case", "gRPC", "JSON", "Target"], rows)


async def refused_over_grpc(url, member, connections):
    async with contextlib.AsyncExitStack() as stack:
        clients = [await stack.enter_async_context(Etcd(url)) for _ in range(connections)]
        await asyncio.gather(*(client.put("warm") for client in clients))
        member.freeze()
        puts = (clients[number % connections].put(f"{number}", MEGABYTE, timeout=8) for number in range(600))
        return Counter(error.code().name for error in await asyncio.gather(*puts, return_exceptions=True))[
            "RESOURCE_EXHAUSTED"
        ]


async def refused_over_json(url, member, connections):
    """HTTP/1.1 needs a connection for each open call."""
    put = request("/v3/kv/put", {"key": b64("key"), "value": b64(MEGABYTE)}, headers={"Grpc-Timeout": "8S"})

    async def status():
        async with Http(url) as http:
            http.send(put)
            return (await http.reply()).status

    async with Http(url) as http:
        await http.call("kv/put", {"key": b64("warm")})
    member.freeze()
    return (await asyncio.gather(*(status() for _ in range(connections)))).count(429)


async def frozen():
    rows = []
    for name in ("proxy", "exactly-once"):
        for protocol, send, connections in (
            ("gRPC", refused_over_grpc, 1),
            ("gRPC", refused_over_grpc, 100),
            ("JSON", refused_over_json, 600),
        ):
            async with (
                Cluster(toolchain.path("etcd"), 1, flags=STEADY_LEADER) as cluster,
                front(name, cluster) as proxy,
            ):
                refused = await send(proxy.url, cluster.members[0], connections)
                rows.append([name, protocol, connections, under(proxy.peak_megabytes(), 320), 320, refused])
    header = ["Mode", "Protocol", "Connections", "Peak MB", "Target", "Refused at once"]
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
