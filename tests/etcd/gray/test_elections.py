"""What a lost leader costs the calls that come while the others elect a new one."""

import time

from tests.support import exceeds, reaches
from tests.support.traffic import Traffic


async def test_creates_are_held_as_soon_as_a_cut_off_leader_is_in_doubt(
    make_cluster, make_proxy, connect, prefix
):
    cluster = await make_cluster(partitionable=True, flags=["--election-timeout=2000"])
    proxy, old = await make_proxy(cluster), await cluster.leader()
    async with Traffic(await connect(proxy), prefix, rate=50) as traffic:
        await traffic.goes_on()
        await cluster.partition(old)
        await exceeds(proxy, "held_calls", 0)
        held_at = time.monotonic()
        assert await proxy.metric("endpoint_is_leader", endpoint=old.url), (
            "it should still think that it leads"
        )
        assert (await traffic.goes_on())["create"] != old.id
        await cluster.heal()
    assert [s for s in traffic.errors if s.kind != "create" or s.start >= held_at] == []


async def test_no_call_fails_with_receipts(cluster, make_proxy, connect, prefix):
    proxy = await make_proxy(cluster, "--exactly-once")
    async with Traffic(await connect(proxy), prefix) as traffic:
        for fault in ("freeze", "cut off", "kill"):
            await reaches(proxy, "usable_members", 3)
            old = await cluster.leader()
            await traffic.goes_on()
            if fault == "freeze":
                old.freeze()
            else:
                await (old.kill() if fault == "kill" else cluster.partition(old))
            assert old.id not in (await traffic.goes_on()).values()
            if fault == "freeze":
                old.thaw()
            await cluster.heal()
    assert traffic.errors == []
