"""Memory and idle CPU at the usual size and at ten times it, and what receipts add to the database."""

import asyncio
from statistics import median

from bench.common import front, holding, loadgen, print_table
from etcd_retry_proxy._lab.cluster import Cluster
from tools import toolchain

SIZES = ((70, 200), (700, 2000))
IDLE_SECONDS = 9


async def sizes(cluster):
    async with (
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


async def main():
    async with Cluster(toolchain.path("etcd")) as cluster:
        await sizes(cluster)
    await growth()


if __name__ == "__main__":
    asyncio.run(main())
