"""Membership changes wait their turn, and a lost reply is resolved from the member list."""

import asyncio

import grpc
import pytest
from grpc.aio import AioRpcError

from etcd_retry_proxy._wire import etcd_pb2 as pb
from tests.etcd.membership.looking import NO_HEALTH_WAIT
from tests.support import eventually

TOO_MANY = "etcdserver: too many learner members in cluster"
BEHIND = "etcdserver: can only promote a learner member which is in sync with leader"


async def join(cluster, client, timeout=120):
    """What a node's installer does, with no retry of its own."""
    node = await cluster.new_member()
    added = await client.add_member(node.peer_url, timeout=timeout)
    starting = asyncio.create_task(cluster.join(node))
    try:
        await client.promote_member(added.member.id, timeout=timeout)
    finally:
        await starting
    return node


async def refusal(call):
    with pytest.raises(AioRpcError) as raised:
        await call
    return raised.value.code(), raised.value.details()


async def listed(client):
    return sorted((member.peer_urls[0], member.is_learner) for member in await client.members())


def voters(cluster):
    return sorted((member.peer_url, False) for member in cluster.members)


@pytest.mark.long
async def test_four_nodes_join_one_member_at_once(make_cluster, make_proxy, connect):
    cluster = await make_cluster(1)
    proxy = await make_proxy(cluster)
    client = await connect(proxy)
    await asyncio.gather(*(join(cluster, client) for _ in range(4)))
    assert len(cluster.members) == 5
    assert await listed(client) == voters(cluster)
    assert await proxy.metric("errors_total") == 0
    assert await proxy.metric("retries_total", reason="too_many_learners") >= 3
    assert await proxy.metric("retries_total", reason="unhealthy_cluster") >= 1


async def test_same_joins_fail_against_etcd_directly(make_cluster, connect):
    cluster = await make_cluster(1)
    client = await connect(cluster.urls[0])
    results = await asyncio.gather(*(join(cluster, client, 1) for _ in range(4)), return_exceptions=True)
    # An add is refused for the learner limit, or hangs because raft dropped it for overlapping another.
    assert sum(isinstance(result, AioRpcError) for result in results) >= 3, results
    assert len(await client.members()) == 2


async def test_four_nodes_join_at_once_through_two_proxies(make_cluster, make_proxy, connect):
    cluster = await make_cluster(1, flags=NO_HEALTH_WAIT)
    proxies = await asyncio.gather(make_proxy(cluster), make_proxy(cluster, "--discover"))
    clients = [await connect(proxy) for proxy in proxies]
    await asyncio.gather(*(join(cluster, client) for client in clients * 2))
    assert len(cluster.members) == 5
    assert await listed(clients[0]) == voters(cluster)
    for proxy in proxies:
        assert (await proxy.metric("errors_total"), await proxy.metric("restores_total")) == (0, 0)


async def test_learner_that_never_starts_costs_waiters_time_and_nothing_else(
    make_cluster, make_relay, make_proxy, connect
):
    cluster = await make_cluster(1)
    relay = await make_relay(cluster)
    proxy = await make_proxy(relay, "--join-window=2s")
    client, direct = await connect(proxy), await connect(cluster.urls[0])
    absent, refused, leaver, waiter = [await cluster.new_member() for _ in range(4)]
    learner = (await client.add_member(absent.peer_url)).member.id

    # Both the window and the caller's deadline end in etcd's own words.
    index = (await direct.status()).raft_index
    assert await asyncio.gather(
        refusal(client.add_member(refused.peer_url, timeout=None)),
        refusal(client.add_member(refused.peer_url, timeout=1.5)),
        refusal(client.promote_member(learner)),
    ) == [(grpc.StatusCode.FAILED_PRECONDITION, message) for message in (TOO_MANY, TOO_MANY, BEHIND)]
    assert (await direct.status()).raft_index - index == 2, "one entry for each add, and none while waiting"
    assert await listed(direct) == sorted([*voters(cluster), (absent.peer_url, True)])

    # The slot goes to the caller who still waits, not to the one who came first and left.
    sent = relay.count(leaver.peer_url.encode())
    leaving = asyncio.create_task(client.add_member(leaver.peer_url))
    await eventually(lambda: proxy.metric("held_calls"))
    leaving.cancel()
    await eventually(lambda: proxy.metric("calls_total", method="Cluster/MemberAdd", code="Canceled"))
    waiting = asyncio.create_task(client.add_member(waiter.peer_url))
    await eventually(lambda: proxy.metric("held_calls"))
    await client.remove_member(learner)
    await client.remove_member((await waiting).member.id)
    assert (await listed(client), sent.hits, await proxy.metric("held_calls")) == (voters(cluster), 1, 0)


