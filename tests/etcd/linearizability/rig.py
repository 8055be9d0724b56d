"""Proxies of both modes, each behind a relay of its own, and one round of mixed faults on them."""

import asyncio
import contextlib
import random
import re
from collections import Counter

from tests.etcd.linearizability.history import recording
from tests.support import eventually
from tests.support.proxy import Proxy
from tests.support.relay import Relay
from tests.support.tuned import tuned

MODES = {"default": (), "exactly-once": ("--exactly-once",)}
_PUT = re.compile(rb"(plain|guarded)-\d+-\d+")
"""The values that the Go clients write."""

_ANY_CALL = re.compile(rb"/[0-9a-f]{8}/\d")
_PATIENCE_SECONDS = 60
# Every member relapses here, so the proxies would soon avoid each for minutes, and stop moving between them.
_SHORT_PENALTIES = tuned(longest_penalty=5)


class Rig:
    """In each mode, one proxy is `steady` and one is killed in every round."""

    def __init__(self, cluster, *, gray_faults=3):
        """A round has `gray_faults` of the members' gray faults, which need slowable disks."""
        self.cluster = cluster
        self._gray_faults = gray_faults
        self.steady, self.mortal = {}, {}
        self.faults = Counter()
        """How many of each have happened."""
        self._relays = {}
        self._stack = contextlib.AsyncExitStack()

    @property
    def proxies(self):
        return list(self._relays)

    async def __aenter__(self):
        async with contextlib.AsyncExitStack() as stack:
            for group in (self.steady, self.mortal):
                for mode, flags in MODES.items():
                    relay = await stack.enter_async_context(Relay(self.cluster.urls))
                    group[mode] = await stack.enter_async_context(
                        Proxy(relay.endpoints, *flags, program=_SHORT_PENALTIES)
                    )
                    self._relays[group[mode]] = relay
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_):
        await self._stack.aclose()

    async def round(self, file):
        """Record a history in `file` while each cluster fault strikes once, among those of the links."""
        over = asyncio.Event()
        async with recording(file, self.proxies, self.cluster), asyncio.TaskGroup() as group:
            for proxy, relay in self._relays.items():
                group.create_task(self._disturb(proxy, relay, over))
            faults = [*_CLUSTER_FAULTS, *random.sample(_GRAY_MEMBER_FAULTS, self._gray_faults)]
            for fault in random.sample(faults, len(faults)):
                await asyncio.sleep(random.uniform(0.5, 1))
                await fault(self.cluster, await self.cluster.leader())
                await self.cluster.wait_healthy()
                self.faults[fault.__name__] += 1
            over.set()
        for relay in self._relays.values():
            relay.forget_traps()

    async def _disturb(self, proxy, relay, over):
        """Every fault of the link at least once, and then more until the round is over."""
        due = [*_LINK_FAULTS, kill_proxy] if proxy in self.mortal.values() else [*_LINK_FAULTS]
        random.shuffle(due)
        await lose_write(proxy, relay)
        self.faults[lose_write.__name__] += 1
        while due or not over.is_set():
            await asyncio.sleep(random.uniform(0.2, 0.8))
            fault = due.pop() if due else random.choice(_LINK_FAULTS)
            await fault(proxy, relay)
            self.faults[fault.__name__] += 1


async def move_leader(cluster, leader):
    await cluster.move_leader()


async def kill_leader(cluster, leader):
    await leader.kill()
    await cluster.leader()
    leader.start()


async def restart_member(cluster, leader):
    await random.choice([leader, *cluster.members]).restart()


async def freeze_leader(cluster, leader):
    leader.freeze()
    await _outlast_election(cluster)
    leader.thaw()


async def partition_leader(cluster, leader):
    await cluster.partition(leader)
    await _outlast_election(cluster)
    await cluster.heal()


async def starve_member(cluster, leader):
    with random.choice(cluster.members).starved():
        await _maybe_until_noticed()


async def slow_follower_disk(cluster, leader):
    with (await cluster.followers())[0].slow_disk():
        await _maybe_until_noticed()


async def slow_leader_disk(cluster, leader):
    with leader.slow_disk():
        await _maybe_until_noticed()


async def _maybe_until_noticed():
    """A gray fault ends before or after the proxies have acted on it."""
    await asyncio.sleep(random.uniform(0.5, 4))


async def _outlast_election(cluster):
    """The old leader comes back before or after the proxies have sent its stuck writes again."""
    await cluster.leader()
    await asyncio.sleep(random.uniform(0, 1.5))


async def lose_reply(proxy, relay):
    while True:
        # No reply comes to a call that its client cancelled, so such a trap never springs.
        with contextlib.suppress(TimeoutError):
            return await relay.lose_reply(random.choice([_PUT, _ANY_CALL])).sprung(timeout=2)


async def lose_request(proxy, relay):
    await relay.drop_request(_ANY_CALL).sprung(_PATIENCE_SECONDS)


async def lose_write(proxy, relay):
    """Go on until the proxy has had a write in doubt. The other faults may all meet reads."""
    labels = {"resolution": "not_applied"} if "--exactly-once" in proxy.flags else {}
    before, trap = await proxy.metric("unknown_writes_total", **labels), relay.drop_request(_PUT)

    async def doubted():
        nonlocal trap
        if await proxy.metric("unknown_writes_total", **labels) > before:
            return True
        if trap.has_sprung:  # Its client may have given up before the proxy could settle it.
            trap = relay.drop_request(_PUT)
        return False

    await eventually(doubted, _PATIENCE_SECONDS, interval=1)


async def deliver_late(proxy, relay):
    trap = relay.delay_request(random.choice([_PUT, _ANY_CALL]), cut=random.random() < 0.75)
    await trap.sprung(_PATIENCE_SECONDS)
    await asyncio.sleep(random.uniform(0, 1))
    await _release(trap)


async def blackhole(proxy, relay):
    await relay.blackhole_on(_PUT).sprung(_PATIENCE_SECONDS)
    await asyncio.sleep(random.uniform(0, 1.5))
    relay.heal()


async def silence_connection(proxy, relay):
    await relay.silence_on(random.choice([_PUT, _ANY_CALL])).sprung(_PATIENCE_SECONDS)
    await _maybe_until_noticed()
    relay.heal()


async def drop_large(proxy, relay):
    # The clients' values are short, so it takes a low limit to stop writes and let probes pass.
    relay.drop_large(random.choice(relay.targets), over_bytes=120)
    await _maybe_until_noticed()
    relay.heal()


async def add_distance(proxy, relay):
    for target, seconds in zip(relay.targets, random.sample([0.001, 0.02, 0.04], 3), strict=True):
        relay.add_distance(seconds, target)
    await asyncio.sleep(random.uniform(0.5, 2))
    relay.heal()


async def kill_proxy(proxy, relay):
    """One of the dead proxy's writes reaches etcd after its successor has started."""
    trap = relay.delay_request(_PUT)
    await trap.sprung(_PATIENCE_SECONDS)
    await proxy.restart(kill=True)
    await _release(trap)


async def _release(trap):
    # The request is delivered at once. Its answer may never come, and nobody needs it.
    with contextlib.suppress(TimeoutError):
        await trap.release(timeout=0.5)


_CLUSTER_FAULTS = (move_leader, kill_leader, restart_member, freeze_leader, partition_leader)
_GRAY_MEMBER_FAULTS = (starve_member, slow_follower_disk, slow_leader_disk)
_LINK_FAULTS = (
    lose_reply,
    lose_request,
    deliver_late,
    blackhole,
    silence_connection,
    drop_large,
    add_distance,
)
