"""Delays that are no single member's fault move nothing, and hardly a read is hedged."""

import asyncio
import contextlib
import re
import signal
import time

import pytest

from tests.support import get_op, run
from tests.support.traffic import Traffic
from tools import toolchain

SECONDS = 6
"""Twice as long as it takes to call a member slow."""
HEDGED_SHARE = 0.01
MOST_ROUNDS = 10
"""A round has some 300 reads, and one real pause of a member rightly hedges more than 1% of so few.

So the trouble goes on while the share is too high. That outweighs a pause, but not hedging that keeps coming.
"""


async def full_load(cluster, proxy, client, relay):
    flags = [f"-target={proxy.url.removeprefix('http://')}", f"-duration={SECONDS}s", "-concurrency=64"]
    await run(toolchain.path("loadgen"), flags[0], "-load=seed")
    await asyncio.gather(
        *(run(toolchain.path("loadgen"), *flags, f"-load={load}") for load in ("read", "write"))
    )


async def slow_disks(cluster, proxy, client, relay):
    with contextlib.ExitStack() as faults:
        for member in cluster.members:
            faults.enter_context(member.slow_disk())
        await asyncio.sleep(SECONDS)


async def starved_members(cluster, proxy, client, relay):
    """All stop for 400 ms, over and over. In between, they run until each has passed a read.

    With turns of a fixed length, a busy machine makes one member miss several on end, which is a real stall.
    """
    until = time.monotonic() + SECONDS
    while time.monotonic() < until:
        for member in cluster.members:
            member.process.signal(signal.SIGSTOP)  # `freeze` would wait, while the others ran on.
        await asyncio.sleep(0.4)
        for member in cluster.members:
            member.thaw()
        await asyncio.gather(*(member.call("KV/Range", get_op("turn").range) for member in cluster.members))


async def starved_proxy(cluster, proxy, client, relay):
    with proxy.process.starved():
        await asyncio.sleep(SECONDS)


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


async def large_lists(cluster, proxy, client, relay):
    async def keep_listing():
        until = time.monotonic() + SECONDS
        while time.monotonic() < until:
            await list_all(client)

    await asyncio.gather(keep_listing(), keep_listing())


async def distances(cluster, proxy, client, relay):
    for url, seconds in zip(cluster.urls, (0.04, 0.02, 0.001), strict=True):
        relay.add_distance(seconds, url)
    await asyncio.sleep(SECONDS)


async def hedged_share(proxy):
    return await proxy.metric("hedges_total") / await proxy.metric("calls_total", method="KV/Range")


@pytest.mark.parametrize(
    "trouble", [full_load, slow_disks, starved_members, starved_proxy, large_lists, distances]
)
async def test_nothing_moves(make_cluster, make_relay, make_proxy, connect, prefix, trouble):
    cluster = await make_cluster(slowable_disks=trouble is slow_disks, flags=["--election-timeout=2000"])
    if trouble is large_lists:
        await fill(await connect(cluster.urls[0]))
    relay = await make_relay(cluster)
    proxy = await make_proxy(relay if trouble is distances else cluster)
    before = len(proxy.logs())
    async with Traffic(await connect(proxy), prefix, rate=50) as traffic:
        await traffic.goes_on()
        for _ in range(MOST_ROUNDS):
            await trouble(cluster, proxy, await connect(proxy), relay)
            await traffic.goes_on()
            if (share := await hedged_share(proxy)) < HEDGED_SHARE:
                break

    assert traffic.errors == []
    assert set(re.findall(r" state=(\w+)", proxy.logs()[before:])) <= {"serving"}
    assert await proxy.metric("stream_resumes_total") == 0
    assert share < HEDGED_SHARE
    if trouble is not slow_disks:
        assert "leader is slow" not in proxy.logs()
