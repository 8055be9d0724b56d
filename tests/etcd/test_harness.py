"""The harness's faults really happen. Without that, the tests that stand on it would prove nothing."""

import asyncio
import sys

import grpc
import psutil
import pytest

from tests.support import eventually, run
from tools import toolchain


async def test_relay_loses_a_reply_delays_a_request_and_drops_one(
    shared_cluster, make_relay, connect, prefix
):
    member = shared_cluster.members[0]
    relay, direct = await make_relay(member.url), await connect(member)
    relay.lose_reply(b"/lost")
    relay.drop_request(b"/dropped")
    late = relay.delay_request(b"/late")
    for key in ("lost", "dropped", "late"):
        with pytest.raises(grpc.aio.AioRpcError) as failure:
            await (await connect(relay)).put(prefix + key, bytes(40_000))
        assert failure.value.code() is grpc.StatusCode.UNAVAILABLE

    async def keys():
        return {kv.key.decode().removeprefix(prefix) for kv in (await direct.get(prefix, prefix=True)).kvs}

    assert await keys() == {"lost"}
    await late.release()
    assert await keys() == {"lost", "late"}


async def test_blackhole_holds_a_request_until_healed(shared_cluster, make_relay, connect, prefix):
    relay = await make_relay(shared_cluster.urls[0])
    trap = relay.blackhole_on(prefix.encode())
    put = asyncio.create_task((await connect(relay)).put(prefix))
    await trap.sprung()
    assert await (await connect(shared_cluster.urls[0])).kv(prefix) is None
    relay.heal()
    assert (await put).header.revision


async def test_balancer_takes_the_members_in_turn(shared_cluster, make_relay, connect):
    balancer = await make_relay(shared_cluster, balance=True)
    reached = [(await (await connect(balancer)).status()).header.member_id for _ in range(3)]
    assert reached == [member.id for member in shared_cluster.members]


async def test_partitioned_leader_answers_clients_but_hears_no_peer(cluster, connect):
    old = await cluster.leader()
    await cluster.partition(old)
    new = await cluster.leader()
    await (await connect(new)).put("key", "value")

    async def has_no_leader():
        return (await old.status()).leader == 0

    await eventually(has_no_leader)
    assert await (await connect(old)).kv("key", serializable=True) is None
    await cluster.heal()
    await cluster.wait_healthy()
    assert await (await connect(old)).kv("key")


async def test_restore_goes_back_in_time_under_either_cluster_id(make_cluster, connect):
    cluster = await make_cluster(1)
    first = (await (await connect(cluster.urls[0])).put("key", "old")).header.cluster_id
    snapshot = await cluster.snapshot()
    for new_cluster_id in (False, True):
        await (await connect(cluster.urls[0])).put("key", "new")
        await cluster.restore(snapshot, [toolchain.path("restore-snapshot")], new_cluster_id=new_cluster_id)
        reply = await (await connect(cluster.urls[0])).get("key")
        assert (reply.kvs[0].value, reply.header.cluster_id != first) == (b"old", new_cluster_id)


async def test_frozen_child_dies_with_its_killed_parent(tmp_path):
    script = """
import os, pathlib
from etcd_retry_proxy._lab.process import Process
child = Process(["sleep", "100"], pathlib.Path("log"))
child.freeze()
print(child.pid, flush=True)
os.kill(os.getpid(), 9)
"""
    pid = int((await run(sys.executable, "-c", script, check=False, cwd=tmp_path)).stdout)

    def is_dead():
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    await eventually(is_dead)
