"""Which member gets a call, seen in the header of its reply."""

import asyncio

from etcd_retry_proxy._wire import etcd_pb2 as pb
from tests.support import STEADY_LEADER, eventually, reaches
from tools import toolchain


async def test_calls_follow_the_leader_and_reads_stay_on_the_first_healthy_voter(
    make_cluster, make_proxy, connect
):
    cluster = await make_cluster()
    first, second, third = cluster.members
    await cluster.move_leader(second)
    proxy = await make_proxy(cluster)
    client = await connect(proxy)

    async def routed(reader, writer):
        replies = (client.get("k"), client.put("k"), client.get("k", serializable=True), client.status())
        ids = [reply.header.member_id for reply in await asyncio.gather(*replies)]
        return ids == [reader.id, writer.id, writer.id, writer.id]

    await eventually(lambda: routed(first, second))
    for leader in (third, second):
        await client.call("Maintenance/MoveLeader", pb.MemberRequest(id=leader.id))
    await eventually(lambda: routed(first, second))

    first.freeze()
    assert (await client.get("k")).header.member_id == second.id
    first.thaw()
    await eventually(lambda: routed(first, second))


async def test_status_comes_from_the_member_with_the_lowest_version(make_cluster, make_proxy, connect):
    cluster = await make_cluster(version="3.5")
    old, new, other = cluster.members
    await new.restart(toolchain.path("etcd-3.6"))
    await cluster.wait_healthy()
    await cluster.move_leader(new)
    proxy = await make_proxy([new.url, old.url, other.url])
    await reaches(proxy, "usable_members", 3)
    status = await (await connect(proxy)).status()
    assert (status.leader, status.version[:4]) == (new.id, "3.5.")


async def test_serializable_read_never_goes_back_in_time_when_it_changes_member(
    make_cluster, make_relay, make_proxy, connect
):
    cluster = await make_cluster(partitionable=True, flags=STEADY_LEADER)
    leader, (lagging, other) = await cluster.leader(), await cluster.followers()
    relay = await make_relay([lagging.url, leader.url, other.url])
    proxy = await make_proxy(relay)
    client = await connect(proxy)
    await reaches(proxy, "usable_members", 3)

    await cluster.partition(lagging)
    revision = (await client.put("k", "new")).header.revision
    relay.cut(leader.url)
    for read in ({}, {"revision": revision}):
        assert (await client.kv("k", serializable=True, **read)).value == b"new"
