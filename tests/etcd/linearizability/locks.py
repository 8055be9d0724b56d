"""One lock under contention, judged by etcd's own log of its keys.

Every winner notes two revisions between which it believed that it held the lock. In the log, its key must
stand first in line throughout. That rules out a second holder, and a waiter who was passed over.
"""

import asyncio
import contextlib
import random
import secrets
from collections import Counter
from typing import NamedTuple

from grpc import StatusCode
from grpc.aio import AioRpcError

from etcd_retry_proxy._wire import etcd_pb2 as pb
from tests.etcd.locks.contenders import CAMPAIGN, LOCK, observe
from tests.support import Etcd
from tools import toolchain

_LAST_TURNS_SECONDS = 60
_RECEIPTED = "Lock with receipts"
_KEY_WAS_LOST = ("mutex: session is expired", "election: not leader")


class Hold(NamedTuple):
    who: str
    key: bytes
    first: int
    last: int


def wrong_holds(holds, events):
    """`events` are all the changes under the lock's name."""
    lives = []  # Of each key: its name, and the revisions that made and deleted it.
    for event in events:
        if event.type == pb.Event.DELETE:
            next(life for life in reversed(lives) if life[0] == event.kv.key)[2] = event.kv.mod_revision
        elif event.kv.version == 1:
            lives.append([event.kv.key, event.kv.mod_revision, float("inf")])
    wrong = []
    for hold in holds:
        key, _, deleted = next((life for life in lives if life[1] <= hold.first < life[2]), (None, 0, 0))
        if key != hold.key:
            wrong.append(f"{hold} won while {key} stood first")
        elif deleted <= hold.last:
            wrong.append(f"{hold} lost its key at revision {deleted}")
    return wrong


