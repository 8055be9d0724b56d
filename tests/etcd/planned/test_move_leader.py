"""--move-leader on real members. The simulation has its timing, and the moves that it must not make."""

import asyncio
import sys

import pytest

from etcd_retry_proxy._lab.faults import add_ballast
from tests.etcd.membership.looking import advice, follow_advice
from tests.support import VERDICT_SECONDS, eventually, reaches, run
from tests.support.traffic import Traffic, saturate


async def moves(proxies, **labels):
    return sum([await proxy.metric("leader_moves_total", **labels) for proxy in proxies])


async def test_defragmenting_leader_is_named_and_with_the_flag_loses_the_lead_and_no_lease(
    make_cluster, make_proxy, connect, prefix
):
    cluster = await make_cluster(flags=["--election-timeout=3000"])
    watching = await make_proxy(cluster)
    leader = await cluster.leader()
    await add_ballast(cluster)

    async with leader.defragmenting():
        step = await advice(watching, "Leases and locks are at risk")
        await reaches(watching, "leader_is_stalled", 1)
        await eventually(lambda: "Leases and locks are at risk" in watching.logs())
        assert await moves([watching]) == 0
        await follow_advice(step)
        assert await moves([watching], reason="drained") == 1
        await reaches(watching, "leader_is_stalled", 0)

    await watching.stop()  # Its drain would pass the lead on again.
    # Only a receipt can answer a write that the leader took just as it began to defragment.
    proxy = await make_proxy(cluster, "--move-leader", "--exactly-once")
    client, leader = await connect(proxy), await cluster.leader()
    lease, renewals = await client.grant(5), client.keepalive()
    async with Traffic(client, prefix) as traffic, leader.defragmenting():
        for _ in range(14):  # Longer than the lease.
            assert await renewals.renew(lease) > 0
            await asyncio.sleep(0.5)
        assert leader.id not in (await traffic.goes_on()).values()
    assert traffic.errors == []
    assert (await moves([proxy]), await moves([proxy], reason="stalled")) == (1, 1)


@pytest.mark.long
async def test_three_proxies_move_the_lead_off_one_slow_disk_and_not_when_all_are_slow(
    make_cluster, make_proxy, connect, prefix
):
    cluster = await make_cluster(slowable_disks=True, flags=["--election-timeout=4000"])
    proxies = await asyncio.gather(*(make_proxy(cluster, "--move-leader") for _ in range(3)))
    leader, (one, other) = await cluster.leader(), await cluster.followers()
    term = (await leader.status()).raft_term

    async def writes_have_moved():
        return (await traffic.goes_on())["create"] != leader.id

    async with Traffic(await connect(proxies[0]), prefix, rate=10) as traffic:
        with leader.slow_disk():
            with one.slow_disk(), other.slow_disk():
                await eventually(lambda: len(traffic.of("create")) > 80, 40)
                assert ((await leader.status()).raft_term, await moves(proxies)) == (term, 0)
            await eventually(lambda: moves(proxies), VERDICT_SECONDS)
            await eventually(writes_have_moved)
    assert (await (await cluster.leader()).status()).raft_term == term + 1
    assert traffic.errors == []


@pytest.mark.long
async def test_three_proxies_move_nothing_without_need_and_once_for_a_disk_that_flaps(
    make_cluster, make_relay, make_proxy, connect, prefix
):
    cluster = await make_cluster(slowable_disks=True, flags=["--election-timeout=4000"])
    relay, leader = await make_relay(cluster), await cluster.leader()
    proxies = await asyncio.gather(*(make_proxy(to, "--move-leader") for to in (cluster, cluster, relay)))
    term = (await leader.status()).raft_term

    async with Traffic(await connect(proxies[0]), prefix, rate=10) as traffic:

        async def seconds_pass(seconds):
            goal = len(traffic.of("create")) + 10 * seconds
            await eventually(lambda: len(traffic.of("create")) >= goal, 60)

        await saturate(proxies[1], 6)
        with proxies[1].process.starved():
            await seconds_pass(8)
        relay.blackhole(leader.url)
        await seconds_pass(6)
        relay.heal()
        await seconds_pass(3)
        assert ((await leader.status()).raft_term, await moves(proxies)) == (term, 0)

        for _ in range(3):
            with leader.slow_disk():
                await seconds_pass(7)
            await seconds_pass(3)
        assert (await (await cluster.leader()).status()).raft_term == term + 1
    assert traffic.errors == []


async def test_check_says_whether_the_proxy_may_move_the_lead(make_cluster, connect, etcd_version):
    cluster = await make_cluster(1)
    root = await connect(cluster.members[0])
    await root.enable_auth(cluster)
    await root.add_user("plain", "secret")

    async def check(user, password):
        flags = [f"--endpoints={cluster.endpoints}", "--move-leader", f"--user={user}"]
        env = {"ETCD_RETRY_PROXY_PASSWORD": password}
        return (
            await run(sys.executable, "-m", "etcd_retry_proxy", "check", *flags, env=env, check=False)
        ).stdout

    assert "may move the lead" in await check("root", "root-password")
    if etcd_version >= (3, 6):  # Earlier releases let anybody.
        assert "may not move the lead" in await check("plain", "secret")
