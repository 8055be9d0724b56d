"""A snapshot holds every acknowledged write, and can be had with no quorum."""

import asyncio

from tests.support import reaches


async def snapshot(client):
    stream = client.stream("Maintenance/Snapshot")
    await stream.send(b"")
    await stream.half_close()
    data = b""
    while (message := await stream.receive()) is not None:
        data += message
    return data


async def test_snapshot_is_never_behind(cluster, make_proxy, connect):
    leader, (first, second) = await cluster.leader(), await cluster.followers()
    proxy = await make_proxy([first.url, second.url, leader.url])
    client = await connect(proxy)

    for turn in range(5):
        await reaches(proxy, "endpoint_serves", 1, endpoint=first.url, calls="reads")
        first.freeze()
        await client.put("key", f"acknowledged {turn}")
        saving = asyncio.create_task(snapshot(client))
        await asyncio.sleep(0.05)  # For the call to reach the frozen member. The test holds if it does not.
        first.thaw()
        assert f"acknowledged {turn}".encode() in await saving

    # Of the two members that are left with no quorum, the first-listed lacks the last write.
    await cluster.partition(first)
    await client.put("key", "the last write")
    await (await connect(second)).get("key")
    await leader.kill()
    await reaches(proxy, "endpoint_state", 2, state="no_leader")
    assert b"the last write" in await snapshot(client)
