"""Histories that must not be served until an operator accepts them, and members that must not be believed."""

import asyncio
import shutil

from tests.etcd.membership.looking import (
    NO_HEALTH_WAIT,
    advice,
    follow_advice,
    own_command,
    remembered,
    serving,
    wait_for_states,
)
from tests.support import eventually, reaches
from tests.support.divergence import diverge
from tests.support.tuned import tuned
from tools import toolchain


async def fill(client, count=20):
    for number in range(count):
        await client.put(f"/data/{number}")


async def count(client):
    return (await client.get("/data/", range_end=b"/data0", count_only=True)).count


async def test_wiped_seed_does_not_take_over_and_neither_does_a_wiped_cluster(
    make_cluster, make_proxy, connect, tmp_path
):
    cluster = await make_cluster()
    seed, *others = cluster.members
    proxy = await make_proxy([seed.url], "--discover", f"--state-dir={tmp_path}")
    await wait_for_states(proxy, serving(cluster.members))
    client = await connect(proxy)
    await fill(client)
    await eventually(lambda: remembered(tmp_path)["revision"] > 8)

    founding = seed.bootstrap_flags
    await seed.kill()
    shutil.rmtree(seed.data_dir)
    seed.bootstrap_flags = [f"--initial-cluster={seed.name}={seed.peer_url}"]
    seed.start()
    await advice(proxy, "it is empty")
    await wait_for_states(proxy, serving(others) | {seed.url: "foreign"})
    assert await count(client) == 20

    # Founded again as before, they have the same IDs, and soon another proxy's receipts.
    await asyncio.gather(proxy.stop(), *(member.kill() for member in cluster.members))
    seed.bootstrap_flags = founding
    for member in cluster.members:
        shutil.rmtree(member.data_dir)
        member.start()
    await cluster.wait_healthy()
    other = await make_proxy(cluster, "--exactly-once")
    await eventually(lambda: other.metric("receipt_slots"))
    await proxy.start(ready=False)
    step = await advice(proxy, "it is empty")
    await wait_for_states(proxy, dict.fromkeys(cluster.urls, "split"))

    mistyped = await own_command(proxy, "accept", "127.0.0.1:9")
    assert (mistyped.returncode, seed.url in mistyped.stderr) == (1, True)
    assert "Serving cluster" in (await follow_advice(step)).stdout
    await proxy.wait_ready()
    assert await count(await connect(proxy)) == 0
    again = await own_command(proxy, "accept", f" {seed.url.upper()}/ ")
    assert "already holds" in again.stdout
    assert await proxy.metric("restores_total") == 1


async def test_old_machines_that_boot_after_a_restore_do_not_take_over(
    make_cluster, make_proxy, connect, tmp_path
):
    cluster = await make_cluster()
    first, *old = cluster.members
    program = tuned(disaster=3)
    proxy = await make_proxy(cluster, f"--state-dir={tmp_path}", program=program)
    client = await connect(proxy)
    await client.put("key", "saved")
    snapshot = await cluster.snapshot()
    await asyncio.gather(*(member.kill() for member in old))
    cluster.members = [first]
    await cluster.restore(snapshot, [toolchain.path("restore-snapshot")], new_cluster_id=True)
    await fill(client)
    await eventually(lambda: "left" in remembered(tmp_path)["marks"])

    for member in old:
        member.start()
    for restarts in (False, True):
        if restarts:
            await proxy.restart()
        await advice(proxy, "has left it")
        assert await count(await connect(proxy)) == 20


async def test_leader_that_runs_ahead_is_outvoted_by_a_new_proxy(make_cluster, make_proxy, connect):
    cluster = await make_cluster()
    ahead, *healthy = cluster.members
    revision = (await (await connect(ahead)).put("key")).header.revision
    await diverge(cluster, ahead, by=5)
    await cluster.move_leader(ahead)

    proxy = await make_proxy(cluster)
    client = await connect(proxy)
    assert (await client.get("key")).header.revision == revision
    await wait_for_states(proxy, serving(healthy) | {ahead.url: "diverged"})
    assert (await client.put("key")).header.revision == revision + 1
    await advice(proxy, f"member remove {ahead.id:x}")
    assert proxy.logs().count("member remove") == 1
    assert await proxy.metric("restores_total") == 0


async def test_removed_members_stop_by_themselves_and_do_not_crash(make_cluster, make_proxy, connect):
    cluster = await make_cluster(4, flags=NO_HEALTH_WAIT)
    proxy = await make_proxy(cluster)
    client = await connect(proxy)
    for member in (await cluster.followers())[:2]:
        await client.remove_member(member.id)
        cluster.members.remove(member)
        await member.process.wait()
        assert "failed to find local ID" not in member.log.read_text()
        await reaches(proxy, "usable_members", len(cluster.members))
