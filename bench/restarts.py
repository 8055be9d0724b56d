"""What a clientv3 client sees while the proxy is restarted: alone, on systemd's socket, and as one of two.

python -m bench.restarts [RESTARTS]
"""

import asyncio
import compileall
import sys

import etcd_retry_proxy
from bench.common import print_table, target
from etcd_retry_proxy._lab.ports import HOST, free_port
from tests.support import eventually
from tests.support.cluster import Cluster
from tests.support.proxy import Proxy
from tests.support.restarts import SERVE, Activated, SteadyCalls
from tools import toolchain


async def alone(cluster, restarts):
    async with Proxy(cluster.endpoints) as proxy, SteadyCalls([proxy.url]) as client:
        for _ in range(restarts):
            await client.progress()
            await proxy.restart()
        await client.progress()
    return client.figures


async def on_a_held_socket(cluster, restarts):
    tcp = f"{HOST}:{free_port()}"
    flags = (f"--endpoints={cluster.endpoints}", f"--listen={tcp}", f"--metrics-listen={HOST}:{free_port()}")
    async with Activated([*SERVE, *flags], [tcp]) as held:
        async with SteadyCalls([tcp]) as first:  # Its first call waits for the first start.
            await first.progress()
        async with SteadyCalls([tcp]) as client:
            for _ in range(restarts):
                await client.progress()
                await held.restart()
            await client.progress()
    return client.figures


async def as_one_of_two(cluster, restarts):
    async with (
        Proxy(cluster.endpoints) as first,
        Proxy(cluster.endpoints) as second,
        SteadyCalls([first.url, second.url]) as client,
    ):
        await client.progress()
        for turn in range(restarts):
            proxy = (first, second)[turn % 2]
            await proxy.restart()
            # The client comes back after its own back-off, and only then may the other proxy go.
            await eventually(lambda proxy=proxy: proxy.metric("calls_total", method="KV/Put"), 60)
    return client.figures


async def main(restarts=6):
    # An installed package has its bytecode. A checkout may not, and compiling it would double the time.
    compileall.compile_dir(etcd_retry_proxy.__path__[0], quiet=1)
    rows = []
    async with Cluster(toolchain.path("etcd")) as cluster:
        for way, goal in ((alone, None), (on_a_held_socket, 1.0), (as_one_of_two, 0.3)):
            figures = await way(cluster, int(restarts))
            assert not figures["wrong"], figures
            longest = target(figures["longest"], goal, at_most=True) if goal else f"{figures['longest']:.2f}"
            name = way.__name__.replace("_", " ")
            rows.append([name, figures["calls"], len(figures["errors"] or ()), longest, goal or ""])
    header = ["The proxy runs", "Calls", "Errors", "Longest call, seconds", "Target"]
    print_table(f"{restarts} restarts with SIGTERM, under four callers", header, rows)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
