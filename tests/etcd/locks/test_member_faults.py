"""A member that freezes takes no lock from its holder, keeps none from a waiter, and ends no Observe."""

import asyncio

import grpc

from tests.etcd.locks.contenders import CAMPAIGN, LOCK, Contender, line, observe
from tests.support import eventually, reaches


async def keep_asking(contender, seconds):
    while True:
        try:
            return await contender.acquire(timeout=seconds)
        except grpc.aio.AioRpcError as error:
            assert error.code() is grpc.StatusCode.DEADLINE_EXCEEDED  # noqa: PT017


async def test_a_member_that_thaws_takes_no_lock_from_a_caller_who_asked_again(
    make_cluster, make_proxy, connect
):
    cluster = await make_cluster()
    old_leader, (heir, _) = await cluster.leader(), await cluster.followers()
    proxy = await make_proxy([old_leader.url, *(m.url for m in await cluster.followers())])
    client, direct = await connect(proxy), await connect(heir)
    a, b, c = [await Contender.on(each, "lock") for each in (direct, client, direct)]
    await a.acquire()
    b_wins = await b.queue_up(direct, keep_asking(b, 3))
    await reaches(old_leader, "etcd_debugging_mvcc_watcher_total", 1)

    await cluster.move_leader(heir)
    old_leader.freeze()
    await a.release()
    await asyncio.wait_for(b_wins, 30)
    c_wins = await c.queue_up(direct)
    old_leader.thaw()

    # By now the member has dealt with all that waited for it.
    await reaches(old_leader, "etcd_debugging_mvcc_watcher_total", 0)
    thawed = await connect(old_leader)
    await eventually(lambda: thawed.put("key", timeout=2), ignoring=[grpc.aio.AioRpcError])
    assert await line(direct, "lock") == [b.key, c.key]
    assert not c_wins.done()
    await b.release()
    await asyncio.wait_for(c_wins, 20)


async def test_waiters_win_and_observers_go_on_though_their_member_never_thaws(
    make_cluster, make_proxy, connect
):
    cluster = await make_cluster()
    leader, followers = await cluster.leader(), await cluster.followers()
    proxy = await make_proxy([member.url for member in (leader, *followers)])
    client, direct = await connect(proxy), await connect(followers[0])
    holders = [await Contender.on(direct, name, method) for name, method in (("l", LOCK), ("e", CAMPAIGN))]
    waiters = [await Contender.on(client, holder.name, holder.method) for holder in holders]
    for holder in holders:
        await holder.acquire()
    wins = [await waiter.queue_up(direct) for waiter in waiters]
    observer = await observe(client, "e")
    assert (await observer.receive()).kv.key == holders[1].key
    await reaches(leader, "etcd_debugging_mvcc_watcher_total", 3)

    leader.freeze()
    await eventually(lambda: direct.put("key", timeout=1), ignoring=[grpc.aio.AioRpcError])
    await direct.put(holders[1].key, "proclaimed", ignore_lease=True)
    assert (await observer.receive()).kv.value == b"proclaimed"
    assert not any(win.done() for win in wins)
    for holder in holders:
        await holder.release()

    await asyncio.wait_for(asyncio.gather(*wins), 20)
    assert (await observer.receive()).kv.key == waiters[1].key
