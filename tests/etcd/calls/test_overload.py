"""Calls that come faster than the proxy can work."""

import asyncio
import signal

import grpc
from grpc import aio

from etcd_retry_proxy._wire import etcd_pb2 as pb
from tests.support import eventually, reaches

TOO_MANY = grpc.StatusCode.RESOURCE_EXHAUSTED, "etcdserver: too many requests"


async def rush(proxy, client, prefix, count, last_timeout=60):
    """Puts that the proxy meets all at once, which a Python client is too slow to bring about otherwise."""
    await client.get(prefix)
    put = client.channel.unary_unary("/etcdserverpb.KV/Put")
    proxy.process.freeze()
    requests = (pb.PutRequest(key=f"{prefix}{n}".encode()).SerializeToString() for n in range(count))
    calls = [put(request, timeout=60 if n < count else last_timeout) for n, request in enumerate(requests, 1)]
    # Headers go out in order, and this waits until the last have reached the socket.
    last = client.channel.stream_stream("/etcdserverpb.Watch/Watch")(timeout=20)
    await last.wait_for_connection()
    proxy.process.thaw()
    last.cancel()
    return [asyncio.ensure_future(call) for call in calls]


async def test_excess_is_refused_in_etcds_words_unsent_and_counted(
    shared_cluster, make_proxy, connect, direct, prefix
):
    proxy = await make_proxy(shared_cluster, "--max-held-calls=100")
    puts = await rush(proxy, await connect(proxy), prefix, 1000)
    results = await asyncio.gather(*puts, return_exceptions=True)

    refusals = [result for result in results if isinstance(result, aio.AioRpcError)]
    assert {(error.code(), error.details()) for error in refusals} == {TOO_MANY}
    answered = {f"{prefix}{n}".encode() for n, result in enumerate(results) if isinstance(result, bytes)}
    assert len(answered) > 100
    assert {kv.key for kv in (await direct.get(prefix, prefix=True)).kvs} == answered
    await reaches(proxy, "shed_total", len(refusals), reason="overload")
    assert await proxy.metric("calls_total", method="KV/Put") == 1000
    assert await proxy.metric("errors_total", reason="shed") == len(refusals)
    assert "refusing some" in proxy.logs()


async def test_call_with_a_short_timeout_passes_the_queue(shared_proxy, client, prefix):
    puts = await rush(shared_proxy, client, prefix, 3000, last_timeout=15)
    *revisions, urgent = [pb.Reply.FromString(reply).header.revision for reply in await asyncio.gather(*puts)]
    assert sum(revision > urgent for revision in revisions) > 1000


async def test_watch_keeps_up_with_a_rush_of_writes(shared_proxy, client, direct, prefix):
    async def follow(watch, events):
        while len(events) < 4000:
            events.extend((await watch.receive()).events)

    watches, events, direct_events = (client.watch(), direct.watch()), [], []
    for watch in watches:
        await watch.create(prefix, prefix=True)
    following = asyncio.gather(*map(follow, watches, (events, direct_events)))
    # It must outlast the 100 ms for which etcd sets aside a watch that a burst has overrun.
    await asyncio.gather(*await rush(shared_proxy, client, prefix, 4000))
    # This client reads more slowly than the proxy writes, so it gets time for what has already left.
    shared_proxy.process.freeze()
    enough = max(1000, len(direct_events) // 2)
    try:
        await eventually(lambda: len(events) > enough)
    finally:
        shared_proxy.process.thaw()
    await following


async def test_shutdown_answers_the_calls_that_wait(shared_cluster, make_proxy, connect, prefix):
    proxy = await make_proxy(shared_cluster)
    client = await connect(proxy)
    *puts, urgent = await rush(proxy, client, prefix, 3000, last_timeout=15)
    # Calls are accepted in order, so the proxy now has them all.
    await urgent
    proxy.process.signal(signal.SIGTERM)
    assert not all(put.done() for put in puts)
    await asyncio.gather(*puts)
    assert await proxy.process.wait(20) == 0
