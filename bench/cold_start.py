"""kube-apiserver's start on a 500 MB database over mTLS: directly, and through the proxy on a socket."""

import asyncio
import base64
import contextlib
import os
import tempfile
import time

from bench.common import Front, print_table
from etcd_retry_proxy._lab.cluster import Cluster
from etcd_retry_proxy._lab.proxy import Proxy
from tests.support import Authority, eventually
from tests.support.kubernetes import Apiserver
from tools import toolchain

CONFIG_MAPS = "/api/v1/namespaces/default/configmaps"
COUNT, SIZE = 5000, 100_000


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


async def main():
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


if __name__ == "__main__":
    asyncio.run(main())