class Contest:
    """Use `async with` around the faults. `lasting` is a proxy with `--exactly-once` that is never killed."""

    def __init__(self, cluster, proxies, lasting):
        self._cluster, self._proxies, self._lasting = cluster, proxies, lasting
        self._name = f"/{secrets.token_hex(4)}/0"  # The relays' traps match this.
        self._holds, self._over = [], False
        self.violations = []
        self.counts = Counter()

    async def __aenter__(self):
        stack = self._stack = contextlib.AsyncExitStack()
        self._members = [await stack.enter_async_context(Etcd(url)) for url in self._cluster.urls]
        clients = {proxy: await stack.enter_async_context(Etcd(proxy.url)) for proxy in self._proxies}
        self._start = await self._revision()
        self._mutex = await asyncio.create_subprocess_exec(
            *(toolchain.path("take-turns"), "-endpoints", self._cluster.endpoints, self._name),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
        )
        lasting, anywhere = [clients[self._lasting]], list(clients.values())
        turns = {
            _RECEIPTED: self._with_one_lease(_RECEIPTED, lasting, LOCK),
            "Lock through any proxy": self._with_one_lease("Lock through any proxy", anywhere, LOCK),
            "Campaign through any proxy": self._with_one_lease(
                "Campaign through any proxy", anywhere, CAMPAIGN
            ),
            "direct Lock": self._directly(),
            "Mutex": self._read_mutex(),
        }
        self._contenders = [asyncio.create_task(turn, name=who) for who, turn in turns.items()]
        self._observer = asyncio.create_task(self._observe(lasting[0]))
        return self

    async def __aexit__(self, failed, *_):
        try:
            if not failed:
                await self._judge()
        finally:
            for task in (*self._contenders, self._observer):
                task.cancel()
            await asyncio.gather(*self._contenders, self._observer, return_exceptions=True)
            if self._mutex.returncode is None:
                self._mutex.kill()
            await self._mutex.wait()
            await self._stack.aclose()

    async def _judge(self):
        """With the faults over, everybody must get one more turn."""
        self._over = True
        self._mutex.stdin.close()
        done, waiting = await asyncio.wait(self._contenders, timeout=_LAST_TURNS_SECONDS)
        self.violations += [f"{task.get_name()} never got the lock" for task in waiting]
        self.violations += [f"{task.get_name()}: {task.exception()!r}" for task in done if task.exception()]
        if self._observer.done():
            self.violations.append(f"the Observe ended: {self._observer.exception()!r}")
        member = self._members[0]
        end = (await member.put(f"{self._name}/end")).header.revision
        await member.delete(f"{self._name}/end")
        log = member.watch()
        await log.create(f"{self._name}/", prefix=True, start_revision=self._start)
        self.violations += wrong_holds(self._holds, await log.events_until(end))
        self.counts.update(f"{hold.who}: won" for hold in self._holds)

    async def _with_one_lease(self, who, clients, method):
        """It gives up on many calls, and asks again with the same key, perhaps through another proxy."""
        lease = await self._persist(lambda member: member.grant(3600, timeout=1))
        key = f"{self._name}/{lease:x}".encode()
        while True:
            last = self._over
            patience = None if last else random.choice([0.02, 0.1, 0.5, 3, 30])
            if await self._turn(who, random.choice(clients), method, lease, patience):
                unlock = pb.UnlockRequest(key=key)
                await self._persist(lambda it: it.call("/v3lockpb.Lock/Unlock", unlock), clients)  # noqa: B023
                if last:
                    return await self._revoke(lease)
            await asyncio.sleep(random.uniform(0, 0.1))

    async def _directly(self):
        """A member may delete a caller's key at any later time, so each call needs a lease of its own."""
        while True:
            last, lease = self._over, await self._persist(lambda member: member.grant(3600, timeout=1))
            won = await self._turn("direct Lock", random.choice(self._members), LOCK, lease, 3)
            await self._revoke(lease)
            if won and last:
                return
            await asyncio.sleep(random.uniform(0, 0.1))

    async def _turn(self, who, client, method, lease, patience):
        request = pb.ContendRequest(name=self._name.encode(), lease=lease)
        try:
            reply = await client.call(method, request, pb.Reply, timeout=patience)
        except AioRpcError as error:
            gave_up = error.code() is StatusCode.DEADLINE_EXCEEDED
            self.counts[f"{who}: {'gave up' if gave_up else 'error'}"] += 1
            if not gave_up and who == _RECEIPTED:
                self.violations.append(f"{who} failed: {error.details()}")
            elif error.details() in _KEY_WAS_LOST:
                self.violations.append(f"{who} lost its place in line")
            return False
        # A Campaign's header tells when it joined.
        first = reply.header.revision if method == LOCK else await self._revision()
        await asyncio.sleep(random.choice([0, 0, 0.02, 0.02, 0.5]))
        self._holds.append(Hold(who, f"{self._name}/{lease:x}".encode(), first, await self._revision()))
        return True

    async def _read_mutex(self):
        async for line in self._mutex.stdout:
            key, first, last = line.split()
            self._holds.append(Hold("Mutex", key, int(first), int(last)))
        assert await self._mutex.wait() == 0

    async def _observe(self, client):
        stream, told = await observe(client, self._name), 0
        while True:
            kv = (await stream.receive(timeout=None)).kv
            assert (kv.create_revision, kv.mod_revision) > (told or (0, 0)), (
                "it went back, or repeated itself"
            )
            told = kv.create_revision, kv.mod_revision
            self.counts["Observe: told"] += 1

    async def _revision(self):
        return (await self._persist(lambda member: member.get("-", timeout=0.5))).header.revision

    async def _revoke(self, lease):
        async def revoke(member):
            try:
                await member.revoke(lease, timeout=1)
            except AioRpcError as error:
                if error.code() is not StatusCode.NOT_FOUND:
                    raise

        await self._persist(revoke)

    async def _persist(self, call, clients=None):
        while True:
            with contextlib.suppress(AioRpcError):
                return await call(random.choice(clients or self._members))
            await asyncio.sleep(0.05)
