"""What the mode keeps in etcd, and for how long."""

import asyncio
import re

import grpc

from etcd_retry_proxy._wire import etcd_pb2 as pb
from tests.etcd.receipts.rig import RECEIPTS, SETTLE, WRITE, assert_unknown, counts, refusal
from tests.support import compare_mod, delete_op, eventually, exceeds, get_op, put_op, reaches

SHORT_LEASE = {"slot_lease": 2, "slot_renewal": 0.2}


async def test_stored_format_stays_as_documented(rig, prefix):
    """Operators' tools and RBAC rules rest on this, so later releases must keep to it."""
    fresh = await rig.tidy()
    assert {slot.value for slot in fresh} == {b"free"}
    assert all(re.fullmatch(rb"/etcd-retry-proxy/[0-9a-f]{16}/\d+", slot.key) for slot in fresh)
    (lease,) = {slot.lease for slot in fresh}
    assert 30 < await rig.direct.time_to_live(lease) <= 60

    watch = rig.direct.watch()
    await watch.create(RECEIPTS, prefix=True)
    rig.relay.drop_request(WRITE)
    reply = await rig.client.put(prefix)
    events = await watch.events_until(reply.header.revision)
    watch.cancel()
    fenced, done = (event.kv for event in events if event.type == pb.Event.PUT)
    assert re.fullmatch(rb"fenced [0-9a-f]{16}", fenced.value)
    assert re.fullmatch(rb"done [0-9a-f]{16}", done.value)
    assert (done.mod_revision, done.lease, fenced.lease) == (reply.header.revision, lease, lease)


async def test_slots_are_reused_and_a_write_costs_one_revision(rig, prefix):
    before = {slot.key for slot in await rig.tidy()}
    first = await rig.cluster.revision()

    async def writer(key):
        for _ in range(25):
            await rig.client.put(key)
            assert not (await rig.client.txn([compare_mod(key, 0)], [put_op(key)])).succeeded

    await asyncio.gather(*(writer(f"{prefix}{n}") for n in range(8)))
    assert {slot.key for slot in await rig.slots()} == before
    assert await rig.cluster.revision() == first + 200


async def test_proxies_share_a_cluster_and_each_removes_its_own_slots(rig, make_proxy, connect, prefix):
    ours = {slot.key for slot in await rig.tidy()}
    other = await make_proxy(rig.relay, "--exactly-once")
    clients = [rig.client, await connect(other)]
    traps = [rig.relay.lose_reply(WRITE, skip=skip) for skip in (3, 12, 21)]

    async def writer(client):
        return [(await client.put(prefix)).header.revision for _ in range(15)]

    revisions = [revision for some in await asyncio.gather(*map(writer, clients)) for revision in some]
    kv = await rig.direct.kv(prefix)
    assert all(trap.has_sprung for trap in traps)
    assert (len(set(revisions)), kv.version, kv.mod_revision) == (30, 30, max(revisions))

    (their_lease,) = {slot.lease for slot in await rig.slots() if slot.key[:34] != min(ours)[:34]}
    assert await other.stop() == 0
    assert {slot.key[:34] for slot in await rig.slots()} == {min(ours)[:34]}
    assert await rig.direct.time_to_live(their_lease) == -1


async def test_without_the_flag_no_key_is_written_and_no_request_changed(
    make_relay, make_proxy, connect, rig, prefix
):
    await rig.tidy()
    first, leases = await rig.cluster.revision(), await rig.direct.call("Lease/LeaseLeases")
    relay, frames = await make_relay(rig.cluster), []
    relay.count(lambda frame: prefix.encode() in frame and frames.append(frame[5:]))
    client = await connect(await make_proxy(relay, "--receipt-prefix=/unused/"))
    assert await rig.direct.call("Lease/LeaseLeases") == leases

    sent = {
        "KV/Put": put_op(prefix, "a", prev_kv=True).put,
        "KV/Txn": pb.TxnRequest(
            compare=[compare_mod(prefix, 0)], failure=[get_op(prefix)], success=[put_op(prefix)]
        ),
        "KV/DeleteRange": delete_op(prefix).delete,
    }
    for method, request in sent.items():
        await client.call(method, request)
    assert frames == [request.SerializeToString() for request in sent.values()]
    assert await rig.cluster.revision() == first + 2


