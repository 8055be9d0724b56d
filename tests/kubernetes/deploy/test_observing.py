"""What a running proxy tells its operator: labels, logs and `status`."""

import asyncio
import contextlib
import itertools
import json
import sys
import time

import pytest
from grpc.aio import AioRpcError

from etcd_retry_proxy._lab.ports import HOST, free_port
from tests.support import VERDICT_SECONDS, during_an_election, eventually, reaches, run


async def status(metrics_listen, *flags):
    command = (sys.executable, "-m", "etcd_retry_proxy", "status", f"--metrics-listen={metrics_listen}")
    return await run(*command, *flags, check=False)


async def test_made_up_method_names_add_no_series(shared_cluster, make_proxy, connect):
    proxy = await make_proxy(shared_cluster)
    client = await connect(proxy)

    for number in range(20):
        for path in (f"/etcdserverpb.KV/Invented{number}", f"/Invented{number}/Range"):
            with pytest.raises(AioRpcError, match="UNIMPLEMENTED"):
                await client.call(path)

    await reaches(proxy, "calls_total", 40, method="other", code="Unimplemented")
    assert "Invented" not in (await proxy.metrics()).text


async def test_each_error_says_who_produced_it(shared_cluster, make_relay, make_proxy, connect):
    relay = await make_relay(shared_cluster)
    proxy = await make_proxy(relay, "--retry-window=200ms")
    client = await connect(proxy)

    with pytest.raises(AioRpcError, match="future revision"):
        await client.get("key", revision=1 << 60)
    relay.cut()
    await reaches(proxy, "usable_members", 0)
    with pytest.raises(AioRpcError, match="no leader"):
        await client.get("key", timeout=None)

    await reaches(proxy, "errors_total", 2)
    errors = (await proxy.metrics()).samples("etcd_retry_proxy_errors_total")
    assert {
        (e.labels["method"], e.labels["origin"], e.labels["reason"]): e.value for e in errors if e.value
    } == {
        ("KV/Range", "etcd", "answer"): 1,
        ("KV/Range", "proxy", "no_leader"): 1,
    }


async def test_a_failover_shows_in_the_json_log_and_in_status(make_cluster, make_proxy, connect):
    cluster = await make_cluster()
    proxy = await make_proxy(cluster, "--log-format=json")
    client = await connect(proxy)
    old = await cluster.leader()
    await eventually(lambda: proxy.metric("endpoint_is_leader", endpoint=old.url))

    def logged(event):
        return [line for line in map(json.loads, proxy.logs().splitlines()) if line["event"] == event]

    await during_an_election(cluster, proxy, lambda: client.put("key"))
    new = await cluster.leader()

    [summary] = await eventually(lambda: logged("failover summary"))
    assert (int(summary["old_leader_id"], 16), int(summary["leader_id"], 16)) == (old.id, new.id)
    assert (summary["absorbed"], summary["errors"]) == (1, 0)
    assert summary["longest_wait_seconds"] > 0
    assert {"time", "level"} <= summary.keys()
    assert len(logged("leader changed")) == 1
    changes = [
        (line["state"], line.get("why")) for line in logged("endpoint state") if line["endpoint"] == old.url
    ]
    assert [state for state, _ in itertools.groupby(state for state, _ in changes)] == ["serving", "down"]
    assert len(set(changes)) == len(changes)

    await reaches(proxy, "usable_members", 2)
    view = json.loads((await status(proxy.metrics_listen, "--json")).stdout)
    assert view["ready"]
    assert {row["endpoint"]: (row["state"], row["is_leader"]) for row in view["endpoints"]} == {
        member.url: ("down" if member is old else "serving", member is new) for member in cluster.members
    }
    table = await status(proxy.metrics_listen)
    rows = {row.split()[0]: row.split()[1:] for row in table.stdout.splitlines()}
    assert table.returncode == 0
    assert (rows[old.url][0], rows[new.url][0], rows[new.url][-1]) == ("down", "serving", "leader")


async def test_the_history_gives_the_wait_that_a_client_felt_and_names_a_lost_quorum(
    make_cluster, make_proxy, connect
):
    cluster = await make_cluster()
    proxy = await make_proxy(cluster)
    client, waits = await connect(proxy), []

    async def keep_writing():
        while True:
            began = time.monotonic()
            with contextlib.suppress(AioRpcError):
                await client.put("key")
            waits.append(time.monotonic() - began)

    async def ended():
        incidents = (await proxy.status())["incidents"]
        return incidents and not incidents[-1]["ongoing"] and incidents[-1]

    writing = asyncio.create_task(keep_writing())
    try:
        await eventually(lambda: len(waits) > 10)
        old = await cluster.leader()
        await old.stop()
        incident = await eventually(ended)
    finally:
        writing.cancel()
    assert incident["kind"] == "election"
    assert max(waits) - 0.3 < incident["longest_wait_seconds"] <= max(waits) + 0.001
    await eventually(lambda: proxy.metric("quorum_at_risk"))
    shown = (await status(proxy.metrics_listen)).stdout
    assert "warning: quorum at risk: 2 of 3 voters" in shown
    assert f"waited {incident['longest_wait_seconds']:.2f}s" in shown

    await next(member for member in cluster.members if member is not old).kill()
    await reaches(proxy, "quorum_lost", 1)
    lost = await status(proxy.metrics_listen)
    assert lost.returncode == 1
    assert "reason: quorum lost: 1 of 3 voters" in lost.stdout
    assert "advice: etcd has lost its quorum. Start the missing members" in lost.stdout
    await eventually(lambda: 'event="not ready" reason="quorum lost: 1 of 3' in proxy.logs())
    history = (await status(proxy.metrics_listen, "--history")).stdout
    assert f"  ejection: {old.url} down" in history
    assert "(ongoing)" in history.partition("Z quorum lost")[2]


async def test_a_leader_whose_disk_became_slower_is_named_though_writes_stay_under_250_ms(
    make_cluster, make_proxy, connect
):
    cluster = await make_cluster(slowable_disks=True)
    proxy = await make_proxy(cluster)
    client, until = await connect(proxy), time.monotonic() + 3
    while time.monotonic() < until:
        await client.put("key")

    async def called_slow():
        await client.put("key")
        return await proxy.metric("leader_is_slow")

    with (await cluster.leader()).slow_disk(0.08):
        await eventually(called_slow, VERDICT_SECONDS, interval=0)


async def test_status_fails_when_the_proxy_is_not_ready_or_not_there(make_proxy):
    proxy = await make_proxy(f"http://{HOST}:{free_port()}", ready=False)
    await eventually(lambda: proxy.metric("endpoint_state", state="down"))

    not_ready = await status(proxy.metrics_listen)
    await proxy.kill()
    gone = await status(proxy.metrics_listen)

    assert (not_ready.returncode, gone.returncode) == (1, 1)
    assert "NOT READY" in not_ready.stdout
    [line] = gone.stderr.splitlines()
    assert proxy.metrics_listen in line
