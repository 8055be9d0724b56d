"""A client on grpc-js before the native transport, and the way back: `--transport grpcio`."""

import asyncio
import json
from pathlib import Path

import grpc
import pytest

from tests.support import during_an_election, run
from tools import toolchain

PROTO = Path(__file__).parents[3] / "protos/etcd_retry_proxy/_wire/etcd.proto"


async def test_grpc_js_client_is_served(shared_cluster, make_proxy, prefix):
    proxy = await make_proxy(shared_cluster)
    done = await run("node", toolchain.path("grpc-js"), proxy.url.removeprefix("http://"), prefix, PROTO)
    assert json.loads(done.stdout) == {
        "created": True,
        "events": 6,
        "listed": 6,
        "read": 500,
        "error": [
            grpc.StatusCode.OUT_OF_RANGE.value[0],
            "etcdserver: mvcc: required revision is a future revision",
        ],
        "cancelled": grpc.StatusCode.CANCELLED.value[0],
    }


@pytest.mark.long
async def test_grpcio_transport_serves_a_burst_and_hides_an_election(make_cluster, make_proxy, connect):
    cluster = await make_cluster()
    proxy = await make_proxy(cluster, "--transport=grpcio")
    client = await connect(proxy)
    watch = client.watch()
    await watch.create("key")
    first = (await client.put("key", "first")).header.revision
    reads = await asyncio.gather(*(client.kv("key", timeout=120) for _ in range(4000)))
    assert {kv.value for kv in reads} == {b"first"}

    second = (await during_an_election(cluster, proxy, lambda: client.put("key", "second"))).header.revision
    assert [event.kv.mod_revision for event in await watch.events_until(second)] == [first, second]
    assert await proxy.stop() == 0
