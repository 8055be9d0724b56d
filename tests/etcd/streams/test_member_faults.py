"""Watches, a lease and a Go mutex go through one run of real faults, and each test examines what they saw.

Every fault strikes the member that carries the watches, after it was made leader and so carries the
renewals too. Nothing is healed until events and renewals flow again.
"""

import asyncio
import contextlib
import itertools
import time
from collections import defaultdict
from typing import NamedTuple

import grpc
import pytest

from etcd_retry_proxy._lab.process import Process
from tests.support import Etcd, delete_op, eventually, put_op
from tests.support.cluster import Cluster
from tests.support.proxy import Proxy
from tools import toolchain

# By the ID that each asks for. The first lets the stream choose.
WATCHES = {
    0: {"key": "/k/", "prefix": True, "prev_kv": True, "fragment": True},
    40: {"key": "/k/", "prefix": True, "filters": [0]},
    41: {"key": "/k/", "prefix": True, "filters": [1]},
    42: {"key": "/k/1", "prev_kv": True},
}
# Longer than the freeze: a leader that thaws to find a lease expired can revoke it before it steps down.
LEASE_SECONDS = 10
FREEZE_SECONDS = 5
STREAMS_DELAY_A_SHUTDOWN_SECONDS = 7


class Users:
    """Clients of the proxy that never reopen a stream."""

    def __init__(self, client):
        self.client = client
        self.replies, self.churned, self.ttls = [], [], []
        self.revision = 0
        self.writing = True

    async def open(self):
        self.watches = self.client.watch()
        for watch_id, fields in WATCHES.items():
            created = await self.watches.create(watch_id=watch_id, **fields)
            assert (created.watch_id, created.created, created.canceled) == (watch_id, True, False)
        self.first_revision = created.header.revision + 1
        self.lease = await self.client.grant(LEASE_SECONDS)
        work = (self._write(), self._read(), self._ask_progress(), self._churn(), self._renew())
        self.tasks = [asyncio.create_task(job) for job in work]

    async def flowing(self):
        """Wait for an event, a progress reply, a create and a renewal that are all later than now."""
        revision = (await self.client.get("/k/")).header.revision
        replies, churned, renewed = len(self.replies), len(self.churned), len(self.ttls)

        def all_moved():
            for task in self.tasks:
                if task.done():
                    raise RuntimeError("a client's stream ended") from task.exception()
            progress = any(reply.watch_id == -1 for reply in self.replies[replies:])
            moved = len(self.churned) > churned + 1 and len(self.ttls) > renewed + 1
            return self.revision > revision and progress and moved

        await eventually(all_moved)

    async def close(self):
        """Stop writing, and wait for a last event on every watch."""
        self.writing = False
        await self.tasks[0]
        await self.client.put("/k/0")
        last = await self.client.txn([], [delete_op("/k/0"), put_op("/k/1")])
        self.last_revision = last.header.revision
        await eventually(
            lambda: all(e and e[-1].kv.mod_revision == self.last_revision for e in map(self.events, WATCHES))
        )

    def events(self, watch_id):
        return [event for reply in self.replies if reply.watch_id == watch_id for event in reply.events]

    async def _write(self):
        for n in itertools.takewhile(lambda _: self.writing, itertools.count()):
            ops = [put_op(f"/k/{n % 5}", str(n)), put_op(f"/k/{(n + 1) % 5}"), delete_op(f"/k/{(n + 3) % 5}")]
            with contextlib.suppress(grpc.aio.AioRpcError):  # The replay tells whether it applied.
                await self.client.txn([], ops, timeout=0.5)
            await asyncio.sleep(0.02)

    async def _read(self):
        while reply := await self.watches.receive(None):
            self.replies.append(reply)
            if reply.events:
                self.revision = reply.events[-1].kv.mod_revision

    async def _ask_progress(self):
        while True:
            await self.watches.request_progress()
            await asyncio.sleep(0.1)

    async def _churn(self):
        stream = self.client.watch()
        while True:
            created = await stream.create("/quiet")
            await stream.cancel_watch(created.watch_id)
            self.churned.append((created, await stream.receive()))
            await asyncio.sleep(0.02)

    async def _renew(self):
        stream = self.client.keepalive(metadata=[("hasleader", "true")])
        while True:
            self.ttls.append(await stream.renew(self.lease))
            await asyncio.sleep(0.1)


class Run(NamedTuple):
    cluster: Cluster
    proxy: Proxy
    users: Users
    holder: Process
    rival: Process
    stop_seconds: list


