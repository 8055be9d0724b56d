"""Calls that find no usable member."""

import asyncio

import grpc
import pytest
from grpc import aio

from etcd_retry_proxy._wire import etcd_pb2 as pb
from tests.support import eventually, reaches

NO_LEADER = grpc.StatusCode.UNAVAILABLE, "etcdserver: no leader"
TOO_MANY = grpc.StatusCode.RESOURCE_EXHAUSTED, "etcdserver: too many requests"


async def error_of(call):
    with pytest.raises(aio.AioRpcError) as raised:
        await call
    return raised.value.code(), raised.value.details()


async def holds(proxy, count):
    await reaches(proxy, "held_calls", count)


@pytest.fixture
def cut_off(relay, make_proxy, connect):
    """`await cut_off(*flags)`: a proxy that reaches no member until `relay.heal()`, and its client."""

    async def make(*flags):
        relay.cut()
        proxy = await make_proxy(relay, *flags, ready=False)
        client = await connect(proxy)
        await client.channel.channel_ready()
        return proxy, client

    return make


async def test_caller_that_gave_up_while_held_is_never_sent_later(relay, cut_off, direct, prefix):
    proxy, client = await cut_off()
    sent = relay.count(b"abandoned!")
    cancelled = asyncio.create_task(client.put(prefix + "cancelled", b"abandoned!", timeout=None))
    patient = asyncio.create_task(client.put(prefix + "patient"))
    await holds(proxy, 2)
    cancelled.cancel()
    expired = await error_of(client.put(prefix + "expired", b"abandoned!", timeout=0.3))
    assert expired[0] is grpc.StatusCode.DEADLINE_EXCEEDED
    await holds(proxy, 1)
    relay.heal()
    await patient
    assert sent.hits == 0
    assert [kv.key for kv in (await direct.get(prefix, prefix=True)).kvs] == [f"{prefix}patient".encode()]
    await reaches(proxy, "absorbed_total", 1, method="KV/Put", reason="no_leader")


async def test_retry_window_bounds_only_calls_with_no_deadline_or_with_hasleader(relay, cut_off, prefix):
    _, client = await cut_off("--retry-window=300ms")
    patient = asyncio.create_task(client.put(prefix))
    assert await error_of(client.put(prefix, timeout=None)) == NO_LEADER
    assert await error_of(client.get(prefix, metadata=[("hasleader", "true")])) == NO_LEADER
    relay.heal()
    await patient
    assert (await client.kv(prefix)).version == 1


async def test_retry_window_never_cuts_short_an_attempt_on_a_healthy_member(
    relay, make_proxy, connect, prefix
):
    proxy = await make_proxy(relay, "--retry-window=100ms")
    trap = relay.delay_request(b"slow!", cut=False)
    put = asyncio.create_task((await connect(proxy)).put(prefix, b"slow!", timeout=None))
    await trap.sprung()
    assert not (await asyncio.wait([put], timeout=1.5))[0]
    await trap.release()
    assert (await put).header.revision


async def test_calls_past_either_bound_are_refused_and_the_held_ones_complete(relay, cut_off, prefix):
    proxy, client = await cut_off("--max-held-calls=3", "--max-held-bytes=1MiB")
    held = [asyncio.create_task(client.put(prefix, bytes(500_000))) for _ in range(2)]
    await holds(proxy, 2)
    assert await error_of(client.put(prefix, bytes(500_000))) == TOO_MANY
    held.append(asyncio.create_task(client.put(prefix)))
    await holds(proxy, 3)
    assert await error_of(client.put(prefix)) == TOO_MANY
    relay.heal()
    await asyncio.gather(*held)
    assert (await client.kv(prefix)).version == 3
    assert [await proxy.metric("shed_total", reason=limit) for limit in ("held_calls", "held_bytes")] == [
        1,
        1,
    ]
    assert await proxy.metric("held_bytes") == 0


async def test_proxy_outlives_etcd_says_why_and_serves_once_there_is_a_quorum(
    make_cluster, make_proxy, connect
):
    cluster = await make_cluster()
    await cluster.call("KV/Put", pb.PutRequest(key=b"k", value=b"v"))
    await cluster.wait_healthy()
    await asyncio.gather(*(member.kill() for member in cluster.members))
    proxy = await make_proxy(cluster, ready=False)
    for url in cluster.urls:
        await eventually(
            lambda url=url: any(
                url in line and "connection refused" in line for line in proxy.logs().splitlines()
            )
        )
    client = await connect(proxy)
    put = asyncio.create_task(client.put("k", "w", timeout=60))
    await holds(proxy, 1)

    cluster.members[0].start()
    cluster.members[1].start()
    await put
    assert (await client.kv("k")).version == 2

    # With no leader anywhere, what a member answers directly is still answered.
    await cluster.wait_healthy()
    await reaches(proxy, "usable_members", 2)  # Or `no_leader` could be left from before the election.
    await (await cluster.leader()).kill()
    await eventually(lambda: proxy.metric("endpoint_state", state="no_leader"))
    assert (await client.kv("k", serializable=True)).value == b"w"
    assert (await client.status()).leader == 0


@pytest.mark.parametrize("flags", [(), ("--exactly-once",)], ids=["default", "exactly-once"])
async def test_write_with_no_deadline_on_a_silent_member_ends_with_the_retry_window(
    relay, make_proxy, connect, prefix, flags
):
    proxy = await make_proxy(relay, "--retry-window=1s", f"--receipt-prefix={prefix}slots/", *flags)
    client = await connect(proxy)
    await client.put(prefix + "first")
    trap = relay.blackhole_on(b"lost!")
    if flags:
        # Or a settle would get through, and the write would succeed.
        for _ in relay.targets:
            relay.blackhole_on(b"fenced ")
    put = asyncio.create_task(client.put(prefix + "key", b"lost!", timeout=None))
    # The member stays silent, so it is only the window that can end the call.
    assert await error_of(asyncio.wait_for(put, 9)) == (NO_LEADER[0], "etcdserver: request timed out")
    assert trap.hits == 1
