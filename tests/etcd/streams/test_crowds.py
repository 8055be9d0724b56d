"""Many streams at once."""

import asyncio

import psutil
import pytest

from etcd_retry_proxy._members.links import QUORUM_READ
from etcd_retry_proxy._wire import etcd_pb2 as pb
from tests.support import eventually, exceeds
from tests.support.watchers import Watchers

SENT_BYTES = "etcd_network_client_grpc_sent_bytes_total"


@pytest.mark.long
async def test_two_thousand_busy_watches_starve_no_read(rig, start, make_proxy, connect, direct, prefix):
    proxy = await make_proxy(rig.cluster)
    client = await connect(proxy)
    watchers = await start(Watchers(proxy.url, prefix, 2000))
    await eventually(lambda: watchers.fewest == 1)

    writes, reads = 0, []

    async def write():
        nonlocal writes
        while True:
            await asyncio.gather(direct.put(prefix), asyncio.sleep(1 / 12))
            writes += 1

    # The writes go on until every read has ended, so a starved read cannot pass by outlasting them.
    writing = asyncio.create_task(write())
    try:
        for _ in range(300):
            reads.append(asyncio.create_task(client.get(prefix, timeout=10)))
            await asyncio.sleep(1 / 100)
        replies = await asyncio.gather(*reads, return_exceptions=True)
    finally:
        writing.cancel()
    assert sum(isinstance(reply, Exception) for reply in replies) == 0
    # Nor do the reads starve the watches.
    await eventually(lambda: watchers.fewest > writes / 4)


@pytest.mark.long
async def test_a_hundred_watchers_that_stop_reading_leave_their_backlog_in_etcd(
    rig, start, client, direct, prefix
):
    count, writes, size = 100, 40, 500_000
    stalled, prompt = await start(Watchers(rig.proxy.url, prefix, count, reading=False)), client.watch()
    await eventually(lambda: stalled.fewest == 1)
    await prompt.create(prefix)
    io_counters = psutil.Process(rig.proxy.process.pid).io_counters
    sent, taken = await rig.member.metric(SENT_BYTES), io_counters().read_chars
    for _ in range(writes):
        await prompt.events_until((await direct.put(prefix, bytes(size))).header.revision)
    await rig.failover()
    await prompt.events_until((await direct.put(prefix)).header.revision)

    async def offered_again():
        return await rig.member.metric(SENT_BYTES) - sent > 500e6

    # etcd counts a message once it has queued it. The proxy can hold no more than it has read.
    await eventually(offered_again)
    await prompt.events_until((await direct.put(prefix)).header.revision)
    assert writes * size < io_counters().read_chars - taken < 200e6
    assert not stalled.ended


async def test_watches_that_are_created_together_share_quorum_reads(rig, start, client, prefix):
    reads, count = rig.relay.count(QUORUM_READ), 500
    rig.relay.blackhole()
    watchers = await start(Watchers(rig.proxy.url, prefix, count))
    await exceeds(rig.proxy, "open_streams", count - 1)
    rig.relay.heal()
    await eventually(lambda: watchers.fewest == 1)
    assert 0 < reads.hits < count / 5


async def test_creates_that_wait_on_one_stream_share_quorum_reads(rig, client, prefix):
    reads, count = rig.relay.count(QUORUM_READ), 200
    stream = client.watch()
    rig.relay.blackhole()
    for _ in range(count):
        await stream.send(pb.WatchRequest(create={"key": prefix.encode()}))
    rig.relay.heal()
    assert [(await stream.receive()).watch_id for _ in range(count)] == list(range(count))
    assert 0 < reads.hits < count / 5
