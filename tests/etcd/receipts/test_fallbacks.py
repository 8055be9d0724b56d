"""A write that cannot carry a receipt follows the default rules, and is counted by reason."""

import asyncio
import contextlib
import re
from pathlib import Path

import pytest

from etcd_retry_proxy._core.retry.receipts import Skip
from etcd_retry_proxy._wire import etcd_pb2 as pb
from tests.etcd.receipts.rig import RECEIPTS, SETTLE, WRITE, assert_unknown, counts, one_member, refusal
from tests.etcd.security.commands import status
from tests.support import compare_mod, delete_op, eventually, get_op, put_op

NO_SPACE = "etcdserver: mvcc: database space exceeded"
DENIED = "etcdserver: permission denied"
FIELD_99 = b"\x98\x06\x01"

# Each is what follows a put of the key under test.
SHAPES = [
    ("writing_failure_branch", pb.TxnRequest(failure=[put_op("other")])),
    ("nested_txn", pb.TxnRequest(success=[pb.Op(txn=pb.TxnRequest(success=[put_op("other")]))])),
    ("read_between_writes", pb.TxnRequest(success=[get_op("other"), put_op("other")])),
    ("reads_a_revision", pb.TxnRequest(success=[get_op("other", revision=1)])),
    ("overlapping_writes", pb.TxnRequest(success=[delete_op("x", prefix=True), delete_op("xy")])),
    ("covers_prefix", pb.TxnRequest(success=[get_op("", prefix=True)])),
    ("covers_prefix", pb.TxnRequest(compare=[compare_mod(RECEIPTS + b"x", 0)])),
    ("op_limit", pb.TxnRequest(success=[put_op(f"many/{n}") for n in range(127)])),
    ("unknown_fields", pb.TxnRequest.FromString(FIELD_99)),
]


@pytest.mark.parametrize(("reason", "rest"), SHAPES, ids=[reason for reason, _ in SHAPES])
async def test_shape_goes_unchanged_and_only_once(rig, prefix, reason, rest):
    request = pb.TxnRequest(success=[put_op(prefix)]).SerializeToString() + rest.SerializeToString()
    unchanged = rig.relay.lose_reply(lambda frame: frame[5:] == request, skip=1)
    async with rig.counting(**{reason: 2}, unresolved=1):
        assert (await rig.client.call("KV/Txn", request, pb.TxnResponse)).succeeded
        await assert_unknown(rig.client.call("KV/Txn", request))
    assert unchanged.hits == (await rig.direct.kv(prefix)).version == 2


def test_manual_lists_every_reason():
    manual = (Path(__file__).parents[3] / "docs/exactly-once.md").read_text()
    table = manual.partition("## Writes that go without a receipt")[2].partition("\n## ")[0]
    assert sorted(re.findall(r"^\| `(\w+)`", table, re.MULTILINE)) == sorted(Skip)


async def test_txn_one_short_of_the_op_limit_is_settled(rig, prefix):
    puts = [put_op(f"{prefix}{n}", prev_kv=True) for n in range(127)]
    async with rig.counting(applied=1):
        async with rig.stranded(rig.client.txn(success=puts)) as call:
            pass
        assert len((await call).responses) == 127


async def largest_value(etcd, key, limit):
    """The most that a direct put takes, less the few bytes by which etcd's request ID varies."""
    fits, too_large = limit - 256, limit
    while too_large - fits > 1:
        middle = (fits + too_large) // 2
        (result,) = await asyncio.gather(etcd.put(key, bytes(middle)), return_exceptions=True)
        fits, too_large = (fits, middle) if isinstance(result, Exception) else (middle, too_large)
    return bytes(fits - 2)


async def test_put_at_the_size_limit_succeeds(rig):
    value = await largest_value(rig.direct, "big-1", 3 << 19)
    async with rig.counting(size_limit=2):
        await rig.client.put("big-2", value)
        assert await refusal(rig.client.put("big-2", value + bytes(16))) == "etcdserver: request is too large"
    assert (await rig.direct.kv("big-2")).version == 1


async def test_limits_below_etcd_s_defaults_fail_no_write(own_rig):
    rig = await own_rig(etcd_flags=["--max-txn-ops=4", "--max-request-bytes=4096"])
    value = await largest_value(rig.direct, "big-1", 4096)
    async with rig.counting(op_limit=2, size_limit=1, applied=1):
        await rig.client.put("big-2", value)
        await rig.client.txn(success=[put_op(key) for key in "abcd"])
        assert "too many operations" in await refusal(
            rig.client.txn(success=[put_op(key) for key in "abcde"])
        )
        async with rig.stranded(rig.client.txn(success=[put_op(key) for key in "abc"])) as call:
            pass
        await call
    assert [(await rig.direct.kv(key)).version for key in ("big-2", *"abcd")] == [1, 2, 2, 2, 1]


@contextlib.asynccontextmanager
async def alarm(rig):
    """NOSPACE, from entry until the proxy has seen it go."""
    member = rig.cluster.members[0].id
    await rig.direct.call("Maintenance/Alarm", pb.AlarmRequest(action=1, member_id=member, alarm=1))
    try:
        yield
    finally:
        await rig.direct.call("Maintenance/Alarm", pb.AlarmRequest(action=2, member_id=member, alarm=1))

    async def wraps_again():
        before = await counts(rig.proxy)
        await rig.client.put("after-the-alarm")
        return await counts(rig.proxy) == before

    await eventually(wraps_again)


