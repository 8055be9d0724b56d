"""Slow, vanished and finished clients leave nothing behind."""

import asyncio
import base64
import json

import grpc
import pytest

from etcd_retry_proxy._wire import etcd_pb2 as pb
from tests.etcd.gateway.client import Http, under
from tests.support import eventually, reaches

WATCHERS = "etcd_debugging_mvcc_watcher_total"
SENT_BYTES = "etcd_network_client_grpc_sent_bytes_total"


async def levels(rig):
    return (
        await rig.proxy.metric("tasks"),
        await rig.proxy.metric("open_streams"),
        await rig.member.metric(WATCHERS),
    )


async def at_rest(rig):
    """The levels once earlier tests' streams have ended, at etcd too, and two readings agree."""
    await reaches(rig.member, "etcd_debugging_mvcc_watch_stream_total", 0)

    async def steady():
        first = await levels(rig)
        return first[1] == 0 and first == await levels(rig) and first

    return await eventually(steady)


async def returns_to(rig, before):
    async def returned():
        tasks, *others = await levels(rig)
        # A probe in flight, or a link that was closing, may have added to the earlier count.
        assert tasks <= before[0]
        assert tuple(others) == before[1:]
        return True

    await eventually(returned)


async def test_a_client_that_stops_reading_holds_up_only_its_own_upstream(
    rig, connect, client, direct, prefix
):
    before = await at_rest(rig)
    watches, writes, size = 100, 40, 1 << 17
    stalled = await connect(rig.proxy, options={"grpc.http2.bdp_probe": 0})
    slow, vanishing, prompt = stalled.watch(), stalled.watch(), client.watch()
    for _ in range(watches):
        await vanishing.create(prefix)
    await slow.create(prefix)
    await prompt.create(prefix)
    sent_before = await rig.member.metric(SENT_BYTES)
    for _ in range(writes):
        revision = (await direct.put(prefix, bytes(size))).header.revision
        await prompt.events_until(revision)

    async def sent_once_still():
        sent = await rig.member.metric(SENT_BYTES)
        await asyncio.sleep(0.2)
        return sent == await rig.member.metric(SENT_BYTES) and sent - sent_before

    # The backlog of 500 MB stays in etcd's store. The proxy can hold no more than it was sent.
    assert await eventually(sent_once_still) < watches * writes * size / 10

    await rig.failover()
    events = await slow.events_until(revision)
    assert [event.kv.mod_revision for event in events] == list(range(revision - writes + 1, revision + 1))
    await stalled.channel.close()
    prompt.cancel()
    await returns_to(rig, before)


@pytest.mark.parametrize("fragment", [False, True])
async def test_a_catch_up_too_long_to_hold_comes_in_whole_revisions(client, direct, prefix, fragment):
    value, revisions = bytes(200_000), []
    for _ in range(100):
        ops = [pb.Op(put={"key": f"{prefix}{key}".encode(), "value": value}) for key in "ab"]
        revisions.append((await direct.txn(success=ops)).header.revision)
    watch = client.watch()
    await watch.create(prefix, prefix=True, start_revision=revisions[0], fragment=fragment)
    responses, keys = [], []
    while len(keys) < 200:
        responses.append(response := await watch.receive())
        keys += [(event.kv.mod_revision, event.kv.key[-1:]) for event in response.events]
        assert all(event.kv.value == value for event in response.events)
        assert response.fragment or len(keys) % 2 == 0
    assert keys == [(revision, key) for revision in revisions for key in (b"a", b"b")]
    # etcd sent these 40 MB as one response.
    assert sum(not response.fragment for response in responses) > 10


