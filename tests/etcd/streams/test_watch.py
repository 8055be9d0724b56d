"""What a watch stream says, before a real member whose connection breaks."""

import asyncio
import contextlib

import grpc
import pytest

from etcd_retry_proxy._wire import etcd_pb2 as pb
from tests.support import eventually, put_op, reaches

PROGRESS_REQUEST = b"\0\0\0\0\2" + pb.WatchRequest(progress={}).SerializeToString()


def create(key, **fields):
    return pb.WatchRequest(create={"key": key.encode(), **fields})


def cancel(watch_id):
    return pb.WatchRequest(cancel={"watch_id": watch_id})


async def put(etcd, key, value=b""):
    return (await etcd.put(key, value)).header.revision


async def progress(stream):
    """Ask once. A direct stream would drop a request that comes while a watch is catching up."""
    await stream.request_progress()
    reply = await stream.receive()
    assert reply == pb.WatchResponse(header=reply.header, watch_id=-1)
    return reply.header.revision


async def test_replies_equal_a_direct_streams_with_a_failover_before_each(rig, client, direct, prefix):
    gone = await put(direct, prefix + "a", "1")
    await direct.compact(await put(direct, prefix + "quiet"))
    start = await put(direct, prefix + "a", "2")
    await direct.delete(prefix + "a")
    script = [
        # (requests, how many replies they draw)
        ([create(prefix), create(prefix, watch_id=2)], 2),
        ([create(prefix, watch_id=2), create("b", range_end=b"a", watch_id=2)], 2),
        ([create(prefix), create(prefix), cancel(99), cancel(2), create(prefix, watch_id=2)], 4),
        ([create(prefix + "a", start_revision=start, prev_kv=True, filters=[0])], 2),
        ([create(prefix + "a", start_revision=gone, watch_id=5)], 2),
        ([create(prefix, watch_id=5), create(prefix), cancel(5), cancel(5), cancel(0)], 4),
        ([create(prefix, watch_id=5)], 1),
    ]
    ours, theirs = client.watch(), direct.watch()
    for step, (requests, count) in enumerate(script):
        if step:
            await rig.failover()
        replies = {}
        for stream in (ours, theirs):
            for request in requests:
                await stream.send(request)
            replies[stream] = [await stream.receive() for _ in range(count)]
        assert replies[ours] == replies[theirs], requests

    # Closing the sending side does not end a watch stream.
    await ours.half_close()
    await rig.failover()
    await direct.put(prefix)
    for stream in (ours, theirs):
        replies[stream] = sorted([await stream.receive() for _ in range(5)], key=lambda r: r.watch_id)
    assert [(r.watch_id, r.events) for r in replies[ours]] == [
        (r.watch_id, r.events) for r in replies[theirs]
    ]


@pytest.mark.parametrize("fault", ["drop_request", "lose_reply"])
async def test_a_create_or_cancel_that_races_a_failover_gets_one_reply(rig, client, direct, prefix, fault):
    stream = client.watch()
    await stream.create(prefix + "stays")
    trap = getattr(rig.relay, fault)(f"{prefix}races".encode())
    created = await stream.create(prefix + "races", watch_id=7)
    assert (created.watch_id, created.created, created.canceled, trap.has_sprung) == (7, True, False, True)

    trap = getattr(rig.relay, fault)(b"\0\0\0\0\4" + cancel(1).SerializeToString())
    await stream.cancel_watch(7)
    cancelled = await stream.receive()
    assert (cancelled.watch_id, cancelled.created, cancelled.canceled) == (7, False, True)
    assert trap.has_sprung

    await direct.put(prefix + "races")
    events = await stream.events_until(await put(direct, prefix + "stays"))
    assert [event.kv.key.decode() for event in events] == [prefix + "stays"]


