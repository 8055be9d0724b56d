import asyncio

from etcd_retry_proxy._lab.faults import strike
from tests.etcd.receipts.rig import counts
from tests.support import eventually


async def test_sixteen_writers_see_no_error_while_leaders_are_moved_killed_frozen_and_restarted(
    make_cluster, make_proxy, connect
):
    cluster = await make_cluster()
    proxy = await make_proxy(cluster, "--exactly-once")
    client = await connect(proxy)
    acknowledged = {f"key-{n}".encode(): [] for n in range(16)}
    stopping = False

    async def write(key, revisions):
        while not stopping:
            reply = await client.put(key, str(len(revisions) + 1), prev_kv=True, timeout=60)
            assert reply.prev_kv.version == len(revisions)
            assert reply.prev_kv.mod_revision == (revisions[-1] if revisions else 0)
            revisions.append(reply.header.revision)

    async def all_progress():
        before = {key: len(revisions) for key, revisions in acknowledged.items()}
        await eventually(lambda: all(len(acknowledged[key]) > count + 1 for key, count in before.items()))

    async with asyncio.TaskGroup() as writers:
        for key, revisions in acknowledged.items():
            writers.create_task(write(key, revisions))
        for fault in ("move", "kill", "move", "freeze", "restart"):
            await all_progress()
            await strike(cluster, fault)
        await all_progress()
        stopping = True

    direct = await connect(await cluster.leader())
    stored = {kv.key: (kv.version, kv.mod_revision) for kv in (await direct.get("key-", prefix=True)).kvs}
    assert stored == {key: (len(revisions), revisions[-1]) for key, revisions in acknowledged.items()}
    # Some writes were in doubt, each was settled, and none went without a receipt.
    assert set() < set(await counts(proxy)) <= {"applied", "not_applied"}
