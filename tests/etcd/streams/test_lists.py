"""Long lists on etcd 3.7, while their member fails. `tests/simulation/test_lists.py` holds the timing."""

import asyncio
import contextlib
import itertools

import grpc
import pytest

from etcd_retry_proxy._core.timing import Timing
from etcd_retry_proxy._wire import etcd_pb2 as pb
from tests.support import Etcd, eventually, get_op, put_op, reaches
from tests.support.cluster import Cluster
from tools import toolchain

KEYS = 600
PREFIX = "/listed/"
# With this, a client that stops reading stops the transfer.
SMALL_WINDOW = {"grpc.http2.bdp_probe": 0}


def key(number):
    # Long, so that a list of keys alone is too large for the connections on its way.
    return f"{PREFIX}{number:03}".ljust(20_000, ".")


async def fill(etcd, keys):
    for first in range(0, keys, 20):
        await etcd.txn(success=[put_op(key(number), bytes(30_000)) for number in range(first, first + 20)])


@pytest.fixture(scope="module")
async def filled():
    async with Cluster(toolchain.path("etcd-3.7")) as cluster:
        async with Etcd(cluster.urls[0]) as direct:
            await fill(direct, KEYS)
        yield cluster


@pytest.fixture
async def cluster(filled):
    yield filled
    for member in filled.members:
        member.thaw() if member.running else member.start()
    await filled.wait_healthy()


class Reader:
    def __init__(self, client, **fields):
        self._stream = client.stream("KV/RangeStream", pb.RangeStreamResponse)
        self.request = get_op(PREFIX, prefix=True, **fields).range
        self.chunks = []

    async def begin(self, chunks=2):
        await self._stream.send(self.request)
        await self._stream.half_close()
        self.chunks += [(await self._stream.receive()).range_response for _ in range(chunks)]
        return self

    async def merged(self):
        while (chunk := await self._stream.receive()) is not None:
            self.chunks.append(chunk.range_response)
        *earlier, last = self.chunks
        assert last.HasField("header")
        assert not any(chunk.HasField("header") or chunk.count or chunk.more for chunk in earlier)
        whole = pb.RangeResponse()
        for chunk in self.chunks:
            whole.MergeFrom(chunk)
        return whole

    async def assert_equals_one_range(self, direct):
        """Returns the revision in its header."""
        merged, request = await self.merged(), pb.RangeRequest()
        request.CopyFrom(self.request)
        request.revision, request.serializable = request.revision or merged.header.revision, False
        expected = await direct.call("KV/Range", request, pb.RangeResponse)
        assert (len(merged.kvs), merged.count, merged.more) == (
            len(expected.kvs),
            expected.count,
            expected.more,
        )
        same = merged.kvs == expected.kvs  # pytest would print every value.
        assert same
        assert merged.header.cluster_id == expected.header.cluster_id
        return merged.header.revision


_turns = itertools.count()


async def change_what_is_still_to_come(direct):
    turn = next(_turns)
    await direct.put(key(390), f"changed {turn}")
    await direct.delete(key(300 + turn))
    return (await direct.put(key(380) + f"added {turn}")).header.revision


async def with_first(first, cluster, make_proxy):
    """A proxy that sends its lists to this member."""
    proxy = await make_proxy(sorted(cluster.urls, key=lambda url: url != first.url))
    await reaches(proxy, "usable_members", len(cluster.members))
    return proxy


async def resumes(proxy):
    return await proxy.metric("stream_resumes_total", method="KV/RangeStream")


@pytest.mark.parametrize(("fault", "role"), [("kill", "leader"), ("freeze", "follower")])
async def test_streamed_list_goes_on_at_its_revision(cluster, make_proxy, connect, fault, role):
    leader, (follower, survivor) = await cluster.leader(), await cluster.followers()
    victim = leader if role == "leader" else follower
    proxy, direct = await with_first(victim, cluster, make_proxy), await connect(survivor)
    revision = await cluster.revision()
    reader = await Reader(await connect(proxy, options=SMALL_WINDOW)).begin()
    await change_what_is_still_to_come(direct)

    await victim.kill() if fault == "kill" else victim.freeze()

    assert await reader.assert_equals_one_range(direct) == revision
    assert await resumes(proxy) >= 1


