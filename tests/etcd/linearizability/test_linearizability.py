"""Histories of real clientv3 clients through real proxies, checked with Porcupine."""

import asyncio

import pytest

from tests.etcd.linearizability.history import check, recording
from tests.etcd.linearizability.locks import Contest
from tests.etcd.linearizability.rig import MODES, Rig, kill_leader, lose_reply
from tests.support import eventually
from tools import toolchain


@pytest.fixture
def file(tmp_path):
    toolchain.path("histories")  # A first build would block the loop that the relays run on.
    toolchain.path("take-turns")
    return tmp_path / "history.json"


async def assert_linearizable(file, proxies):
    violations, counts = await check(file)
    assert not violations
    for proxy in proxies:
        assert counts[proxy.url]["answered"] >= 50, "too few answers to prove anything"


async def writes_flow(proxies):
    """Wait until every proxy has served some more writes."""

    async def written(proxy):
        return await proxy.metric("calls_total", method="KV/Txn", code="OK")

    async def flows(proxy):
        before = await written(proxy)

        async def more():
            return await written(proxy) >= before + 20

        await eventually(more, timeout=60, interval=0.1)

    await asyncio.gather(*map(flows, proxies))


async def test_histories_are_linearizable_under_mixed_faults_in_both_modes(file, make_cluster, start):
    cluster = await make_cluster(partitionable=True, slowable_disks=True)
    rig = await start(Rig(cluster, gray_faults=1))
    async with Contest(cluster, rig.proxies, rig.steady["exactly-once"]) as contest:
        await rig.round(file)

    assert not contest.violations
    await assert_linearizable(file, rig.proxies)
    assert await rig.steady["default"].metric("unknown_writes_total") > 0
    assert await rig.steady["exactly-once"].metric("unknown_writes_total", resolution="not_applied") > 0


async def test_check_fails_when_writes_are_retried_blindly(file, shared_cluster, make_relay, make_proxy):
    relay = await make_relay(shared_cluster)
    proxy = await make_proxy(relay)
    async with recording(file, [proxy], shared_cluster, "-retry-blindly"):
        await relay.lose_reply(b"plain-").sprung()

    violations, _ = await check(file)
    assert [violation for violation in violations if "not linearizable" in violation]


@pytest.mark.long
async def test_histories_are_linearizable_through_an_upgrade_from_3_5_to_3_6(file, make_cluster, make_proxy):
    newer = toolchain.path("etcd-3.6")
    cluster = await make_cluster(version="3.5")
    proxies = [await make_proxy(cluster, *flags) for flags in MODES.values()]
    async with recording(file, proxies, cluster):
        await writes_flow(proxies)
        # The leader goes first, so that it hands over to an old member, which later does so again.
        for member in [await cluster.leader(), *await cluster.followers()]:
            assert (await member.status()).version.startswith("3.5.")
            await member.restart(newer)
            await cluster.wait_healthy()
            await writes_flow(proxies)
        leader = await cluster.leader()
        await eventually(lambda: leader.metric("etcd_cluster_version", cluster_version="3.6"))
        await writes_flow(proxies)

    await assert_linearizable(file, proxies)


@pytest.mark.long
async def test_histories_are_linearizable_with_a_5_s_election_timeout(
    file, make_cluster, make_relay, make_proxy
):
    cluster = await make_cluster(flags=["--election-timeout=5000", "--heartbeat-interval=500"])
    relays = [await make_relay(cluster) for _ in MODES]
    proxies = [await make_proxy(relay, *flags) for relay, flags in zip(relays, MODES.values(), strict=True)]
    async with recording(file, proxies, cluster):
        await writes_flow(proxies)
        await cluster.move_leader()
        await asyncio.gather(*map(lose_reply, proxies, relays))
        await writes_flow(proxies)
        await kill_leader(cluster, await cluster.leader())
        await cluster.wait_healthy()
        await writes_flow(proxies)

    await assert_linearizable(file, proxies)