async def test_slots_are_bounded_and_writes_beyond_them_still_succeed(own_rig):
    rig = await own_rig("--max-held-calls=20", max_slots=3)
    async with rig.counting():
        await asyncio.gather(*(rig.client.put("queued") for _ in range(20)))

    # Three take the slots and twenty wait for one. The rest go without.
    async with rig.counting(no_slot=7):
        trap = rig.relay.delay_request(WRITE, cut=False)
        calls = asyncio.gather(*(rig.client.put("crowded") for _ in range(30)))

        async def all_arrived():
            return (await counts(rig.proxy))["no_slot"] == 7

        await eventually(all_arrived)
        await trap.release()
        await calls
    assert (await rig.direct.kv("crowded")).version == 30
    assert len(await rig.slots()) == 3

    # A full hold queue refuses new calls. It must not cost a write its settle.
    trap = rig.relay.lose_reply(WRITE, cut=False)
    first = asyncio.create_task(rig.client.put("settled"))
    await trap.sprung()  # From here on no reply passes, so no slot comes back.
    calls = asyncio.gather(first, *(rig.client.put("settled") for _ in range(22)))

    await reaches(rig.proxy, "held_calls", 20)
    shed = await rig.proxy.metric("shed_total")
    rig.relay.cut()
    await exceeds(rig.proxy, "shed_total", shed + 2)
    rig.relay.heal()
    await calls
    assert (await rig.direct.kv("settled")).version == 23


async def test_lease_lasts_while_renewed_and_its_expiry_gives_no_wrong_answer(own_rig):
    rig = await own_rig(**SHORT_LEASE)
    slots = await rig.tidy()
    clock = await rig.direct.grant(3)

    async def outlived():
        return await rig.direct.time_to_live(clock) == -1

    async def expired():
        return not await rig.slots()

    await eventually(outlived)
    assert await rig.slots() == slots

    async with rig.stranded(rig.client.put("a")) as call:
        rig.relay.blackhole()  # Or the proxy would dial again, and go on renewing.
        await eventually(expired)
    rig.relay.heal()
    await assert_unknown(call)
    assert (await rig.direct.kv("a")).version == 1
    async with rig.counting(applied=1):
        await rig.client.put("b")
        async with rig.stranded(rig.client.put("b")) as call:
            pass
        assert (await call).header.revision == (await rig.direct.kv("b")).mod_revision


async def test_killed_proxy_s_slots_expire_and_take_its_late_write_with_them(own_rig):
    rig = await own_rig(**SHORT_LEASE)
    old = {slot.key for slot in await rig.tidy()}
    late, settle = rig.relay.delay_request(WRITE), rig.relay.delay_request(SETTLE, cut=False)
    call = asyncio.create_task(rig.client.put("key", "old"))
    await settle.sprung()
    await rig.proxy.restart(kill=True)
    assert (await asyncio.gather(call, return_exceptions=True))[0].code() is grpc.StatusCode.UNAVAILABLE
    await rig.client.call("KV/Put", put_op("key", "new").put, wait_for_ready=True)

    async def expired():
        return old.isdisjoint(slot.key for slot in await rig.slots())

    await eventually(expired)
    await late.release()
    kv = await rig.direct.kv("key")
    assert (kv.value, kv.version) == (b"new", 1)


async def test_slots_that_a_burst_needed_are_deleted_afterwards(own_rig):
    rig = await own_rig(slot_shrink=1.5, slot_renewal=0.2)
    at_rest = len(await rig.tidy())

    async def grew():
        await asyncio.gather(*(rig.client.put(f"burst/{n}") for n in range(400)))
        return len(await rig.slots()) > 2 * at_rest

    async def shrank():
        return len(await rig.slots()) == at_rest

    await eventually(grew)
    await eventually(shrank)
    async with rig.counting():
        await rig.client.put("after")


async def test_slot_is_not_reused_after_an_error_from_applying_its_write(rig, prefix):
    """One member may have refused the Txn while the others applied it."""
    frames = []
    rig.relay.count(lambda frame: prefix.encode() in frame and not frames.append(frame))
    await rig.tidy()
    assert await refusal(rig.client.put(prefix, lease=404)) == "etcdserver: requested lease not found"
    slot = pb.TxnRequest.FromString(frames[0][5:]).compare[-1].key

    async def slot_is_gone():
        return await rig.direct.kv(slot) is None

    await eventually(slot_is_gone)
