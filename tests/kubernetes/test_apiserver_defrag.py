"""Defragmenting blocks a member. Behind the proxy that must cost no more than on a direct connection."""

import asyncio

from etcd_retry_proxy._local.faults import strike
from tests.support.kubernetes_load import KubernetesLoad

DATABASE_MEGABYTES = 300


async def test_defragmenting_each_member_costs_no_more_than_directly(
    make_cluster, make_proxy, make_apiserver, connect
):
    cluster = await make_cluster()
    filler = await connect(await cluster.leader())
    for batch in range(DATABASE_MEGABYTES // 4):
        await asyncio.gather(*(filler.put(f"/filler/{batch}/{n}", bytes(1 << 20)) for n in range(4)))
    proxy = await make_proxy(cluster)
    # Both run at once, so that the same defragmentations hit both.
    apis = await asyncio.gather(
        make_apiserver(proxy), make_apiserver(cluster.endpoints, "--etcd-prefix=/direct")
    )

    async with KubernetesLoad(apis[0]) as proxied, KubernetesLoad(apis[1]) as direct:
        for member in [*await cluster.followers(), await cluster.leader()]:
            fault = await strike(cluster, "defrag", member)
            print(f"{member.name} took {fault.end - fault.start:.1f} s")
            await asyncio.gather(proxied.progress(), direct.progress())

    print(f"proxied: {proxied.report}\ndirect: {direct.report}")
    assert not proxied.report.wrong_answers
    assert len(proxied.report.errors) <= len(direct.report.errors)
    assert len(proxied.report.stalls()) <= len(direct.report.stalls())
