"""Requests that are lost, or that reach etcd after the client has moved on."""

import asyncio

import pytest

from etcd_retry_proxy._wire import etcd_pb2 as pb
from tests.etcd.locks.contenders import Contender, line
from tests.support import delete_op, eventually


def put_of(contender):
    return pb.PutRequest(key=contender.key, lease=contender.lease).SerializeToString()


def delete_of(contender):
    # With the op's tag and size, which a read of the key lacks.
    return delete_op(contender.key).SerializeToString()


@pytest.fixture
async def direct(shared_cluster, connect):
    return await connect(await shared_cluster.leader())


@pytest.fixture
async def relay(shared_cluster, make_relay):
    return await make_relay(shared_cluster)


async def test_a_withdrawal_that_comes_late_misses_a_key_that_has_won_through_another_proxy(
    shared_cluster, relay, make_proxy, connect, direct, prefix
):
    one, other = await asyncio.gather(make_proxy(relay), make_proxy(shared_cluster))
    a, b = await Contender.on(direct, prefix), await Contender.on(await connect(one), prefix)
    await a.acquire()
    first_call = await b.queue_up(direct)
    place = (await direct.kv(b.key)).create_revision

    late = relay.delay_request(delete_of(b), cut=False)
    first_call.cancel()
    await late.sprung()
    second_call = await b.through(await connect(other)).queue_up(direct)
    await a.release()
    await asyncio.wait_for(second_call, 20)
    await late.release()

    assert (await direct.kv(b.key)).create_revision == place


async def test_an_unlock_that_comes_late_misses_the_next_lock_of_the_same_lease(
    relay, make_proxy, connect, direct, prefix
):
    a = await Contender.on(await connect(await make_proxy(relay)), prefix)
    await a.acquire()
    late = relay.delay_request(delete_of(a))
    await a.release()
    assert await line(direct, prefix) == []
    await a.acquire()

    await late.release()

    assert await line(direct, prefix) == [a.key]


@pytest.mark.parametrize("flags", [(), ("--exactly-once",)])
async def test_a_lock_whose_write_loses_its_reply_still_wins(
    relay, make_proxy, connect, direct, prefix, flags
):
    a = await Contender.on(await connect(await make_proxy(relay, *flags)), prefix)
    trap = relay.lose_reply(put_of(a))
    await a.acquire(timeout=20)
    assert trap.has_sprung
    assert await line(direct, prefix) == [a.key]


async def test_a_caller_that_leaves_while_its_write_is_under_way_does_not_stay_in_line(
    relay, make_proxy, connect, direct, prefix
):
    proxy = await make_proxy(relay)
    await (await Contender.on(direct, prefix)).acquire()
    a = await Contender.on(await connect(proxy), prefix)
    changes = direct.watch()
    await changes.create(a.key)
    late = relay.delay_request(put_of(a), cut=False)
    call = asyncio.create_task(a.acquire())
    await late.sprung()
    call.cancel()
    await eventually(lambda: proxy.metric("calls_total", method="Lock/Lock"))

    await late.release()

    events = await changes.events_until(0)
    events += await changes.events_until(0) if len(events) == 1 else []
    assert [event.type for event in events] == [pb.Event.PUT, pb.Event.DELETE]


async def test_a_proxy_that_stops_takes_its_waiters_out_of_the_line_and_leaves_the_holder(
    shared_cluster, make_proxy, connect, direct, prefix
):
    proxy = await make_proxy(shared_cluster, "--drain-timeout=60s")
    client = await connect(proxy)
    a, b = await Contender.on(client, prefix), await Contender.on(client, prefix)
    await a.acquire()
    waiting = await b.queue_up(direct)

    assert await asyncio.wait_for(proxy.stop(), 20) == 0

    (error,) = await asyncio.gather(waiting, return_exceptions=True)
    assert error.code().name == "UNAVAILABLE"
    assert await line(direct, prefix) == [a.key]


async def test_a_waiter_outlasts_a_connection_that_dies_in_silence(
    relay, make_proxy, connect, direct, prefix
):
    a, b = (
        await Contender.on(direct, prefix),
        await Contender.on(await connect(await make_proxy(relay)), prefix),
    )
    await a.acquire()
    watch = relay.silence_on(pb.WatchCreateRequest(key=a.key).SerializeToString())
    waiting = await b.queue_up(direct)
    await watch.sprung()
    await a.release()
    await asyncio.wait_for(waiting, 20)
    assert await line(direct, prefix) == [b.key]
