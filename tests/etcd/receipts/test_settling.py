"""A write in doubt ends with etcd's own answer or as unknown, and never applies twice."""

import asyncio

import grpc
import pytest

from etcd_retry_proxy._wire import etcd_pb2 as pb
from tests.etcd.receipts.rig import CREATE, DONE, FENCED, RECEIPTS, SETTLE, WRITE, assert_unknown, refusal
from tests.support import compare_mod, delete_op, eventually, get_op, put_op
from tools import toolchain


def slot_of(frame):
    return pb.TxnRequest.FromString(frame[5:]).compare[-1].key  # After gRPC's length prefix.


async def assert_put_once(rig, key, reply):
    kv = await rig.direct.kv(key)
    assert (kv.version, kv.mod_revision) == (1, reply.header.revision)


async def test_lost_reply_is_rebuilt_from_the_write_s_own_revision(rig, prefix):
    await rig.client.put(prefix, "old")
    old = await rig.direct.kv(prefix)
    async with rig.counting(applied=1):
        async with rig.stranded(
            rig.client.txn(success=[get_op(prefix), put_op(prefix, "ours", prev_kv=True), get_op(prefix)])
        ) as call:
            ours = await rig.direct.kv(prefix)
            await rig.direct.put(prefix, "later")
        reply = await call
    before, put, after = reply.responses
    assert reply.header.revision == ours.mod_revision
    assert (list(before.range.kvs), put.put.prev_kv, list(after.range.kvs)) == ([old], old, [ours])
    final = await rig.direct.kv(prefix)
    assert (final.value, final.version) == (b"later", 3)


async def test_lost_request_is_fenced_and_sent_again(rig, prefix):
    trap = rig.relay.drop_request(WRITE)
    async with rig.counting(not_applied=1):
        await assert_put_once(rig, prefix, await rig.client.put(prefix))
    assert trap.hits == 2


async def test_late_write_changes_nothing(rig, prefix):
    frames = []
    late = rig.relay.delay_request(lambda frame: WRITE in frame and not frames.append(frame))

    def deletes_its_slot(frame):
        return bool(frames) and delete_op(slot_of(frames[0])).SerializeToString() in frame

    # The fence alone must stop it, so the slot is kept from being deleted.
    cleanup = rig.relay.delay_request(deletes_its_slot, cut=False)
    call = asyncio.create_task(rig.client.put(prefix))
    await cleanup.sprung()
    assert (await rig.direct.kv(slot_of(frames[0]))).value.startswith(FENCED)
    await late.release()
    await cleanup.release()
    await assert_put_once(rig, prefix, await call)


async def test_late_write_that_beats_its_settle_is_the_answer(rig, prefix):
    late, settle = rig.relay.delay_request(WRITE), rig.relay.delay_request(SETTLE, cut=False)
    async with rig.counting(applied=1):
        call = asyncio.create_task(rig.client.put(prefix))
        await settle.sprung()
        await late.release()
        await settle.release()
        await assert_put_once(rig, prefix, await call)
    assert late.hits == 1


async def test_late_create_does_not_bring_a_deleted_key_back(rig, prefix):
    late = rig.relay.delay_request(WRITE)
    assert (await rig.client.txn([compare_mod(prefix, 0)], [put_op(prefix)])).succeeded
    assert (await rig.client.delete(prefix)).deleted == 1
    await late.release()
    assert await rig.direct.kv(prefix) is None


@pytest.mark.parametrize("to_settle", ["lose_reply", "drop_request", "delay_request"])
@pytest.mark.parametrize("to_write", ["lose_reply", "delay_request"])
async def test_settle_may_itself_be_lost_or_late(rig, prefix, to_write, to_settle):
    write, settle = getattr(rig.relay, to_write)(WRITE), getattr(rig.relay, to_settle)(SETTLE)
    async with rig.counting(**{"applied" if to_write == "lose_reply" else "not_applied": 1}):
        reply = await rig.client.put(prefix)
    assert settle.hits == 2
    for fault, trap in ((to_settle, settle), (to_write, write)):
        if fault == "delay_request":
            await trap.release()
    await assert_put_once(rig, prefix, reply)


async def test_reads_for_the_reply_may_be_lost_too(rig, prefix):
    await rig.direct.put(prefix, "old")
    rig.relay.lose_reply(WRITE)
    reads = rig.relay.lose_reply(lambda frame: prefix.encode() in frame and WRITE not in frame)
    reply = await rig.client.delete(prefix, prev_kv=True)
    assert reads.hits == 2
    assert (reply.deleted, [kv.value for kv in reply.prev_kvs]) == (1, [b"old"])


@pytest.mark.parametrize("fault", ["lose_reply", "drop_request", "delay_request"])
async def test_creation_of_slots_may_be_lost_or_late(rig, prefix, fault):
    await rig.tidy()
    trap = getattr(rig.relay, fault)(CREATE)
    await rig.direct.delete(RECEIPTS, prefix=True)
    async with rig.counting(applied=1):
        await assert_put_once(rig, prefix + "a", await rig.client.put(prefix + "a"))
        assert trap.has_sprung
        await rig.tidy()
        async with rig.stranded(rig.client.put(prefix + "b")) as call:
            if fault == "delay_request":
                await trap.release()  # It would overwrite the receipt, were it not guarded.
        await assert_put_once(rig, prefix + "b", await call)


