"""The connection to etcd is cut at every byte of a write and of its reply, and inside a long reply."""

import asyncio
import itertools
import json
from collections import Counter

import grpc
import pytest
from grpc import aio

from tests.etcd.transport.cutter import Cutter
from tests.support import STEADY_LEADER, compare_mod, get_op, put_op, run
from tools import toolchain

UNKNOWN = grpc.StatusCode.UNAVAILABLE, "etcdserver: request timed out"


@pytest.fixture
async def member(make_cluster):
    return (await make_cluster(1, flags=STEADY_LEADER)).members[0]


@pytest.mark.long
@pytest.mark.parametrize("flags", [(), ("--exactly-once",)], ids=["default", "exactly-once"])
async def test_write_cut_at_any_byte_applies_at_most_once_and_is_told_the_truth(
    member, start, make_proxy, connect, flags
):
    direct = await connect(member)
    revisions, outcomes = {}, Counter()

    async def write(client, kind, key):
        if kind == "put":
            return await client.put(key, b"new!")
        revision = (await direct.kv(key)).mod_revision
        reply = await client.txn([compare_mod(key, revision)], [put_op(key, b"new!")], [get_op(key)])
        assert reply.succeeded, f"{key}: nobody else wrote the key"
        return reply

    async def cut_everywhere(kind, part):
        cutter = await start(Cutter(member.url))
        client = await connect(await make_proxy(cutter, *flags))
        await client.put("warm")
        for offset in itertools.count():
            key = f"/{kind[0]}/{part[2]}/{offset:03}".encode()
            await direct.put(key, b"old")
            cut = cutter.cut(b"new!", part, offset)
            try:
                revisions[key] = (await write(client, kind, key)).header.revision
            except aio.AioRpcError as error:
                revisions[key] = error.code(), error.details()
            assert cut.made
            outcomes[kind, part, revisions[key] == UNKNOWN] += 1
            if cut.whole:
                assert offset > 40
                return

    await asyncio.gather(
        *itertools.starmap(cut_everywhere, itertools.product(("put", "update"), ("request", "reply")))
    )

    # The first version of each key is the old value.
    for kv in (await direct.get("/", prefix=True)).kvs:
        if (answer := revisions.pop(kv.key, None)) == UNKNOWN:
            assert kv.version <= 2, kv.key
        elif answer is not None:
            assert (kv.version, kv.value, kv.mod_revision) == (2, b"new!", answer), kv.key
    assert not revisions
    unknown = {(kind, part) for kind, part, is_unknown in outcomes if is_unknown}
    if flags:
        assert not unknown
    else:
        assert unknown >= {("put", "request"), ("put", "reply"), ("update", "reply")}
        assert outcomes["update", "request", False] > 100, "a guarded write that never arrived is sent again"


async def test_long_reply_that_breaks_off_is_never_taken_for_a_short_one(member, start, make_proxy, connect):
    direct, cutter = await connect(member), await start(Cutter(member.url))
    for number in range(12):
        await direct.put(f"/long/{number}", bytes(1_000_000))
    proxy = await make_proxy(cutter)

    cutter.cut(b"/long/", "reply", 8_000_000)
    with pytest.raises(aio.AioRpcError) as raised:
        await (await connect(proxy)).get("/long/", prefix=True)
    assert raised.value.code() is grpc.StatusCode.UNAVAILABLE

    cut = cutter.cut(b"/long/", "reply", 8_000_000)
    listed = await run(toolchain.path("list-once"), f"-endpoints={proxy.url}", "/long/")
    assert cut.made
    assert json.loads(listed.stdout) == {"keys": 12, "bytes": 12_000_000}, "clientv3 asks again by itself"