async def test_a_revision_too_long_to_hold_passes_through_at_each_watchers_pace(
    rig, connect, client, direct, prefix
):
    value, keys = bytes(1_000_000), [f"{prefix}{number:02}".encode() for number in range(36)]
    for key in keys:
        await direct.put(key, value)
    reading, in_fragments = client.watch(), client.watch()
    await reading.create(prefix, prefix=True, prev_kv=True)
    await in_fragments.create(prefix, prefix=True, prev_kv=True, fragment=True)
    create = {"create_request": under(prefix) | {"prev_kv": True}}
    stalled = (await connect(rig.proxy, options={"grpc.http2.bdp_probe": 0})).watch()
    await stalled.create(prefix, prefix=True, prev_kv=True)
    async with Http(rig.proxy) as over_json, Http(rig.proxy) as stalled_over_json:
        for http in (over_json, stalled_over_json):
            await http.open_stream("watch", create)
            await http.result()
        revision = (await direct.delete(prefix, prefix=True)).header.revision

        expected = [(key, value) for key in keys]
        for events in ((await reading.receive()).events, await in_fragments.events_until(revision)):
            assert [(event.kv.key, event.prev_kv.value) for event in events] == expected
        line = bytearray()
        while not line.endswith(b"\n"):
            line += await over_json.chunk()
        olds = [event["prev_kv"] for event in json.loads(line)["result"]["events"]]
        assert [(base64.b64decode(kv["key"]), base64.b64decode(kv["value"])) for kv in olds] == expected

        # The rest of the stalled ones' message is still in etcd. They must not take a part for the whole.
        await stalled_over_json.chunk()
        await rig.failover()
        with pytest.raises(grpc.aio.AioRpcError) as broken:
            await stalled.receive()
        assert broken.value.code() is grpc.StatusCode.UNAVAILABLE
        with pytest.raises(asyncio.IncompleteReadError):
            await anext(data async for data in stalled_over_json.chunks() if b"\n" in data)

        later = (await direct.put(prefix)).header.revision
        for watch in (reading, in_fragments):
            assert len(await watch.events_until(later)) == 1
        assert len((await over_json.result())["events"]) == 1


@pytest.mark.long
async def test_a_resumed_watch_gets_a_long_revision_apart_from_later_ones(rig, client, direct, prefix):
    for number in range(6):
        await direct.put(f"{prefix}old/{number}", bytes(1_000_000))
    await (watch := client.watch()).create(prefix, prefix=True, prev_kv=True)
    rig.relay.cut()
    await direct.delete(f"{prefix}old/", prefix=True)
    for number in range(35):
        await direct.put(f"{prefix}{number}", bytes(1_000_000))
    rig.relay.heal()
    assert [len((await watch.receive()).events) for _ in range(36)] == [6] + [1] * 35


async def test_ten_thousand_dropped_watches_leave_no_task_and_no_watcher(
    rig, connect, client, direct, prefix
):
    before = await at_rest(rig)
    start = (await direct.put(prefix)).header.revision + 1
    create = pb.WatchRequest(create={"key": prefix.encode(), "start_revision": start})

    async def open_watches(etcd, count=25):
        stream = etcd.watch()
        for _ in range(count):
            await stream.send(create)
        replies = [await stream.receive() for _ in range(count)]
        assert [(r.watch_id, r.created, r.canceled) for r in replies] == [
            (n, True, False) for n in range(count)
        ]
        return stream

    async def open_thousands(etcd, thousands):
        return await asyncio.gather(*(open_watches(etcd) for _ in range(40 * thousands)))

    async def watchers_reach(count):
        await reaches(rig.member, WATCHERS, before[2] + count)

    creates = 0

    def halfway(frame):
        nonlocal creates
        creates += frame.count(prefix.encode())
        return creates > 1000

    # Opened during a fault, and dropped during the next.
    trap = rig.relay.drop_request(halfway)
    streams = await open_thousands(client, 2)
    assert trap.has_sprung
    rig.relay.cut()
    for stream in streams:
        stream.cancel()
    rig.relay.heal()

    # Cancelled one by one, on streams that stay open.
    streams = await open_thousands(client, 1)
    await watchers_reach(1000)
    for stream in streams:
        for watch_id in range(25):
            await stream.cancel_watch(watch_id)
    for stream in streams:
        assert all([(await stream.receive()).canceled for _ in range(25)])
    await watchers_reach(0)

    # Dropped with their connection.
    leaving = await connect(rig.proxy)
    streams += await open_thousands(leaving, 7)
    await watchers_reach(7000)
    await leaving.channel.close()
    await client.channel.close()
    await returns_to(rig, before)