async def test_every_kind_of_list_survives_broken_connections(cluster, make_relay, make_proxy, connect):
    relay, direct = await make_relay(cluster), await connect(cluster.members[0])
    proxy = await make_proxy(relay)
    client = await connect(proxy, options=SMALL_WINDOW)
    earlier = await cluster.revision()
    for fields in (
        {"limit": 400},
        {"limit": 10 * KEYS, "keys_only": True},
        {"limit": 400, "revision": earlier},
        {"limit": 400, "serializable": True},
    ):
        revision, before = (await client.put("elsewhere")).header.revision, await resumes(proxy)
        reader = await Reader(client, **fields).begin(chunks=1)
        latest = await change_what_is_still_to_come(direct)
        relay.reset()
        # As in etcd, the header of a list at a given revision has the store's.
        assert await reader.assert_equals_one_range(direct) == (latest if "revision" in fields else revision)
        assert await resumes(proxy) > before, fields

    # The first request that names the prefix is the read that fixes the revision.
    trap = relay.lose_reply(PREFIX.encode(), skip=1)
    reader = await Reader(client, count_only=True).begin(chunks=0)
    assert await reader.assert_equals_one_range(direct) == latest
    assert trap.has_sprung


async def test_refusals_are_etcds_own(cluster, make_proxy, connect):
    async def ending(to, request):
        call = to.channel.unary_stream("/etcdserverpb.KV/RangeStream")(request, timeout=20)
        with contextlib.suppress(grpc.aio.AioRpcError):
            assert [message async for message in call]
        return await call.code(), await call.details()

    client, direct = await connect(await make_proxy(cluster)), await connect(cluster.members[0])
    reads = ({"revision": 1 << 40}, {"sort_order": 2}, {"min_mod_revision": 1}, {"sort_order": 7})
    for request in (b"", b"\xff", *(get_op(PREFIX, **read).range.SerializeToString() for read in reads)):
        expected = await ending(direct, request)
        assert expected[0] is not grpc.StatusCode.OK
        assert await ending(client, request) == expected


async def test_long_range_does_not_wait_for_a_frozen_member(cluster, make_proxy, connect):
    victim, _ = await cluster.followers()
    proxy = await with_first(victim, cluster, make_proxy)
    client = await connect(proxy, options=SMALL_WINDOW)
    # As a stream, it is not read until `receive`.
    stream = client.stream("KV/Range")
    await stream.send(get_op(PREFIX, prefix=True).range)
    await stream.half_close()
    await stream.call.initial_metadata()
    victim.freeze()
    await eventually(lambda: proxy.metric("endpoint_state", state="stalled"))

    with pytest.raises(grpc.aio.AioRpcError) as broken:
        await stream.receive(timeout=Timing().transfer / 2)

    assert broken.value.code() is grpc.StatusCode.UNAVAILABLE
    assert len((await client.get(PREFIX, prefix=True, limit=100)).kvs) == 100


@pytest.mark.long
async def test_in_a_cluster_of_mixed_versions(make_cluster, make_proxy, connect):
    cluster = await make_cluster(version="3.6")
    first, old, third = cluster.members
    for member in (first, third):
        await member.restart(toolchain.path("etcd-3.7"))
        await cluster.wait_healthy()
    direct = await connect(old)
    await fill(direct, 200)
    before_old, before_new = await asyncio.gather(*(with_first(m, cluster, make_proxy) for m in (old, first)))

    with pytest.raises(grpc.aio.AioRpcError) as refused:
        await Reader(await connect(before_old)).begin(chunks=1)
    assert refused.value.code() is grpc.StatusCode.UNIMPLEMENTED

    reader = await Reader(await connect(before_new, options=SMALL_WINDOW)).begin(chunks=1)
    await first.kill()
    await reader.assert_equals_one_range(direct)
    assert await resumes(before_new) >= 1
