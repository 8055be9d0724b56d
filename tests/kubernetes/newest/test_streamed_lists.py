"""kube-apiserver 1.37 reads a large database with RangeStream, while the member that sends it fails."""

import asyncio

from etcd_retry_proxy._lab.faults import strike
from tests.support import eventually, exceeds, put_op, reaches
from tests.support.kubernetes_load import KubernetesLoad

OBJECTS = 1200
OBJECT_BYTES = 50_000
_NAMESPACE = "large"


def name(number):
    return f"object-{number:05}"


async def fill(api, etcd):
    """One object goes through the API, and the others are copies of what it stored."""
    assert (await api.request("POST", "/api/v1/namespaces", {"metadata": {"name": _NAMESPACE}}))[0] == 201
    first = {"metadata": {"name": name(0)}, "data": {"text": "x" * OBJECT_BYTES}}
    assert (await api.request("POST", f"/api/v1/namespaces/{_NAMESPACE}/configmaps", first))[0] == 201
    folder = f"/registry/configmaps/{_NAMESPACE}/"
    stored = (await etcd.kv(folder + name(0))).value
    for start in range(0, OBJECTS, 20):
        names = [name(number) for number in range(start, start + 20)]
        await etcd.txn(
            success=[put_op(folder + n, stored.replace(name(0).encode(), n.encode())) for n in names]
        )


async def assert_lists_everything(api):
    table = await api.kubectl("get", "configmaps", "-n", _NAMESPACE, "--chunk-size=0", "--no-headers")
    assert [line.split()[0] for line in table.splitlines()] == [name(number) for number in range(OBJECTS)]


async def under_fault(fault, cluster, proxy, listing):
    """Run `listing`, and strike the member that has sent the first tenth of the objects."""

    async def sent():
        counter = "etcd_network_client_grpc_sent_bytes_total"
        return await asyncio.gather(*(member.metric(counter) for member in cluster.members))

    async def sender():
        for member, then, now in zip(cluster.members, before, await sent(), strict=True):
            if now - then > OBJECTS * OBJECT_BYTES / 10:
                return member
        return None

    await reaches(proxy, "usable_members", 3)
    before, resumes = await sent(), await proxy.metric("stream_resumes_total", method="KV/RangeStream")
    async with asyncio.TaskGroup() as group:
        group.create_task(listing())
        await strike(cluster, fault, await eventually(sender, 90, interval=0.1))
    await exceeds(proxy, "stream_resumes_total", resumes, method="KV/RangeStream")


async def test_no_error_and_no_cache_is_filled_twice(
    make_cluster, make_relay, make_proxy, make_apiserver, connect
):
    cluster = await make_cluster(version="3.7", flags=["--watch-progress-notify-interval=5s"])
    relay = await make_relay(cluster)
    proxy = await make_proxy(relay, "--exactly-once")
    uncached = await make_apiserver(proxy, "--watch-cache-sizes=configmaps#0", version="1.37")
    await fill(uncached, await connect(await cluster.leader()))
    relay.add_distance(0.05, *cluster.urls)  # Draws each list out, so that a fault meets it.
    apiservers = [uncached]

    async def start_another():
        apiservers.append(await make_apiserver(proxy, version="1.37"))
        await eventually(is_filled, 90, interval=0.5)

    async def is_filled():
        return ("", "configmaps") in await fills(apiservers[-1])

    async with KubernetesLoad(uncached, pause=0.2) as load:
        for fault in ("kill", "freeze"):
            await under_fault(fault, cluster, proxy, start_another)
        async with KubernetesLoad(apiservers[-1], pause=0.2) as second_load:
            for fault in ("kill", "freeze"):
                await under_fault(fault, cluster, proxy, lambda: assert_lists_everything(uncached))

    for report in (load.report, second_load.report):
        print(report)
        assert not report.errors
        assert not report.wrong_answers
    for api in apiservers:
        await assert_lists_everything(api)
        metrics = await api.metrics()
        assert metrics.sum("etcd_requests_total", operation="listStream", resource="configmaps") > 0
        filled = await fills(api)
        errors = metrics.samples("etcd_request_errors_total")
        print("Errors that kube-apiserver counted:", errors)
        # It makes this cache twice as it starts, and destroys the first, whose calls may be under way.
        of_accounts = [error for error in errors if error.labels["resource"] == "serviceaccounts"]
        cut = {error.labels["operation"]: error.value for error in of_accounts}
        assert filled.pop(("", "serviceaccounts")) + cut.pop("listStream", 0) <= 2
        assert cut in ({}, {"getCurrentResourceVersion": 1})
        assert set(filled.values()) == {1}
        assert errors == of_accounts
    errors = (await proxy.metrics()).samples("etcd_retry_proxy_errors_total")
    assert {error.labels["reason"] for error in errors if error.value} <= {"caller_gave_up"}, errors


async def fills(api):
    """How often the caches of each resource were filled."""
    caches = (await api.metrics()).samples("apiserver_watch_cache_initializations_total")
    return {(cache.labels["group"], cache.labels["resource"]): cache.value for cache in caches}
