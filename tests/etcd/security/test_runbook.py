"""The commands of docs/runbook.md, run as they are written, and what the proxy says before and after."""

import re
import shutil

import pytest
from grpc.aio import AioRpcError

from tests.etcd.security.commands import status
from tests.support import VERDICT_SECONDS, eventually, reaches
from tests.support.divergence import diverge, revision_of
from tests.support.manual import Page

PAGE = Page("runbook.md")


@pytest.fixture
def follow(tmp_path):
    return PAGE.follower(tmp_path)


def about(member):
    return {"NAME": member.name, "PEER_URL": member.peer_url, "DATA_DIR": member.data_dir}


def test_no_section_goes_untested():
    assert not PAGE.untested_by(__file__)


async def test_a_lost_quorum_is_restored_from_a_survivor(make_cluster, make_proxy, connect, follow, tmp_path):
    cluster = await make_cluster()
    proxy = await make_proxy(cluster, "--retry-window=1s", "--exactly-once")
    client, (survivor, *lost) = await connect(proxy), cluster.members
    watch = client.watch()
    await watch.create("key")
    written = (await client.put("key", "kept")).header.revision
    await watch.events_until(written)
    await revision_of(survivor)
    for member in lost:
        await member.kill()
        shutil.rmtree(member.data_dir)

    await reaches(proxy, "ready", 0)
    await reaches(proxy, "endpoint_state", 1, state="no_leader")
    look = await follow("Look first", proxy, check=False)
    assert (look.returncode, look.stdout.split(":")[0]) == (1, "NOT READY")

    snapshot = tmp_path / "snapshot.db"
    await follow("Save what a survivor has", proxy, MEMBER=survivor.url, SNAPSHOT=snapshot)
    await survivor.kill()
    peers = ",".join(f"{member.name}={member.peer_url}" for member in cluster.members)
    for member in cluster.members:
        await follow(
            "Restore each member", proxy, SNAPSHOT=snapshot, PEERS=peers, TOKEN="new", **about(member)
        )
    for member in cluster.members:
        member.start()
    await cluster.wait_healthy()
    await proxy.wait_ready()
    await follow("Confirm", proxy)

    assert (await client.kv("key")).value == b"kept"
    assert (await client.put("key")).header.revision > 1_000_000_000
    ended = await watch.receive()
    assert ended.canceled
    assert ended.compact_revision > written
    with pytest.raises(AioRpcError, match="compacted"):
        await client.get("key", revision=written)


async def test_a_slow_leader_is_named_and_moved(make_cluster, make_proxy, connect, follow):
    cluster = await make_cluster(slowable_disks=True)
    proxy = await make_proxy(cluster)
    client, leader = await connect(proxy), await cluster.leader()

    async def called_slow():
        await client.put("key")
        return await proxy.metric("leader_is_slow")

    with leader.slow_disk():
        await eventually(called_slow, VERDICT_SECONDS)
        shown = await status(proxy)
        assert re.search(rf"^{leader.url} .*slow leader", shown, re.MULTILINE), shown
        [(url, target_id)] = re.findall(r"etcdctl --endpoints[= ](\S+) move-leader (\w+)", shown)
        await eventually(lambda: f"move-leader {target_id}" in proxy.logs())

        await follow("The leader is slow", proxy, MEMBER=url, TARGET_ID=target_id)

        assert (await cluster.leader()).id == int(target_id, 16) != leader.id
        await reaches(proxy, "leader_is_slow", 0)
    await eventually(lambda: "leader is no longer slow" in proxy.logs())


async def test_a_full_database_is_announced_and_emptied(
    make_cluster, make_proxy, connect, follow, etcd_version
):
    cluster = await make_cluster(1, flags=[f"--quota-backend-bytes={2 << 20}", "--backend-batch-limit=1"])
    proxy = await make_proxy(cluster)
    client = await connect(proxy)

    async def fill():
        for _ in range(100):
            await client.put("key", "x" * 50_000)

    with pytest.raises(AioRpcError, match="space exceeded"):
        await fill()
    await reaches(proxy, "endpoint_alarm", 1, alarm="NOSPACE")
    assert "alarm NOSPACE" in await status(proxy)
    await eventually(lambda: "alarm=NOSPACE" in proxy.logs())
    if etcd_version >= (3, 6):
        assert await proxy.metric("endpoint_quota_used_ratio") > 0.8
        await eventually(lambda: "database is near its quota" in proxy.logs())

    await follow("The database is full", proxy, MEMBER=cluster.endpoints)

    await client.put("key")
    await reaches(proxy, "endpoint_alarm", 0)
    assert await proxy.metric("endpoint_quota_used_ratio") < 0.2


async def test_a_diverged_member_is_named_and_replaced(make_cluster, make_proxy, connect, follow):
    # Otherwise etcd refuses a change of members for 5 s after any of them has started.
    cluster = await make_cluster(flags=["--strict-reconfig-check=false"])
    leader, (sick, _) = await cluster.leader(), await cluster.followers()
    proxy = await make_proxy(cluster)
    client = await connect(proxy)
    for _ in range(3):
        await client.put("key")
    await diverge(cluster, sick)

    await reaches(proxy, "endpoint_state", 1, endpoint=sick.url, state="diverged")
    assert re.search(rf"^{sick.url} +diverged", await status(proxy), re.MULTILINE)
    await eventually(lambda: f"endpoint={sick.url} state=diverged" in proxy.logs())

    await sick.kill()
    await follow("A member has diverged", proxy, MEMBER=leader.url, TARGET_ID=f"{sick.id:x}", **about(sick))
    await cluster.join(sick)

    await reaches(proxy, "endpoint_state", 3, state="serving")
    assert await revision_of(sick) == await revision_of(leader)
