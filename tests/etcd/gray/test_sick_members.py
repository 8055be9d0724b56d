"""A slow follower is avoided. A slow leader and a full database cannot be, so they are named."""

import re

import pytest
from grpc.aio import AioRpcError

from tests.etcd.membership.looking import endpoints, printed_status
from tests.support import VERDICT_SECONDS, eventually, exceeds, reaches
from tests.support.etcd import encode
from tests.support.traffic import Traffic


@pytest.fixture
async def members(make_cluster):
    """Two followers, and then their leader."""
    cluster = await make_cluster(slowable_disks=True, flags=["--election-timeout=2000"])
    return [*await cluster.followers(), await cluster.leader()]


async def is_left_for_good(member, proxy, traffic):
    """Whether it is slow, or stays stalled, as it does when a slow disk leaves it seconds behind.

    A stall that ends at once passes for a single pause, and the member serves again until it is judged slow.
    """

    def states():
        return re.findall(rf"endpoint={member.url} state=(\w+)", proxy.logs())

    before, creates = states(), len(traffic.of("create"))
    if before[-1] == "stalled":
        await eventually(lambda: states() != before or len(traffic.of("create")) > creates + 80)
    return states() == before and before[-1] in ("slow", "stalled")


async def test_slow_follower_loses_reads_and_watches_and_gets_only_the_reads_back(
    members, make_proxy, connect, prefix
):
    slow, other, leader = members
    proxy = await make_proxy([member.url for member in members])
    async with Traffic(await connect(proxy), prefix) as traffic:
        assert await traffic.goes_on() == {"read": slow.id, "event": slow.id, "create": leader.id}
        with slow.slow_disk():
            await eventually(lambda: is_left_for_good(slow, proxy, traffic), VERDICT_SECONDS)
            assert await traffic.goes_on() == {"read": other.id, "event": other.id, "create": leader.id}
            rows = await endpoints(proxy)
            assert [rows[member.url]["serves"] for member in members] == [
                [],
                ["reads", "watches"],
                ["writes"],
            ]
        await eventually(lambda: proxy.metric("endpoint_state", endpoint=slow.url, state="serving"), 40)
        assert f"endpoint={slow.url} state=slow" in proxy.logs()
        assert await traffic.goes_on() == {"read": slow.id, "event": other.id, "create": leader.id}
    assert traffic.errors == []
    assert await proxy.metric("stream_resumes_total") == 1


@pytest.mark.long
async def test_slow_leader_is_named_with_the_command_that_moves_it(members, make_proxy, connect, prefix):
    heir, _, leader = members
    proxy = await make_proxy([member.url for member in members])
    client = await connect(proxy)
    async with Traffic(client, prefix) as traffic:
        with leader.slow_disk():
            await eventually(lambda: proxy.metric("leader_is_slow"), VERDICT_SECONDS)
            printed = await printed_status(proxy)
            assert "slow leader" in next(line for line in printed.splitlines() if line.startswith(leader.url))
            command = f"env -u ETCDCTL_ENDPOINTS etcdctl --endpoints={leader.url} move-leader {heir.id:x}"
            assert command in printed
            await eventually(lambda: "leader is slow" in proxy.logs() and command in proxy.logs())
            assert (await endpoints(proxy))[leader.url]["write_seconds"] > 0.25
            assert (await traffic.goes_on())["create"] == leader.id
        await reaches(proxy, "leader_is_slow", 0)
    assert (traffic.errors, (await proxy.status())["advice"]) == ([], [])


async def test_share_of_the_quota_shows_before_the_alarm_does(
    make_cluster, make_proxy, connect, etcd_version
):
    quota = 4 << 20
    cluster = await make_cluster(1, flags=[f"--quota-backend-bytes={quota}", "--backend-batch-limit=1"])
    proxy = await make_proxy(cluster)
    client = await connect(proxy)
    while (await client.status()).db_size < 0.85 * quota:
        await client.put("key", bytes(60_000))
    if etcd_version >= (3, 6):  # Earlier ones do not tell their quota.
        await exceeds(proxy, "endpoint_quota_used_ratio", 0.8)
        await eventually(lambda: "database is near its quota" in proxy.logs())
    assert await proxy.metric("endpoint_alarm") == 0

    with pytest.raises(AioRpcError, match="database space exceeded"):
        await client.put("key", bytes(1 << 20))
    await reaches(proxy, "endpoint_alarm", 1, alarm="NOSPACE")
    printed = await printed_status(proxy)
    assert "alarm NOSPACE" in printed
    assert "etcdctl alarm disarm" in printed
    await eventually(lambda: "alarm=NOSPACE" in proxy.logs())

    activate, corrupt = 1, 2
    await client.call("Maintenance/Alarm", encode(activate, cluster.members[0].id, corrupt))
    await reaches(proxy, "endpoint_alarm", 1, alarm="CORRUPT")
    assert "alarm CORRUPT" in await printed_status(proxy)