async def test_fragments_arrive_as_on_a_direct_stream(rig, client, direct, prefix):
    for name in "abcde":
        await direct.put(prefix + name, name * 900_000)
    ours, theirs = client.watch(), direct.watch()
    await ours.create(prefix, prefix=True, prev_kv=True, fragment=True, watch_id=3)
    await theirs.create(prefix, prefix=True, prev_kv=True, fragment=True, watch_id=3)
    await rig.failover()
    # Until the resumed watch has caught up, etcd cuts its fragments elsewhere.
    caught_up = await put(direct, prefix + "f")
    assert await ours.events_until(caught_up) == await theirs.events_until(caught_up)
    await direct.delete(prefix, prefix=True)
    parts = 0
    while True:
        reply = await ours.receive()
        assert reply.SerializeToString() == (await theirs.receive()).SerializeToString()
        parts += 1
        if not reply.fragment:
            break
    assert parts > 1

    # The next resume fetches all those fragments again, and must drop them.
    await rig.failover()
    assert len(await ours.events_until(await put(direct, prefix + "last"))) == 1


async def test_progress_goes_on_after_a_failover_on_an_idle_cluster(rig, client, direct, prefix):
    manual, periodic = client.watch(), client.watch()
    await manual.create(prefix)
    await periodic.create(prefix, progress_notify=True, watch_id=9)
    revision = await put(direct, prefix)
    await manual.events_until(revision)
    await periodic.events_until(revision)

    rig.relay.cut()
    with contextlib.suppress(TimeoutError):
        while await periodic.receive(timeout=0.5):  # What was on its way.
            pass
    await manual.request_progress()
    with pytest.raises(TimeoutError):
        await manual.receive(timeout=0.2)
    rig.relay.heal()
    assert (await manual.receive()).header.revision == await progress(manual) == revision
    reply = await periodic.receive()
    assert (reply.watch_id, reply.header.revision, len(reply.events)) == (9, revision, 0)


async def test_a_quiet_watch_survives_a_compaction_and_a_failover(rig, client, direct, prefix, old_etcd):
    stream = client.watch()
    await stream.create(prefix + "quiet")
    await stream.create(prefix + "barrier")
    for _ in range(3):
        revision = await put(direct, prefix + "elsewhere")
    asked = rig.relay.count(PROGRESS_REQUEST)
    if not old_etcd:
        await eventually(lambda: asked.hits)
    # This event queues behind the reply to the proxy's request, which the client must not see.
    await direct.put(prefix + "barrier")
    assert (await stream.receive()).events
    await direct.compact(revision)
    await rig.failover()
    await direct.put(prefix + "quiet")
    reply = await stream.receive()
    # An old release's progress can run ahead of events, so there the only honest answer is "compacted".
    assert (reply.watch_id, reply.compact_revision, len(reply.events)) == (
        (0, revision, 0) if old_etcd else (0, 0, 1)
    )


async def test_a_real_loss_to_compaction_arrives_as_etcd_sends_it(rig, client, direct, prefix):
    ours = client.watch()
    seen = (await ours.create(prefix, watch_id=4)).header.revision
    rig.relay.cut()
    await direct.put(prefix)
    await direct.compact(revision := await put(direct, prefix))
    rig.relay.heal()
    theirs = direct.watch()
    await theirs.create(prefix, watch_id=4, start_revision=seen + 1)
    reply = await ours.receive()
    assert reply == await theirs.receive()
    assert (reply.canceled, reply.compact_revision) == (True, revision)

    # The dead watcher does not hold up the stream's progress.
    await ours.create(prefix)
    assert await progress(ours) == revision


async def test_a_compaction_just_past_the_last_event_loses_nothing(rig, client, direct, prefix, old_etcd):
    stream = client.watch()
    await stream.create(prefix)
    await stream.events_until(await put(direct, prefix))
    rig.relay.cut()
    revision = (await direct.delete(prefix)).header.revision
    await direct.compact(revision)
    rig.relay.heal()
    reply = await stream.receive()
    if old_etcd:  # It has dropped that very delete.
        assert (reply.canceled, reply.compact_revision) == (True, revision)
    else:
        assert [(e.type, e.kv.mod_revision) for e in reply.events] == [(pb.Event.DELETE, revision)]


