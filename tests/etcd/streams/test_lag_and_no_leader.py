"""Streams on a member that lags, and with no leader in sight."""

import asyncio

import grpc
import pytest

from tests.support import eventually, reaches

HAS_LEADER = [("hasleader", "true")]


async def test_a_lagging_member_moves_no_watch_backwards(make_cluster, make_relay, make_proxy, connect):
    # The member that is cut off keeps its faith in the leader for seconds, so the proxy will use it.
    cluster = await make_cluster(partitionable=True, member_flags={1: ["--election-timeout=10000"]})
    ahead, behind, _ = cluster.members
    await cluster.move_leader(ahead)
    relay = await make_relay([ahead.url, behind.url])
    proxy = await make_proxy(relay)
    client, direct = await connect(proxy), await connect(ahead)

    async def resumed_on_the_lagging_member():
        """The proxy leaves that member within a second, so a slow machine may need another try."""
        await cluster.heal()
        relay.heal()
        await reaches(proxy, "usable_members", 2)
        stream = client.watch()
        await stream.create("key")
        await cluster.partition(behind)
        for _ in range(2):
            revision = (await direct.put("key")).header.revision
        await stream.events_until(revision)
        relay.cut(ahead.url)
        await stream.request_progress()
        await asyncio.sleep(0.3)
        if await behind.metric("etcd_debugging_mvcc_watcher_total"):
            return stream, revision
        stream.cancel()
        return None

    stream, revision = await eventually(resumed_on_the_lagging_member)
    fresh = client.watch()
    creating = asyncio.create_task(fresh.create("key"))
    with pytest.raises(TimeoutError):
        await stream.receive(timeout=0.3)
    assert (await behind.status()).header.revision < revision
    await cluster.heal()
    reply = await stream.receive()
    assert (reply.watch_id, reply.header.revision) == (-1, revision)
    assert (await creating).header.revision == revision

    await direct.put("key")
    for each in (stream, fresh):
        assert [event.kv.mod_revision for event in await each.events_until(revision + 1)] == [revision + 1]


async def test_with_no_leader_only_streams_that_asked_for_one_end(make_cluster, make_proxy, connect):
    cluster = await make_cluster(2)
    proxy = await make_proxy(cluster.members[0].url, "--retry-window=1s")
    client = await connect(proxy)
    lease = await client.grant(60)
    asking, patient = client.watch(metadata=HAS_LEADER), client.watch()
    asking_renewals, patient_renewals = client.keepalive(metadata=HAS_LEADER), client.keepalive()
    for stream in (asking, patient):
        await stream.create("key")
    for stream in (asking_renewals, patient_renewals):
        await stream.renew(lease)

    cluster.members[1].freeze()
    for stream in (asking, asking_renewals):
        with pytest.raises(grpc.aio.AioRpcError) as ended:
            await stream.receive()
        assert (ended.value.code(), ended.value.details()) == (
            grpc.StatusCode.UNAVAILABLE,
            "etcdserver: no leader",
        )
    renewing = asyncio.create_task(patient_renewals.renew(lease))
    cluster.members[1].thaw()
    assert await renewing == 60
    await cluster.wait_healthy()
    assert await patient.events_until((await client.put("key")).header.revision)


async def test_a_pause_of_the_proxy_is_not_taken_for_a_missing_leader(rig, make_proxy, connect, prefix):
    proxy = await make_proxy(rig.cluster, "--retry-window=1s")
    client = await connect(proxy)
    stream = client.watch(metadata=HAS_LEADER)
    await stream.create(prefix)
    proxy.process.freeze()
    await asyncio.sleep(4.2)  # Over a second past the stream's next look for a leader.
    proxy.process.thaw()
    assert await stream.events_until((await client.put(prefix)).header.revision)


async def test_while_no_member_answers_streams_that_asked_for_a_leader_wait(rig, make_proxy, connect, prefix):
    client = await connect(await make_proxy(rig.relay, "--retry-window=200ms"))
    lease = await client.grant(60)
    watch, renewals = client.watch(metadata=HAS_LEADER), client.keepalive(metadata=HAS_LEADER)
    await watch.create(prefix)
    rig.relay.cut()
    renewing = asyncio.create_task(renewals.renew(lease))
    with pytest.raises(TimeoutError):
        await watch.receive(timeout=1)
    rig.relay.heal()
    assert await renewing == 60
    assert await watch.events_until((await client.put(prefix)).header.revision)


async def test_with_no_quorum_history_can_be_watched_and_rights_are_judged_again_later(
    cluster, make_proxy, connect
):
    alone = (await cluster.followers())[0]
    proxy, direct = await make_proxy(alone.url), await connect(await cluster.leader())
    client = await connect(proxy)
    revision = (await client.put("key", "public")).header.revision
    await cluster.partition(alone)
    await direct.enable_auth(cluster)
    await direct.put("key", "secret")
    await reaches(proxy, "usable_members", 0)

    stream = client.watch()
    assert not (await stream.create("key", start_revision=1)).canceled
    assert [event.kv.value for event in await stream.events_until(revision)] == [b"public"]
    await cluster.heal()
    with pytest.raises(grpc.aio.AioRpcError) as ended:
        await stream.receive()
    assert ended.value.code() == grpc.StatusCode.UNAVAILABLE


async def test_a_compaction_that_passes_through_brings_quiet_watches_up_to_date(
    rig, client, direct, prefix, old_etcd
):
    stream = client.watch()
    await stream.create(f"{prefix}quiet")
    for _ in range(3):
        revision = (await direct.put(f"{prefix}busy")).header.revision
    await client.compact(revision)
    await client.get(prefix)
    await rig.failover()
    await direct.put(f"{prefix}quiet")
    assert (await stream.receive()).canceled == old_etcd