async def test_copy_that_is_delivered_twice_applies_once(rig, prefix):
    frames = []
    trap = rig.relay.delay_request(lambda frame: WRITE in frame and not frames.append(frame), cut=False)
    call = asyncio.create_task(rig.client.put(prefix))
    await trap.sprung()
    await rig.direct.call("KV/Txn", frames[0][5:])
    await trap.release()
    await assert_put_once(rig, prefix, await call)


async def test_lost_refusal_is_asked_for_again(rig, prefix):
    rig.relay.lose_reply(WRITE)
    async with rig.counting(not_applied=1):
        assert await refusal(rig.client.put(prefix, lease=404)) == "etcdserver: requested lease not found"


async def test_reply_that_compaction_took_is_unknown(rig, prefix):
    await rig.direct.put(prefix, "old")
    async with rig.counting(unresolved=1):
        async with rig.stranded(rig.client.put(prefix, "new", prev_kv=True)) as call:
            await rig.cluster.compact()
        await assert_unknown(call)
    assert (await rig.direct.kv(prefix)).version == 2


async def test_deleted_receipt_is_unknown_and_later_writes_get_new_slots(rig, prefix):
    async with rig.counting(unresolved=1):
        async with rig.stranded(rig.client.put(prefix + "a")) as call:
            await rig.direct.delete(RECEIPTS, prefix=True)
        await assert_unknown(call)
        assert (await rig.direct.kv(prefix + "a")).version == 1
        await assert_put_once(rig, prefix + "b", await rig.client.put(prefix + "b"))


@pytest.mark.parametrize("mark", [DONE, FENCED])
async def test_another_attempt_s_mark_proves_nothing(rig, prefix, mark):
    async with rig.stranded(rig.client.put(prefix)) as call:
        written = (await rig.direct.kv(prefix)).mod_revision
        (slot,) = (kv for kv in await rig.slots() if kv.mod_revision == written)
        await rig.direct.put(slot.key, mark + b"0" * 16, ignore_lease=True)
    await assert_unknown(call)
    assert (await rig.direct.kv(prefix)).version == 1


@pytest.mark.parametrize("loss", ["prefix", "lease"])
async def test_lost_slots_are_not_taken_for_a_false_compare(rig, prefix, loss):
    slots = await rig.tidy()
    await (rig.direct.revoke(slots[0].lease) if loss == "lease" else rig.direct.delete(RECEIPTS, prefix=True))
    async with rig.counting():
        replies = await asyncio.gather(
            *(rig.client.txn([compare_mod(f"{prefix}{n}", 0)], [put_op(f"{prefix}{n}")]) for n in range(8))
        )
    for n, reply in enumerate(replies):
        assert reply.succeeded
        await assert_put_once(rig, f"{prefix}{n}", reply)


@pytest.mark.parametrize("ending", ["cancel", "deadline"])
async def test_abandoned_write_is_not_sent_again_and_its_slot_is_not_reused(rig, prefix, ending):
    frames = []
    late = rig.relay.delay_request(lambda frame: WRITE in frame and not frames.append(frame))
    settle = rig.relay.delay_request(SETTLE, cut=False)

    async def abandoned():
        return sum([await rig.proxy.metric("calls_total", code=c) for c in ("Canceled", "DeadlineExceeded")])

    before = await abandoned()
    call = asyncio.create_task(rig.client.put(prefix, timeout=2 if ending == "deadline" else 20))
    await settle.sprung()
    if ending == "cancel":
        call.cancel()
    else:
        with pytest.raises(grpc.aio.AioRpcError) as caught:
            await call
        assert caught.value.code() is grpc.StatusCode.DEADLINE_EXCEEDED

    async def call_ended():
        return await abandoned() > before

    async def slot_is_gone():
        return await rig.direct.kv(slot_of(frames[0])) is None

    await eventually(call_ended)
    # The settle's cancellation follows it, so etcd may never answer it.
    releasing = asyncio.create_task(settle.release())
    await eventually(slot_is_gone)
    releasing.cancel()
    await late.release()
    assert late.hits == 1
    assert await rig.direct.kv(prefix) is None


async def test_restore_that_holds_old_slots_gives_no_wrong_answer(own_rig):
    rig = await own_rig()
    await rig.direct.put("data")  # A history with nothing but receipts would be refused as empty.
    old_slots = {slot.key for slot in await rig.tidy()}
    snapshot = await rig.cluster.snapshot()
    await rig.client.put("moves-one-slot")
    async with (
        rig.stranded(rig.client.put("on-the-moved-slot", timeout=60)) as moved,
        rig.stranded(rig.client.put("on-an-unmoved-slot", timeout=60)) as unmoved,
    ):
        for _ in range(20):
            await rig.direct.put("filler")
        await rig.cluster.restore(snapshot, [toolchain.path("restore-snapshot")])

    await assert_unknown(moved)
    # Its slot is back at the revision that it was sent with, so the surviving history lacks it.
    reply = await unmoved
    await eventually(rig.slots, ignoring=[grpc.aio.AioRpcError])
    await assert_put_once(rig, "on-an-unmoved-slot", reply)
    assert await rig.direct.kv("on-the-moved-slot") is None

    async def old_slots_are_gone():
        await rig.client.put("after")
        return old_slots.isdisjoint(slot.key for slot in await rig.slots())

    await eventually(old_slots_are_gone)
