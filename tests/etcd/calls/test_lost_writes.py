"""Through a relay that loses replies and delivers requests late, every write applies at most once."""

import asyncio
import json

import grpc
import pytest
from grpc import aio

from tests.support import compare_mod, eventually, get_op, put_op, run
from tests.support.etcd import encode
from tools import toolchain

UNKNOWN = grpc.StatusCode.UNAVAILABLE, "etcdserver: request timed out"


@pytest.fixture
async def proxy(relay, make_proxy):
    return await make_proxy(relay)


@pytest.fixture
async def client(proxy, connect):
    return await connect(proxy)


async def error_of(call):
    with pytest.raises(aio.AioRpcError) as raised:
        await call
    return raised.value.code(), raised.value.details()


async def update(client, direct, key, value):
    revision = (await direct.put(key, "old")).header.revision
    return await client.txn([compare_mod(key, revision)], [put_op(key, value)], [get_op(key)])


async def test_read_whose_reply_is_lost_is_sent_again(relay, proxy, client, direct, prefix):
    await direct.put(prefix, "v")
    for reason, fault in (("connection_lost", relay.lose_reply), ("stuck", relay.blackhole_on)):
        trap = fault(prefix.encode())
        # A list, since the read of one key would be hedged before it is stuck.
        assert (await client.kv(prefix, prefix=True)).value == b"v"
        assert trap.hits == 2
        assert await proxy.metric("retries_total", method="KV/Range", reason=reason) == 1
        assert f"event=retrying method=KV/Range reason={reason}" in proxy.logs()
    assert prefix not in proxy.logs()


async def test_write_whose_reply_is_lost_applies_once_and_is_reported_unknown(
    relay, proxy, client, direct, prefix
):
    writes = {
        "put": lambda key: client.put(key, b"put!"),
        "create": lambda key: client.txn([compare_mod(key, 0)], [put_op(key, b"create!")]),
        "update": lambda key: update(client, direct, key, b"update!"),
    }
    for name, write in writes.items():
        trap = relay.lose_reply(f"{name}!".encode())
        assert await error_of(write(prefix + name)) == UNKNOWN
        guarded = name == "update"
        assert trap.hits == 1 + guarded
        assert (await direct.kv(prefix + name)).version == 1 + guarded
    assert await proxy.metric("unknown_writes_total", resolution="unresolved") == 3


async def test_late_create_is_the_only_copy(relay, client, direct, prefix):
    trap = relay.delay_request(b"late!")
    assert await error_of(client.txn([compare_mod(prefix, 0)], [put_op(prefix, b"late!")])) == UNKNOWN
    assert await direct.kv(prefix) is None
    await trap.release()
    assert (trap.hits, (await direct.kv(prefix)).version) == (1, 1)


async def test_guarded_update_that_never_arrived_is_completed_and_its_late_copy_does_nothing(
    relay, proxy, client, direct, prefix
):
    trap = relay.delay_request(b"new!")
    reply = await update(client, direct, prefix, b"new!")
    await trap.release()
    kv = await direct.kv(prefix)
    assert reply.succeeded
    assert (kv.value, kv.version, kv.mod_revision) == (b"new!", 2, reply.header.revision)
    assert await proxy.metric("unknown_writes_total", resolution="applied") == 1


async def test_slow_write_on_a_member_that_was_left_still_succeeds(relay, proxy, client, direct, prefix):
    trap = relay.blackhole_on(b"slow!")
    put = asyncio.create_task(client.put(prefix, b"slow!"))
    await eventually(lambda: proxy.metric("endpoint_state", state="stalled"))
    # The leader is alive, so meanwhile writes go through a follower.
    await client.put(prefix + "other")
    assert not put.done()
    relay.heal()
    assert (await put).header.revision == (await direct.kv(prefix)).mod_revision
    assert trap.hits == 1


async def test_false_from_a_second_copy_waits_for_the_first(relay, proxy, client, direct, prefix):
    revision = (await direct.put(prefix, "old")).header.revision
    await direct.put(prefix, "rival")
    trap = relay.blackhole_on(b"new!")
    txn = asyncio.create_task(client.txn([compare_mod(prefix, revision)], [put_op(prefix, b"new!")]))
    await eventually(lambda: trap.hits == 2)
    await client.put(prefix + "other")  # Follows the second copy on its connection.
    assert not txn.done()
    relay.heal()
    assert not (await txn).succeeded
    assert await proxy.metric("unknown_writes_total", resolution="not_applied") == 1


async def test_go_client_does_not_resend_a_write_of_unknown_outcome(relay, proxy, direct, prefix):
    trap = relay.lose_reply(b"once!")
    done = await run(toolchain.path("put-once"), "-endpoints", proxy.url, prefix, "once!")
    assert json.loads(done.stdout) == {"error": UNKNOWN[1]}
    assert (trap.hits, (await direct.kv(prefix)).version) == (1, 1)


async def test_go_client_does_not_resend_when_a_later_attempt_meets_a_bad_token(
    make_cluster, make_relay, make_proxy, connect
):
    cluster = await make_cluster(1)
    root = await connect(cluster.members[0])
    await root.enable_auth(cluster)
    await root.add_user("app", "pw", {"/": "readwrite"})
    relay = await make_relay(cluster)
    proxy = await make_proxy(relay, "--user=root:root-password")
    revision = (await root.put("/k", "old")).header.revision

    first, second = relay.lose_reply(b"once!"), relay.delay_request(b"once!", cut=False)
    flags = ["-endpoints", proxy.url, "-user", "app:pw", "-if-revision", revision]
    program = asyncio.create_task(run(toolchain.path("put-once"), *flags, "/k", "once!"))
    await second.sprung()
    # The same password again, which only ends the user's tokens. The client could log in anew and resend.
    await root.call("Auth/UserChangePassword", encode("app", "pw"))
    await second.release()
    assert json.loads((await program).stdout) == {"error": UNKNOWN[1]}
    assert (first.hits, (await root.kv("/k")).version) == (2, 2)