async def test_deletes_work_under_an_alarm_that_the_proxy_has_or_has_not_seen(rig, prefix):
    for name in "ab":
        await rig.direct.put(prefix + name)
    trap = rig.relay.delay_request(WRITE, cut=False)
    call = asyncio.create_task(rig.client.delete(prefix + "a"))
    await trap.sprung()
    async with alarm(rig):
        async with rig.counting(no_space=1, not_applied=1):
            await trap.release()
            assert (await call).deleted == 1

        async def goes_bare():
            wrapped = trap.hits
            await rig.client.delete(prefix + "none")
            return trap.hits == wrapped

        await eventually(goes_bare)
        async with rig.counting(no_space=2):
            assert (await rig.client.delete(prefix + "b")).deleted == 1
            assert await refusal(rig.client.put(prefix + "c")) == NO_SPACE
    assert not (await rig.direct.get(prefix, prefix=True)).kvs


async def test_lost_reply_is_settled_under_an_alarm(rig, prefix):
    await rig.direct.put(prefix)
    async with contextlib.AsyncExitStack() as stack:
        async with rig.stranded(rig.client.delete(prefix)) as call:
            await stack.enter_async_context(alarm(rig))
        assert (await call).deleted == 1


async def test_late_write_is_fenced_under_an_alarm(rig, prefix):
    await rig.direct.put(prefix)
    late, settle = rig.relay.delay_request(WRITE), rig.relay.delay_request(SETTLE, cut=False)
    call = asyncio.create_task(rig.client.delete(prefix))
    await settle.sprung()
    async with alarm(rig):
        await settle.release()
        assert (await call).deleted == 1
    await rig.direct.put(prefix, "again")
    await late.release()
    assert (await rig.direct.kv(prefix)).value == b"again"


@pytest.fixture
def with_auth(start, connect, make_relay, make_proxy):
    """`await with_auth(proxy_rights)`: root's client, the relay, the proxy, and a way to add callers."""

    async def make(proxy_rights, version=None):
        cluster = await start(one_member(version=version))
        root = await connect(cluster.members[0])
        await root.enable_auth(cluster)
        await root.add_user("proxy", "pw", proxy_rights)
        await root.add_user("both", "pw", {"/app/": "readwrite", RECEIPTS: "readwrite"})
        await root.add_user("app-only", "pw", {"/app/": "readwrite"})
        await root.add_user("blind", "pw", {"/app/": "write", RECEIPTS: "readwrite"})
        relay = await make_relay(cluster)
        proxy = await make_proxy(
            relay, "--exactly-once", "--user=proxy", env={"ETCD_RETRY_PROXY_PASSWORD": "pw"}
        )

        async def caller(name):
            client = await connect(proxy)
            await client.login(name, "pw")
            return client

        return root, relay, proxy, caller

    return make


async def test_each_caller_keeps_its_own_rights(with_auth):
    root, relay, proxy, caller = await with_auth({RECEIPTS: "readwrite"})
    both, app_only, blind = [await caller(name) for name in ("both", "app-only", "blind")]
    await app_only.put("/app/key", "secret")
    assert await counts(proxy) == {"permission_denied": 1}
    assert "their client may not write" in (await proxy.status())["receipts_off"]

    relay.lose_reply(WRITE)
    reply = await both.txn(success=[put_op("/app/key", "newer", prev_kv=True)])
    assert reply.responses[0].put.prev_kv.value == b"secret"
    assert await refusal(both.put("/elsewhere")) == DENIED
    assert await refusal(blind.put("/app/key", prev_kv=True)) == DENIED
    assert (await root.kv("/app/key")).version == 2

    # Counting the deleted keys is a read, which this caller may not make.
    relay.lose_reply(WRITE)
    await assert_unknown(blind.delete("/app/key"))
    assert await root.kv("/app/key") is None


async def test_txn_that_is_denied_for_its_own_read_is_sent_once(with_auth):
    """The other members skip its reads, so they would apply every copy that is sent."""
    root, relay, proxy, caller = await with_auth({RECEIPTS: "readwrite"})
    both, app_only = await caller("both"), await caller("app-only")
    sent = relay.count(b"denied-value")
    assert await refusal(both.txn(success=[put_op("/app/key", "denied-value"), get_op("/other")])) == DENIED
    assert (sent.hits, await counts(proxy)) == (1, {})
    assert await refusal(both.put("/elsewhere")) == DENIED
    assert await proxy.metric("receipts_off") == 0

    await app_only.txn(success=[put_op("/app/key"), get_op("/app/key")])
    assert ((await root.kv("/app/key")).version, await counts(proxy)) == (1, {"permission_denied": 2})


async def test_proxy_without_rights_on_the_prefix_fails_no_write(with_auth):
    root, _, proxy, caller = await with_auth({})
    await (await caller("both")).put("/app/key")
    assert await counts(proxy) == {"permission_denied": 1}
    assert [kv.key for kv in (await root.get("", prefix=True)).kvs] == [b"/app/key"]
    assert "cannot create receipt slots" in proxy.logs()
    assert await proxy.metric("receipts_off") == 1
    assert "--exactly-once is not in effect; writes go without a receipt: the proxy may not" in await status(
        proxy
    )


async def test_put_is_not_wrapped_where_a_txn_would_skip_its_rights_check(with_auth):
    root, _, proxy, caller = await with_auth({RECEIPTS: "readwrite"}, version="3.4")
    await root.put("/app/key", "secret")
    assert await refusal((await caller("blind")).put("/app/key", prev_kv=True)) == DENIED
    assert await counts(proxy) == {"rights_check": 1}