async def test_lost_replies_are_resolved_from_the_member_list(make_cluster, make_relay, make_proxy, connect):
    cluster = await make_cluster(1, flags=NO_HEALTH_WAIT)
    relay = await make_relay(cluster)
    proxy = await make_proxy(relay)
    client, direct = await connect(proxy), await connect(cluster.urls[0])
    node = await cluster.new_member()

    add = relay.lose_reply(node.peer_url.encode())
    added = await client.add_member(node.peer_url)
    assert (add.has_sprung, add.hits) == (True, 1)
    assert added.member in await direct.members()
    assert (added.member.peer_urls, len(added.members)) == ([node.peer_url], 2)

    await cluster.join(node)

    async def in_sync():
        return (await node.status()).raft_index == (await direct.status()).raft_index

    await eventually(in_sync)
    by_id = pb.MemberRequest(id=node.id).SerializeToString()
    promote = relay.lose_reply(by_id)
    assert not any(member.is_learner for member in (await client.promote_member(node.id)).members)
    assert (promote.has_sprung, await listed(direct)) == (True, voters(cluster))

    remove = relay.lose_reply(by_id)
    assert len((await client.remove_member(node.id)).members) == 1
    assert (remove.has_sprung, len(await direct.members())) == (True, 1)
    assert await proxy.metric("unknown_writes_total", resolution="applied") == 3

    # A member that was there before is not the work of the add whose refusal was lost.
    relay.lose_reply(cluster.members[0].peer_url.encode())
    code, _ = await refusal(client.add_member(cluster.members[0].peer_url, timeout=1.5))
    assert code is grpc.StatusCode.UNAVAILABLE


async def test_add_that_may_still_arrive_is_never_sent_again(make_cluster, make_relay, make_proxy, connect):
    cluster = await make_cluster(1)
    relay = await make_relay(cluster)
    proxy = await make_proxy(relay, "--retry-window=1s")
    client = await connect(proxy)
    node = await cluster.new_member()

    late = relay.delay_request(node.peer_url.encode())
    assert await refusal(client.add_member(node.peer_url)) == (
        grpc.StatusCode.UNAVAILABLE,
        "etcdserver: request timed out",
    )
    assert (late.hits, await listed(client)) == (1, voters(cluster))
    assert await proxy.metric("unknown_writes_total", resolution="unresolved") == 1
    await late.release()
    (learner,) = [member for member in await client.members() if member.is_learner]

    # A remove names an ID, which is never used again, so a lost one is simply repeated.
    lost = relay.drop_request(pb.MemberRequest(id=learner.id).SerializeToString())
    await client.remove_member(learner.id)
    assert (lost.hits, await listed(client)) == (2, voters(cluster))


async def test_add_that_raft_drops_in_silence_is_sent_again(make_cluster, make_relay, make_proxy, connect):
    # The long election timeout keeps the leader in office while its only follower is frozen.
    cluster = await make_cluster(1, flags=[*NO_HEALTH_WAIT, "--election-timeout=3000"])
    (leader,) = cluster.members
    relay = await make_relay(cluster)
    proxy = await make_proxy(relay)
    client, direct = await connect(proxy), await connect(leader)
    follower, node = await join(cluster, client), await cluster.new_member()

    async def pending(count):
        return await leader.metric("grpc_server_started_total", grpc_method="MemberAdd") == count

    # Raft drops a change while another is pending, as this futile one is until the follower thaws.
    ours = relay.delay_request(node.peer_url.encode(), cut=False)
    adding = asyncio.create_task(client.add_member(node.peer_url))
    await ours.sprung()
    follower.freeze()
    futile = asyncio.create_task(refusal(direct.add_member(leader.peer_url)))
    await eventually(lambda: pending(2))
    releasing = asyncio.create_task(ours.release())
    await eventually(lambda: pending(3))
    follower.thaw()

    assert (await adding).member.peer_urls == [node.peer_url]
    assert (ours.hits, await listed(direct)) == (2, sorted([*voters(cluster), (node.peer_url, True)]))
    releasing.cancel()
    await futile
