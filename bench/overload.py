"""The proxy when it is offered more than it can carry, and 1 GB of calls while all of etcd is down."""

import asyncio
import time
from collections import Counter, defaultdict
from statistics import mean, median

from bench.common import Front, loadgen, print_table
from tests.support.cluster import Cluster
from tests.support.proxy import Proxy
from tools import toolchain

SECONDS = 9
PEAK_SECONDS = 4
ROUNDS = 11


def spread(shares):
    return f"{median(shares):.2f} ({min(shares):.2f} to {max(shares):.2f})"


def passed(checks):
    good = sum(each["calls"] for each in checks)
    return f"{good} of {good + sum(sum((each['errors'] or {}).values()) for each in checks)}"


async def overload(cluster):
    runs, peaks = defaultdict(list), []
    async with Proxy(cluster.endpoints) as proxy:
        logged = len(proxy.logs())

        async def steady(load, seconds, **flags):
            figures = await loadgen(proxy.url, load, connections=8, duration=f"{seconds}s", **flags)
            # In the first seconds the queue fills, and nothing is refused yet.
            return figures | {"rate": mean(figures["per_second"][seconds // 3 : seconds])}

        for _ in range(ROUNDS):
            for factor in (1.5, 2):
                # A machine's speed can change within seconds, so each offer follows a peak of its own.
                limited = await steady("saturate", PEAK_SECONDS, health=True, concurrency=600)
                peaks.append(peak := limited["rate"])
                runs["600 in flight, kube-apiserver's default limit"].append(limited | {"peak": peak})
                offered = await steady("offer", SECONDS, rate=round(factor * peak), health=True)
                runs[f"{factor} times the peak"].append(offered | {"peak": peak})
        misjudged = proxy.logs()[logged:].count("endpoint state")
        megabytes = Front(proxy.url, proxy.process.pid).peak_megabytes()
    rows = [
        [
            title,
            f"{median(f['rate'] for f in rounds):.0f}",
            spread([f["rate"] / f["peak"] for f in rounds]),
            dict(sum((Counter(f["errors"]) for f in rounds), Counter())) or "none",
            f"{max(f['p99'] for f in rounds):.1f}",
            passed([f["health"] for f in rounds]),
            f"{max(f['health']['max'] for f in rounds):.2f}",
        ]
        for title, rounds in runs.items()
    ]
    header = ["Offered", "Answered/s", "Share of peak", "Errors", "p99 s", "Health reads", "Slowest s"]
    title = f"Overload. Peak: {median(peaks):.0f} reads/s. Members misjudged: {misjudged}. {megabytes:.0f} MB"
    print_table(title, header, rows)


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
