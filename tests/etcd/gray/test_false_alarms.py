"""Real load moves nothing, and hardly a read is hedged.

Slow disks, distance, and starved members and proxies are in `tests/simulation/test_verdicts.py`.
"""

import asyncio
import re
import time

import pytest

from tests.support.traffic import Traffic, saturate

SECONDS = 6
"""Twice as long as it takes to call a member slow."""
HEDGED_SHARE = 0.01
MOST_ROUNDS = 10
"""A round has some 300 reads, and one real pause of a member rightly hedges more than 1% of so few.

So the trouble goes on while the share is too high. That outweighs a pause, but not hedging that keeps coming.
"""


async def full_load(proxy, client):
    await saturate(proxy, SECONDS)


async def list_all(client):
    assert (await client.get("/large/", prefix=True, timeout=60)).count == 100


async def fill(member):
    """Store 100 MB, and have the member claim the memory for listing it.

    A virtual machine can freeze a process for seconds while its host finds that memory, and a freeze is a
    fault of that member alone.
    """
    for number in range(100):
        await member.put(f"/large/{number}", bytes(1 << 20))
    for _ in range(2):
        await asyncio.gather(list_all(member), list_all(member))


async def large_lists(proxy, client):
    async def keep_listing():
        until = time.monotonic() + SECONDS
        while time.monotonic() < until:
            await list_all(client)

    await asyncio.gather(keep_listing(), keep_listing())


async def hedged_share(proxy):
    return await proxy.metric("hedges_total") / await proxy.metric("calls_total", method="KV/Range")


@pytest.mark.long
@pytest.mark.parametrize("trouble", [full_load, large_lists])
async def test_nothing_moves(make_cluster, make_proxy, connect, prefix, trouble):
    cluster = await make_cluster(flags=["--election-timeout=2000"])
    if trouble is large_lists:
        await fill(await connect(cluster.urls[0]))
    proxy = await make_proxy(cluster)
    before = len(proxy.logs())
    async with Traffic(await connect(proxy), prefix, rate=50) as traffic:
        await traffic.goes_on()
        for _ in range(MOST_ROUNDS):
            await trouble(proxy, await connect(proxy))
            await traffic.goes_on()
            if (share := await hedged_share(proxy)) < HEDGED_SHARE:
                break

    assert traffic.errors == []
    assert set(re.findall(r" state=(\w+)", proxy.logs()[before:])) <= {"serving"}
    assert await proxy.metric("stream_resumes_total") == 0
    assert share < HEDGED_SHARE
    assert "leader is slow" not in proxy.logs()
