"""One member, a relay before it, and a proxy with receipts before that."""

import asyncio
import contextlib
from collections import Counter
from typing import NamedTuple

import grpc
import pytest
from grpc.aio import AioRpcError

from etcd_retry_proxy._wire import etcd_pb2 as pb
from tests.support import Etcd, eventually
from tests.support.cluster import Cluster
from tests.support.proxy import Proxy
from tests.support.relay import Relay
from tests.support.tuned import tuned
from tools import toolchain

RECEIPTS = b"/etcd-retry-proxy/"
DONE, FENCED = b"done ", b"fenced "
# What a relay knows each step by: the value that it puts, up to the attempt's id.
WRITE, SETTLE = (pb.PutRequest(value=mark + bytes(16)).SerializeToString()[:-16] for mark in (DONE, FENCED))
CREATE = pb.PutRequest(value=b"free").SerializeToString()


class Rig(NamedTuple):
    cluster: Cluster
    relay: Relay
    proxy: Proxy
    client: Etcd
    direct: Etcd

    async def slots(self):
        return list((await self.direct.get(RECEIPTS, prefix=True)).kvs)

    async def tidy(self):
        """Wait until the proxy has slots, knows of them all and has deleted the fenced. Returns them."""

        async def agreed():
            slots = await self.slots()
            assert not any(slot.value.startswith(FENCED) for slot in slots)
            return len(slots) == await self.proxy.metric("receipt_slots") and slots

        return await eventually(agreed)

    @contextlib.asynccontextmanager
    async def counting(self, **expected):
        """The block must add exactly these fallbacks, by reason, and doubted writes, by resolution."""
        before = await counts(self.proxy)
        yield
        assert await counts(self.proxy) - before == Counter(expected)

    @contextlib.asynccontextmanager
    async def stranded(self, call):
        """Yields `call` as a task, once etcd has answered it. The proxy learns of the loss at the end."""
        trap = self.relay.lose_reply(WRITE, cut=False)
        task = asyncio.create_task(call)
        await trap.sprung()
        try:
            yield task
        finally:
            self.relay.reset()


async def counts(proxy):
    metrics, found = await proxy.metrics(), Counter()
    for name, label in (("receipt_fallbacks", "reason"), ("unknown_writes", "resolution")):
        for sample in metrics.samples(f"etcd_retry_proxy_{name}_total"):
            found[sample.labels[label]] += int(sample.value)
    return +found


async def refusal(call):
    with pytest.raises(AioRpcError) as caught:
        await call
    return caught.value.details()


async def assert_unknown(call):
    """No etcd client sends a write again on this status."""
    with pytest.raises(AioRpcError) as caught:
        await call
    assert caught.value.code() is grpc.StatusCode.UNAVAILABLE
    assert caught.value.details() == "etcdserver: request timed out"


@contextlib.asynccontextmanager
async def one_member(*flags, version=None):
    # A lone member has no rival, so it need not wait a second before it leads.
    quick = ["--heartbeat-interval=20", "--election-timeout=200", "--unsafe-no-fsync"]
    async with Cluster(
        toolchain.path(f"etcd-{version}" if version else "etcd"), 1, flags=[*quick, *flags]
    ) as it:
        yield it


@contextlib.asynccontextmanager
async def open_rig(*flags, etcd_flags=(), version=None, **tuning):
    """`tuning` is for `tuned`."""
    async with contextlib.AsyncExitStack() as stack:
        enter = stack.enter_async_context
        cluster = await enter(one_member(*etcd_flags, version=version))
        relay = await enter(Relay(cluster.urls))
        proxy = await enter(Proxy(relay.endpoints, "--exactly-once", *flags, program=tuned(**tuning)))
        rig = Rig(cluster, relay, proxy, await enter(Etcd(proxy.url)), await enter(Etcd(cluster.urls[0])))
        await eventually(rig.slots)
        yield rig
