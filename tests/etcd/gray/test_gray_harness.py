"""The gray faults really happen, and end. A slow machine can only lengthen the waits that are asserted."""

import asyncio
import time

import psutil

from tests.support import eventually
from tests.support.traffic import Traffic


async def seconds_for(call):
    start = time.monotonic()
    await call
    return time.monotonic() - start


async def test_slow_disk_delays_each_sync_and_starved_member_stops_and_runs_in_turn(make_cluster, connect):
    # A lone member of etcd 3.4 acknowledges a write before it has synced it.
    (member,) = (await make_cluster(1, version="3.6", slowable_disks=True)).members
    client, process = await connect(member), psutil.Process(member.process.pid)

    async def quick_syncs_and_all():
        name = "etcd_disk_wal_fsync_duration_seconds_bucket"
        return await member.metric(name, le="0.256"), await member.metric(name, le="+Inf")

    await client.put("key")
    quick, every = await quick_syncs_and_all()
    with member.slow_disk():
        assert await seconds_for(client.put("key")) >= 0.3
    assert await quick_syncs_and_all() == (quick, every + 1)

    async def syncs_quickly_again():
        await client.put("key")
        return (await quick_syncs_and_all())[0] > quick

    await eventually(syncs_quickly_again)

    with member.starved():
        await eventually(lambda: process.status() == psutil.STATUS_STOPPED)
        await client.get("key")
        await eventually(lambda: process.status() == psutil.STATUS_STOPPED)
    await eventually(lambda: process.status() != psutil.STATUS_STOPPED)

    (answers_syncs,) = process.children()
    await member.kill()
    await eventually(lambda: has_ended(answers_syncs))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def test_one_connection_dies_while_others_work(shared_cluster, make_relay, connect, prefix):
    relay = await make_relay(shared_cluster.urls[0])
    trap = relay.silence_on(prefix.encode())
    put = asyncio.create_task((await connect(relay)).put(prefix))
    await trap.sprung()
    assert await (await connect(relay)).kv(prefix) is None
    assert not put.done()
    relay.heal()
    assert (await put).header.revision


async def test_wrong_mtu_stops_large_messages_either_way(shared_cluster, make_relay, connect, prefix):
    relay = await make_relay(shared_cluster.urls[0])
    writer, reader, other = [await connect(relay) for _ in range(3)]
    await other.put(prefix + "old", bytes(4096))
    relay.drop_large()
    seen = relay.count(prefix.encode())
    large = [
        asyncio.create_task(writer.put(prefix + "new", bytes(4096))),
        asyncio.create_task(reader.get(prefix + "old")),
    ]
    await eventually(lambda: seen.hits == 2)
    await other.put(prefix + "small")
    assert await other.kv(prefix + "new") is None
    assert not any(call.done() for call in large)
    relay.heal()
    await asyncio.gather(*large)


async def test_distance_adds_a_round_trip_and_keeps_the_order(shared_cluster, make_relay, connect, prefix):
    relay = await make_relay(shared_cluster.urls[0])
    client, value = await connect(relay), bytes(range(256)) * 2000
    relay.add_distance(0.04)
    await client.put(prefix, value)
    assert await seconds_for(client.status()) >= 0.039
    read = asyncio.create_task(client.kv(prefix))
    await asyncio.sleep(0.05)
    relay.heal()
    assert (await read).value == value


async def test_traffic_that_is_behind_its_schedule_still_reads_its_watch(make_cluster, connect, prefix):
    client = await connect((await make_cluster(1)).members[0])
    async with Traffic(client, prefix, rate=1_000_000) as traffic:
        await eventually(lambda: len(traffic.of("create")) >= 500)
        await traffic.goes_on()
    assert traffic.errors == []
