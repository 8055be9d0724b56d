"""The member is well, and a connection or the path to it is not. Such a connection is never healed here."""

import pytest

from tests.etcd.membership.looking import endpoints
from tests.support import eventually, reaches
from tests.support.traffic import Traffic

PATIENCE = 8
"""Under the 20 s after which a probe gives up, and any other timer that would find the connection dead."""


@pytest.fixture
async def relay(shared_cluster, make_relay):
    """Before two followers, and then their leader."""
    members = [*await shared_cluster.followers(), await shared_cluster.leader()]
    return await make_relay([member.url for member in members])


async def test_calls_and_watches_go_on_when_one_connection_dies(relay, make_proxy, connect, prefix):
    proxy = await make_proxy(relay, "--exactly-once")
    client = await connect(proxy)
    watch, watching = client.watch(), relay.count(prefix.encode())
    await watch.create(prefix, prefix=True)

    # The member's connection for streams dies with the watch's events on their way.
    watching.silence()
    first = (await client.put(prefix + "first")).header.revision
    assert [event.kv.mod_revision for event in await watch.events_until(first, PATIENCE)] == [first]

    # The leader's connection for calls dies with a write, which applies once.
    trap = relay.silence_on(prefix.encode() + b"second")
    await client.put(prefix + "second", timeout=PATIENCE)
    assert trap.has_sprung
    assert (await client.kv(prefix + "second")).version == 1

    # A list is never overdue, and is not hedged.
    await reaches(proxy, "usable_members", 3)
    trap = relay.silence_on(prefix.encode())
    assert (await client.get(prefix, prefix=True, timeout=PATIENCE)).count == 2
    assert trap.has_sprung
    assert "died in silence" in proxy.logs()
    await reaches(proxy, "usable_members", 3)


async def test_only_member_is_dialled_again_however_often_its_connections_die(
    relay, make_proxy, connect, prefix
):
    client = await connect(await make_proxy(relay.urls[2:]))
    for _ in range(2):
        trap = relay.silence_on(prefix.encode())
        await client.get(prefix, timeout=PATIENCE)
        assert trap.has_sprung


async def test_writes_go_through_a_follower_while_the_leaders_path_loses_large_messages(
    shared_cluster, relay, make_proxy, connect, prefix
):
    leader, url = await shared_cluster.leader(), relay.urls[2]
    proxy = await make_proxy(relay, "--exactly-once")

    async def blames_the_mtu():
        row = (await endpoints(proxy))[url]
        return row["state"] == "unreachable" and "MTU" in row["detail"]

    async with Traffic(await connect(proxy), prefix, value_bytes=4096) as traffic:
        assert (await traffic.goes_on())["create"] == leader.id
        relay.drop_large(leader.url)
        await eventually(blames_the_mtu)
        assert (await traffic.goes_on())["create"] != leader.id
        relay.heal()
        await reaches(proxy, "endpoint_serves", 1, endpoint=url, calls="writes")
        assert (await traffic.goes_on())["create"] == leader.id
    assert traffic.errors == []
