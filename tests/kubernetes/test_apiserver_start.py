"""A real kube-apiserver starts behind the proxy where it would not start on etcd's own addresses."""

import asyncio

import pytest

from tests.support import eventually
from tests.support.kubernetes_load import KubernetesLoad


@pytest.mark.long
async def test_learner_listed_first_or_last_causes_no_error(make_cluster, make_proxy, make_apiserver):
    # The check refuses any new member in a cluster's first 5 s.
    cluster = await make_cluster(flags=["--strict-reconfig-check=false"])
    voters = cluster.urls
    learner = await cluster.add_learner()
    for endpoints in ([learner.url, *voters], [*voters, learner.url]):
        proxy = await make_proxy(endpoints)
        api = await make_apiserver(proxy)
        async with KubernetesLoad(api) as load:
            for _ in range(3):
                await load.progress()
        await api.process.kill()
        print(load.report)
        assert not load.report.errors
        assert not load.report.wrong_answers
        assert await proxy.metric("endpoint_state", endpoint=learner.url, state="learner") == 1


@pytest.mark.long
async def test_apiserver_started_before_etcd_becomes_ready_and_allocates(
    make_cluster, make_proxy, make_apiserver
):
    cluster = await make_cluster()
    for member in cluster.members:
        await member.kill()
    proxy = await make_proxy(cluster, ready=False)
    api = await make_apiserver(proxy, ready=False)
    await eventually(lambda: proxy.metric("held_calls"))
    await asyncio.sleep(15)  # The outage itself, longer than the retry window.
    assert not await api.is_ready()

    for member in cluster.members:
        member.start()
    await api.wait_ready()
    service = {"metadata": {"name": "web"}, "spec": {"type": "NodePort", "ports": [{"port": 80}]}}
    status, created = await api.request("POST", "/api/v1/namespaces/default/services", service)
    assert status == 201, created
    assert created["spec"]["clusterIP"].startswith("10.96.")
    assert 30000 <= created["spec"]["ports"][0]["nodePort"] <= 32767
