"""Receipts must not turn a small difference between members into lost writes."""

import asyncio

from tests.etcd.receipts.rig import counts
from tests.support import STEADY_LEADER, compare_mod, eventually, put_op
from tests.support.divergence import diverge


async def test_member_that_is_one_revision_behind_still_applies_every_write(
    make_cluster, make_proxy, connect
):
    cluster = await make_cluster(flags=STEADY_LEADER)
    behind, _ = await cluster.followers()
    for _ in range(3):
        await (await connect(await cluster.leader())).put("filler")
    await diverge(cluster, behind)
    # It is not among the endpoints, so the proxy cannot know of it and keeps reusing its slots.
    proxy = await make_proxy(
        [member.url for member in cluster.members if member is not behind], "--exactly-once"
    )
    client = await connect(proxy)

    for number in range(20):
        assert (await client.txn([compare_mod(f"new/{number}", 0)], [put_op(f"new/{number}")])).succeeded

    readers = [await connect(member) for member in cluster.members]

    async def every_member_has_them():
        replies = await asyncio.gather(*(it.get("new/", prefix=True, serializable=True) for it in readers))
        assert [reply.count for reply in replies] == [20, 20, 20]
        return len({reply.header.revision for reply in replies}) == 2

    await eventually(every_member_has_them)
    assert not await counts(proxy)
