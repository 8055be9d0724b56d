"""How soon a new proxy serves, and kube-apiserver's start on a 500 MB database, directly and through it.

python -m bench.cold_start [first_call] [apiserver]
"""

import asyncio
import base64
import compileall
import contextlib
import os
import sys
import tempfile
import time
from statistics import median

import etcd_retry_proxy
from bench.common import Front, print_table
from etcd_retry_proxy._asking import ask
from etcd_retry_proxy._core.address import parse_endpoint
from etcd_retry_proxy._core.retry.methods import PUT
from etcd_retry_proxy._core.rpc import RpcError
from etcd_retry_proxy._transport.native import dial
from tests.support import Authority, eventually, put_op
from tests.support.cluster import Cluster
from tests.support.kubernetes import Apiserver
from tests.support.proxy import Proxy
from tools import toolchain

CONFIG_MAPS = "/api/v1/namespaces/default/configmaps"
COUNT, SIZE = 5000, 100_000


async def first_write(url):
    """Dial until the proxy listens, and write once. Returns the time of the answer."""
    while True:
        link = dial(parse_endpoint(url))
        with contextlib.suppress(RpcError):
            await link.connect(10)
            break
        await asyncio.sleep(0.005)
    await ask(link, PUT.path, put_op("first").put.SerializeToString(), (), 10)
    answered_at = time.monotonic()
    await link.close()
    return answered_at


async def seconds_to_first_call(cluster, *flags):
    proxy = Proxy(cluster.endpoints, *flags, listen="unix", ready=False)
    start, writing = time.monotonic(), asyncio.create_task(first_write(proxy.url))
    async with proxy:
        return await writing - start, Front(proxy.url, proxy.process.pid).cpu_seconds()


async def first_call():
    """From the launch of the process, before three members over mutual TLS."""
    # An installed package has its bytecode. A checkout may not, and compiling it would double the time.
    compileall.compile_dir(etcd_retry_proxy.__path__[0], quiet=1)
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        authority = Authority(folder)
        tls = authority.issue("proxy").client_flags
        async with Cluster(toolchain.path("etcd"), tls=authority.cluster_tls()) as cluster:
            for name, flags in (("proxy", ()), ("exactly-once", ("--exactly-once",))):
                runs = [await seconds_to_first_call(cluster, *tls, *flags) for _ in range(7)]
                seconds, cpu = map(median, zip(*runs, strict=True))
                shown = f"{seconds:.2f}" if seconds <= 0.5 else f"**{seconds:.2f}, missed**"
                rows.append([name, shown, 0.5, f"{cpu:.2f}"])
    print_table("First write after a start, median of 7", ["Mode", "Seconds", "Target", "CPU seconds"], rows)


async def fill(api):
    data = {"blob": base64.b64encode(os.urandom(SIZE * 3 // 4)).decode()}

    async def create(numbers):
        for n in numbers:
            status, reply = await api.request(
                "POST", CONFIG_MAPS, {"metadata": {"name": f"c{n}"}, "data": data}
            )
            assert status == 201, reply

    await asyncio.gather(*(create(range(worker, COUNT, 8)) for worker in range(8)))


async def seconds_to_start(url, *flags):
    """Until it is ready and its cache of the large resource is full: a watch is refused until then."""
    start = time.monotonic()
    async with Apiserver(url, *flags) as api:

        async def cached():
            query = "watch=1&resourceVersion=0&timeoutSeconds=1&fieldSelector=metadata.name=none"
            asked = time.monotonic()
            return (await api.request("GET", f"{CONFIG_MAPS}?{query}"))[0] == 200 and asked

        return await eventually(cached, 120, interval=0.2) - start


async def apiserver():
    async with contextlib.AsyncExitStack() as stack:
        authority = Authority(stack.enter_context(tempfile.TemporaryDirectory()))
        cluster = await stack.enter_async_context(
            Cluster(toolchain.path("etcd"), 1, tls=authority.cluster_tls())
        )
        client = authority.issue("kube-apiserver-etcd-client")
        direct = [
            f"--etcd-cafile={client.ca}",
            f"--etcd-certfile={client.cert}",
            f"--etcd-keyfile={client.key}",
        ]
        async with Apiserver(cluster.endpoints, *direct) as api:
            await fill(api)
        size = (await cluster.members[0].status()).db_size
        rows = [["direct", f"{await seconds_to_start(cluster.endpoints, *direct):.1f}", "", ""]]
        async with Proxy(cluster.endpoints, *client.client_flags, listen="unix") as proxy:
            seconds, process = await seconds_to_start(proxy.url), Front(proxy.url, proxy.process.pid)
            rows.append(
                ["proxy", f"{seconds:.1f}", f"{process.peak_megabytes():.0f}", f"{process.megabytes():.0f}"]
            )
    header = ["Through", "Seconds", "Proxy's peak MB", "Proxy's MB afterwards"]
    print_table(f"Cold start on {size / 1e6:.0f} MB, nearly all of it in one list", header, rows)


async def main(names):
    parts = {part.__name__: part for part in (first_call, apiserver)}
    if unknown := set(names) - set(parts):
        sys.exit(f"no part is called {', '.join(unknown)}; there are {', '.join(parts)}")
    for name in names or parts:
        await parts[name]()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1:]))
