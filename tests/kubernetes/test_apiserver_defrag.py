"""Defragmenting blocks a member. Behind the proxy that must cost no more than on a direct connection."""

import asyncio
import time

import pytest

from tests.support import STEADY_LEADER
from tests.support.kubernetes_load import KubernetesLoad

DATABASE_MEGABYTES = 200


@pytest.mark.long
async def test_defragmenting_each_member_costs_no_more_than_directly(
    make_cluster, make_proxy, make_apiserver, connect
):
    cluster = await make_cluster(flags=STEADY_LEADER)
    # The proxy's worst case: reads go to one member and writes to another, so two of the three hold it up.
    filler = await connect(await cluster.move_leader(cluster.members[1]))
    for batch in range(DATABASE_MEGABYTES // 4):
        await asyncio.gather(*(filler.put(f"/filler/{batch}/{n}", bytes(1 << 20)) for n in range(4)))
    proxy = await make_proxy(cluster)
    # Both run at once, so that the same defragmentations hit both.
    apis = await asyncio.gather(
        make_apiserver(proxy), make_apiserver(cluster.endpoints, "--etcd-prefix=/direct")
    )

    durations = []
    async with KubernetesLoad(apis[0]) as proxied, KubernetesLoad(apis[1]) as direct:
        for member in [*await cluster.followers(), await cluster.leader()]:
            began = time.monotonic()
            await member.defragment()
            durations.append(time.monotonic() - began)
            await cluster.wait_healthy()
            await asyncio.gather(proxied.progress(), direct.progress())

    # A fixed threshold would see no stall at all on a fast disk.
    threshold = min(durations) / 2
    # Seconds, not a count: users who go on working can meet a busy disk often while the others wait once.
    lost, direct_lost = (
        sum(request.latency for request in load.report.stalls(threshold)) for load in (proxied, direct)
    )
    print(f"proxied: {proxied.report}\ndirect: {direct.report}")
    print(f"in stalls over {threshold:.1f} s: {lost:.1f} s proxied, {direct_lost:.1f} s direct")
    assert not proxied.report.wrong_answers
    assert len(proxied.report.errors) <= len(direct.report.errors)
    assert direct_lost > 0, "defragmenting held up nobody"
    assert lost <= direct_lost
