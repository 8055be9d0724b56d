"""A watch behind a member or a connection that is sick, but not dead. The simulation checks the times."""

import asyncio

import pytest

from etcd_retry_proxy._wire import etcd_pb2 as pb
from tests.support import STEADY_LEADER, VERDICT_SECONDS, eventually, reaches
from tests.support.cluster import Cluster
from tools import toolchain

WATCHERS = "etcd_debugging_mvcc_watcher_total"


@pytest.fixture(scope="module")
async def steady_cluster():
    async with Cluster(toolchain.path("etcd"), flags=STEADY_LEADER) as cluster:
        yield cluster


@pytest.fixture
async def members(steady_cluster):
    """The leader comes last, so that watches go to a follower."""
    return [*await steady_cluster.followers(), await steady_cluster.leader()]


@pytest.mark.long
async def test_a_watch_leaves_a_starved_member_and_does_not_flap_with_it(
    members, make_proxy, connect, prefix
):
    sick, _, leader = members
    proxy = await make_proxy([member.url for member in members])
    stream, direct, written = (await connect(proxy)).watch(), await connect(leader), []
    await stream.create(prefix)
    await reaches(sick, WATCHERS, 1)

    async def write_until_slow():
        written.append((await direct.put(prefix)).header.revision)
        return await proxy.metric("endpoint_state", endpoint=sick.url, state="slow")

    with sick.starved():
        await eventually(write_until_slow, VERDICT_SECONDS)
        await reaches(sick, WATCHERS, 0)
    await reaches(proxy, "endpoint_state", 1, endpoint=sick.url, state="serving")
    written.append((await direct.put(prefix)).header.revision)
    assert [event.kv.mod_revision for event in await stream.events_until(written[-1])] == written
    assert await sick.metric(WATCHERS) == 0
    assert await proxy.metric("stream_resumes_total") == 1


async def test_a_watch_and_renewals_go_on_after_their_connections_die_in_silence(
    members, make_relay, make_proxy, connect, prefix
):
    relay = await make_relay([member.url for member in members])
    client, direct = await connect(await make_proxy(relay)), await connect(members[-1])
    lease = await direct.grant(60)
    watch, renewals = client.watch(), client.keepalive()
    create = relay.count(prefix.encode())
    await watch.create(prefix)
    create.silence()
    renewal = relay.silence_on(pb.LeaseRequest(id=lease).SerializeToString())
    revision = (await direct.put(prefix)).header.revision
    events, ttl = await asyncio.gather(watch.events_until(revision), renewals.renew(lease))
    assert ([event.kv.mod_revision for event in events], ttl) == ([revision], 60)
    assert renewal.has_sprung
    assert create.hits == 2


async def test_a_watch_leaves_a_path_that_drops_its_large_events(
    members, make_relay, make_proxy, connect, prefix
):
    relay = await make_relay([member.url for member in members])
    stream, direct = (await connect(await make_proxy(relay))).watch(), await connect(members[-1])
    await stream.create(prefix)
    await reaches(members[0], WATCHERS, 1)
    relay.drop_large(members[0].url)
    written = [(await direct.put(prefix, bytes(4096))).header.revision for _ in range(2)]
    assert [event.kv.mod_revision for event in await stream.events_until(written[-1])] == written
    assert await members[1].metric(WATCHERS) == 1


async def test_a_watch_from_now_starts_between_the_write_before_it_and_the_write_after_it(
    members, make_proxy, connect, prefix
):
    paused, _, leader = members
    client, direct = await connect(await make_proxy([paused.url, leader.url])), await connect(leader)
    stream = client.watch()
    await stream.create(f"{prefix}quiet")
    paused.freeze()
    try:
        before = (await direct.put(prefix)).header.revision
        await stream.send(pb.WatchRequest(create={"key": prefix.encode()}))
        await asyncio.sleep(0.1)  # The two requests have no order but that of their arrival.
        after = (await client.put(prefix)).header.revision
    finally:
        paused.thaw()
    created = await stream.receive()
    assert (created.created, created.header.revision) == (True, before)
    last = (await direct.put(prefix)).header.revision
    assert [event.kv.mod_revision for event in await stream.events_until(last)] == [after, last]


async def test_a_quiet_watch_outlasts_a_compaction_and_then_a_pause_of_its_member(
    members, make_relay, make_proxy, connect, prefix
):
    paused, _, leader = members
    relay = await make_relay([paused.url, leader.url])
    stream, direct = (await connect(await make_proxy(relay))).watch(), await connect(leader)
    await stream.create(f"{prefix}quiet")
    for _ in range(3):
        revision = (await direct.put(f"{prefix}busy")).header.revision
    await direct.compact(revision)
    asked = relay.count(f"{prefix}quiet".encode())
    paused.freeze()
    try:
        await eventually(lambda: asked.hits)
        await asyncio.sleep(0.3)  # etcd refuses a compacted revision within 100 ms.
    finally:
        paused.thaw()
    assert await stream.events_until((await direct.put(f"{prefix}quiet")).header.revision)
