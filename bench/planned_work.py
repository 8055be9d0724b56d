"""What a clientv3 client sees of planned work on the leader, and how soon --move-leader cures a slow one.

python -m bench.planned_work [ROUNDS]
"""

import asyncio
import sys
import time

from bench.common import print_table
from etcd_retry_proxy._lab.faults import add_ballast
from tests.support import Etcd, acquainted, eventually, run
from tests.support.cluster import Cluster
from tests.support.proxy import Proxy
from tests.support.restarts import SteadyCalls
from tools import toolchain


async def restart(member):
    await member.restart()


async def defragment(member):
    async with member.defragmenting():
        await asyncio.sleep(3)


async def defragment_for_15_s(member):
    async with member.defragmenting():
        await asyncio.sleep(15)


async def with_work(cluster, work, flags, rounds, *, drains):
    async with Proxy(cluster.endpoints, *flags) as proxy:
        await acquainted(proxy)

        async def command(name, member):
            address = f"--metrics-listen={proxy.metrics_listen}"
            if drains:
                await run(sys.executable, "-m", "etcd_retry_proxy", name, member.url, address)

        async with SteadyCalls([proxy.url]) as client:
            for _ in range(rounds):
                await client.progress()
                leader = await cluster.leader()
                await command("drain", leader)
                await work(leader)
                await cluster.wait_healthy()
                await command("undrain", leader)
            await client.progress()
    return client.figures


async def seconds_until_quick(cluster):
    async with Proxy(cluster.endpoints, "--move-leader") as proxy, Etcd(proxy.url) as client:
        await acquainted(proxy)
        leader = await cluster.leader()
        async with SteadyCalls([proxy.url]):
            with leader.slow_disk():
                began = time.monotonic()

                async def is_quick():
                    sent_at = time.monotonic()
                    writer = (await client.put("key")).header.member_id
                    return writer != leader.id and time.monotonic() - sent_at < 0.1

                await eventually(is_quick, 60)
                return time.monotonic() - began


_DRAINS = (((), False), ((), True), (("--exactly-once",), True))
CASES = {
    restart: _DRAINS,
    defragment: _DRAINS,
    defragment_for_15_s: ((("--move-leader",), False), (("--move-leader", "--exactly-once"), False)),
}


async def main(rounds=2):
    async with Cluster(toolchain.path("etcd"), slowable_disks=True) as cluster:
        await add_ballast(cluster)
        rows = []
        for work, cases in CASES.items():
            for flags, drains in cases:
                it = await with_work(cluster, work, flags, rounds, drains=drains)
                assert not it["wrong"], it
                title = " ".join([work.__name__.replace("_", " "), *flags, "after drain" * drains]).strip()
                longest = f"{it['longest']:.2f} s"
                rows.append([title, it["calls"], len(it["errors"] or ()), longest])
        print_table(f"Work on the leader, {rounds} times", ["Work", "Calls", "Errors", "Longest call"], rows)
        seconds = [await seconds_until_quick(cluster) for _ in range(rounds)]
        print("With --move-leader, writes are quick again after", ", ".join(f"{it:.1f} s" for it in seconds))


if __name__ == "__main__":
    asyncio.run(main(*map(int, sys.argv[1:])))