async def test_a_catch_up_of_several_batches_survives_a_failover_midway(rig, connect, direct, prefix):
    """etcd sends 1,000 revisions at a time, under a header that is far ahead of them."""
    first = await put(direct, prefix)
    last = first + 2100
    for _ in range(21):
        await asyncio.gather(*(direct.put(prefix, bytes(500)) for _ in range(100)))
    # The second batch does not fit this client's window, so the proxy cannot get to the third.
    stream = (await connect(rig.proxy, options={"grpc.http2.bdp_probe": 0})).watch()
    await stream.create(prefix, start_revision=first)
    batch = await stream.receive()
    resumes = []
    rig.relay.count(lambda frame: prefix.encode() in frame and resumes.append(frame[5:]))
    rig.relay.cut()
    await reaches(rig.proxy, "usable_members", 0)
    rig.relay.heal()
    assert batch.events[-1].kv.mod_revision < batch.header.revision == last
    events = [*batch.events, *await stream.events_until(last)]
    assert [event.kv.mod_revision for event in events] == list(range(first, last + 1))
    assert first < pb.WatchRequest.FromString(resumes[0]).create.start_revision < last


async def test_an_expired_token_ends_the_stream_and_never_leaves_it_silent(
    make_cluster, make_relay, make_proxy, connect, old_etcd
):
    cluster = await make_cluster(1, flags=["--auth-token-ttl=2"])
    relay = await make_relay(cluster)
    client = await connect(await make_proxy(relay))
    direct = await connect(cluster.members[0])
    lease = await direct.grant(60)
    await direct.enable_auth(cluster)
    await client.login("root", "root-password")
    stream, renewals = client.watch(), client.keepalive()
    await stream.create("key")
    assert await renewals.renew(lease) == 60

    async def refused():
        await asyncio.sleep(3.2)  # Each use starts the token's time again.
        return (await stream.create("other")).canceled

    await eventually(refused)
    await direct.login("root", "root-password")
    revision = await put(direct, "key")
    await stream.events_until(revision)

    relay.reset()
    with pytest.raises(grpc.aio.AioRpcError) as ended:
        await stream.receive()
    assert ended.value.code() == grpc.StatusCode.UNAVAILABLE
    if old_etcd:  # It does not check a renewal's token.
        assert await renewals.renew(lease) == 60
    else:
        with pytest.raises(grpc.aio.AioRpcError) as ended:
            await renewals.renew(lease)
        assert ended.value.code() == grpc.StatusCode.UNAVAILABLE

    # What clientv3 does on that code.
    await client.login("root", "root-password")
    stream = client.watch()
    await stream.create("key", start_revision=revision + 1)
    assert len(await stream.events_until(await put(client, "key"))) == 1


async def test_an_unreadable_request_ends_only_its_own_stream(client, direct, prefix):
    good, bad = client.watch(), client.watch()
    await good.create(prefix)
    await bad.send(b"\x0a\xff")
    with pytest.raises(grpc.aio.AioRpcError) as ended:
        await bad.receive()
    assert ended.value.code() == grpc.StatusCode.INTERNAL
    assert await good.events_until(await put(direct, prefix))


@pytest.mark.parametrize("fragment", [False, True])
async def test_a_catch_up_comes_in_the_messages_of_a_watch_that_kept_up(
    rig, connect, direct, prefix, fragment
):
    client = await connect(rig.proxy, options={"grpc.max_receive_message_length": 4 << 20})
    resumed, live = client.watch(), direct.watch()
    for stream in (resumed, live):
        await stream.create(prefix, prefix=True, fragment=fragment)
    rig.relay.cut()
    expected = []
    for keys in ("a", "b", "cd", "e", "fgh", "i"):
        await direct.txn([], [put_op(prefix + key, bytes(1_000_000 // len(keys))) for key in keys])
        expected.append(await live.receive())
    rig.relay.heal()
    for whole in expected:
        parts = [await resumed.receive()]
        while parts[-1].fragment:
            parts.append(await resumed.receive())
        assert [part.header for part in parts] == [whole.header] * len(parts)
        assert [event for part in parts for event in part.events] == list(whole.events)
