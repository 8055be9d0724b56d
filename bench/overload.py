"""The proxy when it is offered twice what it can carry, and 1 GB of calls while all of etcd is down."""

import asyncio
import time

from bench.common import Front, loadgen, print_table
from etcd_retry_proxy._local.cluster import Cluster
from etcd_retry_proxy._local.proxy import Proxy
from tools import toolchain

SECONDS = 10


async def overload(cluster):
    async with Proxy(cluster.endpoints) as proxy:
        process = Front(proxy.url, proxy.process.pid)

        async def rate_and_cost(load):
            cpu = process.cpu_seconds()
            figures = await loadgen(proxy.url, load, concurrency=64, connections=8, duration="3s")
            return figures["rate"], (process.cpu_seconds() - cpu) / figures["calls"]

        (peak, read_cost), (_, refusal_cost) = await rate_and_cost("read"), await rate_and_cost("refused")
        rows = []
        for title, load, flags in (
            ("600 in flight, kube-apiserver's default limit", "read", {"concurrency": 600}),
            ("twice the peak rate, with no limit", "offer", {"rate": round(2 * peak)}),
        ):
            logged = len(proxy.logs())
            figures = await loadgen(
                proxy.url, load, connections=8, duration=f"{SECONDS}s", health=True, **flags
            )
            rows.append(
                [
                    title,
                    f"{figures['rate'] / peak:.2f}",
                    figures["errors"] or "none",
                    f"{figures['p99']:.1f}",
                    f"{figures['health']['calls']} of {4 * SECONDS}",
                    proxy.logs()[logged:].count("endpoint state"),
                    f"{process.peak_megabytes():.0f}",
                ]
            )
    header = [
        "Offered",
        "Share of peak",
        "Errors",
        "p99 s",
        "Health reads in 2 s",
        "Members misjudged",
        "Peak MB",
    ]
    refusal = f"A refusal costs {refusal_cost / read_cost:.2f} of a read"
    print_table(f"Overload for {SECONDS} s. Peak: {peak:.0f} reads/s. {refusal}", header, rows)


async def outage(cluster):
    async with Proxy(cluster.endpoints) as proxy:
        await asyncio.gather(*(member.kill() for member in cluster.members))
        process = Front(proxy.url, proxy.process.pid)
        cpu, start = process.cpu_seconds(), time.monotonic()
        flood = asyncio.create_task(loadgen(proxy.url, "flood", rate=100, connections=8, duration="10s"))
        await asyncio.sleep(10)
        share, down = (process.cpu_seconds() - cpu) / (time.monotonic() - start), process.peak_megabytes()
        for member in cluster.members:
            member.start()
        figures = await flood
        await loadgen(proxy.url, "read")
        row = [
            f"{down:.0f}",
            f"{share:.0%}",
            figures["calls"],
            figures["errors"],
            f"{process.peak_megabytes():.0f}",
        ]
    header = [
        "Peak MB while down",
        "CPU while down",
        "Completed afterwards",
        "Refusals",
        "Peak MB with the recovery",
    ]
    print_table("1,000 puts of 1 MB in 10 s, with all of etcd down", header, [row])


async def main():
    async with Cluster(toolchain.path("etcd")) as cluster:
        await loadgen(cluster.urls[0], "seed")
        await overload(cluster)
        await outage(cluster)


if __name__ == "__main__":
    asyncio.run(main())