async def strike_in_turn(cluster, users):
    """Returns how long each graceful shutdown took."""

    async def carrier():
        async def find():
            for member in cluster.members:
                if await member.metric("etcd_debugging_mvcc_watcher_total") >= len(WATCHES):
                    return member
            return None

        await cluster.wait_healthy()
        return await cluster.move_leader(await eventually(find))

    stop_seconds = []
    for member in cluster.members:
        await cluster.move_leader(member)
        await users.flowing()
        began = time.monotonic()
        await member.stop()
        stop_seconds.append(time.monotonic() - began)
        await users.flowing()
        member.start()
        await cluster.wait_healthy()

    member = await carrier()
    await member.kill()
    await users.flowing()
    member.start()

    # A new leader starts each lease's time afresh, so none is part spent when the freeze begins.
    await cluster.wait_healthy()
    await cluster.move_leader()
    member = await carrier()
    member.freeze()
    await asyncio.gather(users.flowing(), asyncio.sleep(FREEZE_SECONDS))
    member.thaw()
    await eventually(lambda: abandoned(member))

    member = await carrier()
    await cluster.partition(member)
    await cluster.leader()
    await users.flowing()
    await cluster.heal()
    await eventually(lambda: abandoned(member))

    member = await carrier()
    await cluster.remove(member)
    await member.process.wait()
    await users.flowing()
    return stop_seconds


async def abandoned(member):
    return await member.metric("etcd_debugging_mvcc_watcher_total") == 0


@pytest.fixture(scope="module")
async def run():
    async with contextlib.AsyncExitStack() as stack:
        cluster = await stack.enter_async_context(Cluster(toolchain.path("etcd"), partitionable=True))
        proxy = await stack.enter_async_context(Proxy(cluster.endpoints))

        async def contend(name, word):
            command = [toolchain.path("hold-mutex"), "-endpoints", proxy.url, "-ttl", "10", "/lock"]
            process = Process(command, proxy.folder / name)
            stack.push_async_callback(process.kill)
            await eventually(lambda: word in process.output())
            return process

        holder, rival = await contend("holder", "locked"), await contend("rival", "waiting")
        users = Users(await stack.enter_async_context(Etcd(proxy.url)))
        await users.open()
        for task in users.tasks:
            stack.callback(task.cancel)
        try:
            stop_seconds = await strike_in_turn(cluster, users)
            await users.close()
        except Exception as error:
            error.add_note(proxy.process.output(40))
            raise
        yield Run(cluster, proxy, users, holder, rival, stop_seconds)


async def test_events_equal_a_direct_replay(run, connect):
    direct, users = await connect(await run.cluster.leader()), run.users
    for watch_id, fields in WATCHES.items():
        replay = direct.watch()
        await replay.create(start_revision=users.first_revision, **fields)
        assert users.events(watch_id) == await replay.events_until(users.last_revision)
    assert not any(reply.created or reply.canceled for reply in users.replies)
    # At least one shutdown and each of the other four faults moved both of our watch streams.
    assert await run.proxy.metric("stream_resumes_total", method="Watch/Watch") >= 5 * 2


async def test_no_revision_is_split_and_progress_neither_overtakes_nor_goes_back(run, old_etcd):
    through, promised = defaultdict(int), 0
    for reply in run.users.replies:
        if reply.watch_id == -1:
            assert reply.header.revision >= max(promised, *through.values(), 0)
            promised = reply.header.revision
        else:
            # An old release answers a progress request at once, whatever it has yet to send.
            assert reply.events[0].kv.mod_revision > max(through[reply.watch_id], 0 if old_etcd else promised)
            through[reply.watch_id] = reply.events[-1].kv.mod_revision
    assert promised > run.users.first_revision


async def test_each_create_and_cancel_gets_one_reply_and_the_next_id(run):
    churned = run.users.churned
    assert [[(r.watch_id, r.created, r.canceled) for r in pair] for pair in churned] == [
        [(n, True, False), (n, False, True)] for n in range(len(churned))
    ]


async def test_the_keepalive_stream_stays_open_and_its_lease_lives(run):
    assert set(run.users.ttls) == {LEASE_SECONDS}
    assert await run.users.client.time_to_live(run.users.lease) > 0
    assert await run.proxy.metric("stream_resumes_total", method="Lease/LeaseKeepAlive") >= 7


async def test_streams_leave_a_member_that_is_shutting_down(run):
    assert max(run.stop_seconds) < STREAMS_DELAY_A_SHUTDOWN_SECONDS


async def test_a_go_mutex_is_held_throughout_and_passes_on_when_its_holder_dies(run):
    assert (run.holder.running, run.rival.running) == (True, True), run.holder.output() + run.rival.output()
    assert "locked" not in run.rival.output()
    contenders = await run.users.client.get("/lock/", prefix=True, sort_target=2, sort_order=1)
    leases = [int(process.output().split()[1]) for process in (run.holder, run.rival)]
    assert [kv.lease for kv in contenders.kvs] == leases
    await run.holder.kill()
    await eventually(lambda: "locked" in run.rival.output())
    assert await run.users.client.time_to_live(leases[0]) == -1
